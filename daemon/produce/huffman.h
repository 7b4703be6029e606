/* Finds whether the Huffman codes of a baseline JPEG are valid (ITU-T T.81, annexes C and F), and marks
 * places among them at which decoding can start. It decodes no value. */
#pragma once

#include "common/cursor.h"
#include "proto/jpeg.h"

#define HUFFMAN_OVERRUN_BYTES 512U
#define HUFFMAN_MOST_BLOCKS 6U
#define HUFFMAN_MARK_BYTES 64U /* The least data between two marks of a walk. */

/* One thread's tables and memory. Release it with free. */
struct huffman;
struct huffman *huffman_create(void);

/* Takes one table from a DHT segment, after the byte that names it. False if it is not valid. */
bool huffman_define(struct huffman *huffman, bool is_ac, bool is_chroma, struct cursor *segment);

/* A table as it was last defined. */
const struct proto_huffman *huffman_table(const struct huffman *huffman, bool is_ac, bool is_chroma);

/* The data of one restart interval, without stuffed bytes. HUFFMAN_OVERRUN_BYTES more must be readable. */
struct huffman_data {
    const uint8_t *start;
    size_t bytes;
    uint64_t groups;              /* How many it should hold. */
    unsigned blocks, luma_blocks; /* Of a group, whose tables must be defined. */
    struct proto_mark origin;     /* Where it starts within the scan. */
};

/* How many bytes the first `groups` take, in whole or in part. 0 if a code is wrong or the data too short. It
 * writes marks from `*marks` on, the origin first, and moves that past them. */
size_t huffman_walk(struct huffman *huffman, const struct huffman_data *data, uint64_t groups,
                    struct proto_mark **marks);
