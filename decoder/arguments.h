/* What the host gives the kernels. NVRTC reads this too, and has no headers, so the types are C's own. */
#ifndef DECODER_ARGUMENTS_H
#define DECODER_ARGUMENTS_H

#define BLOCK_THREADS 256U
#define CONVERT_THREAD_ELEMENTS 8U
#define CONVERT_MAX_CHANNELS 4U

/* As proto_axis, but counted from the first pixel that was decoded. */
struct resize_axis {
    int start, length, skip, count, pad, reversed;
    int decoded; /* How many pixels were. */
    float step;  /* Between outputs, in pixels. */
};

/* One direction of the region that is decoded. It counts groups, which the standard calls MCUs. */
struct region_axis {
    unsigned first, count;
    unsigned shift; /* 1 if a group has two luma blocks in this direction, else 0. */
};

/* One JPEG, and the row that is made of it. */
struct image_job {
    unsigned long long file; /* As proto/jpeg.h describes. */
    unsigned long long
        dcs; /* A short for each block, from the image's first to the end of the region's rows. */
    unsigned long long pixels;  /* The region's coefficients, and later its pixels: red, green, blue and 0. */
    unsigned long long samples; /* The region's, one component after another. */
    unsigned long long row;
    unsigned file_bytes, marks;
    unsigned row_groups, interval; /* The groups across the whole image, and from one restart to the next. */
    unsigned blocks;               /* Of a group. */
    struct region_axis across, down;
    unsigned height, width, channels; /* Of the row. */
    int bicubic;
    struct resize_axis x, y;
};

/* The kernels that take the address of an array of image_job, in their order. */
#define STAGE_KERNELS(X)                                                                                     \
    X(STAGE_CLEAR, clear)                                                                                    \
    X(STAGE_CODES, codes_decode)                                                                             \
    X(STAGE_DCS, dcs_sum)                                                                                    \
    X(STAGE_BLOCKS, blocks_transform)                                                                        \
    X(STAGE_COLOUR, pixels_colour)                                                                           \
    X(STAGE_RESIZE, resize)

#define STAGE_NUMBER(stage, kernel) stage,
enum stage {
    STAGE_KERNELS(STAGE_NUMBER) STAGES
};

enum convert_type {
    CONVERT_UINT8,
    CONVERT_FLOAT16,
    CONVERT_BFLOAT16,
    CONVERT_FLOAT32,
};

/* Makes `elements` values of `type`, each a byte times its channel's scale plus its shift. */
struct convert_job {
    unsigned long long from, to; /* The second is aligned to 32 bytes. */
    unsigned elements, channels; /* The bytes have their channels last. */
    unsigned plane_elements; /* 0 to keep that layout. Else an image's pixels, to put its channels first. */
    unsigned type;
    unsigned fused; /* The product is not rounded before the sum. */
    float scale[CONVERT_MAX_CHANNELS], shift[CONVERT_MAX_CHANNELS];
};

#endif
