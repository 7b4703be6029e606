/* A JPEG as the daemon leaves it to the consumer's GPU. The kernels read this too, and NVRTC has no headers,
 * so the types are C's own.
 *
 * The tables come first, then the marks, and then the Huffman codes in whole 32-bit words. The codes have no
 * stuffed bytes and no restart markers. */
#ifndef PROTO_JPEG_H
#define PROTO_JPEG_H

#define PROTO_BLOCK_VALUES 64U
#define PROTO_LONGEST_CODE 16U

/* A code of n + 1 bits is the top of the next 16, where n is how many `limits` those have reached. Its symbol
 * is at the code plus offsets[n], modulo 256. */
struct proto_huffman {
    unsigned short limits[PROTO_LONGEST_CODE];
    unsigned char offsets[PROTO_LONGEST_CODE];
    unsigned char symbols[256];
};

struct proto_tables {
    unsigned char quantization[3][PROTO_BLOCK_VALUES]; /* For each component, in zigzag order. */
    struct proto_huffman huffman[2][2];                /* DC and AC, for luma and chroma. */
};

/* A place at which decoding can start, and go on up to the next. Every restart interval begins with one. The
 * last only ends the one before. */
struct proto_mark {
    unsigned bit;   /* Where a code begins. */
    unsigned value; /* How many of the scan's coefficients come before that code, zeros included. */
};

#endif
