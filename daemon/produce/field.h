/* What is asked of whoever makes rows: the fields as they are delivered, and one call's rows. */
#pragma once

#include <stdbool.h>

#include "common/dtype.h"
#include "common/util.h"
#include "proto/proto.h"

#define FILL_MAX_ROWS 4096U

/* How a kind brings samples that vary in length to one width. All zeros for any other kind. */
struct row_padding {
    uint64_t max_length;  /* 0 for no limit. */
    uint64_t multiple_of; /* It divides max_length. */
    bool left;
};

struct field {
    char name[PROTO_NAME_BYTES];
    enum dtype dtype;
    enum proto_form form;
    uint32_t ndim;
    uint64_t shape[PROTO_MAX_DIMS]; /* Of one row, as in proto_field. */
    uint64_t row_bytes;             /* 0 unless it is fixed, and perhaps even then. */
    bool text;                      /* Its byte strings are UTF-8. */
    bool cuts;                      /* Its kind cuts longer samples to padding.max_length. */
    bool pads_by_default;           /* Its kind pads with zeros, which the spec did not choose. */
    struct row_padding padding;
    bool has_npy_header;     /* Its rows start with one, which the spec may not mean. */
    uint64_t subset_samples; /* The size of the spec's subset, or 0. Set once the order is open. */
    /* 1 plus a sample whose palette its kind has turned into greys, or 0. Workers store it, and the review of
     * their batch loads it. */
    _Atomic uint64_t grayed_palette;

    /* For images. */
    bool suits_gpu;            /* A GPU could make its rows. */
    bool wants_gpu, needs_gpu; /* Its "decoder" is not "cpu", and is "gpu". */
    uint64_t jpeg_room_bytes;  /* For one slice's files; 0 unless the consumer's GPU does make some. */
    uint32_t jpeg_entry;       /* Its place among the fields that have such room. */

    /* The rest is for a field that is not fixed. */
    uint32_t length_set;               /* Fields that are made from one column share their rows' lengths. */
    uint64_t mean_length, most_length; /* Of a few samples, as a guess at the room that a batch needs. */
};

/* The width of a field in a batch whose longest sample has so many elements. */
static inline uint64_t field_width(const struct field *field, uint64_t longest) {
    const struct row_padding *padding = &field->padding;
    return round_up(min_u64(longest, padding->max_length ?: longest), padding->multiple_of ?: 1);
}

/* The option that gave padding.max_length. */
static inline const char *field_limit_key(const struct field *field) {
    return field->form == PROTO_FORM_LONGEST ? "max_length" : "length";
}

/* One length set of a batch, in elements. */
struct row_lengths {
    const uint64_t *starts; /* Of each row within its slice, and then the end of the last. */
    uint64_t longest;       /* In the whole batch. A kind gets its field's width here. */
    uint64_t first_row;     /* The place of starts[0] within its slice. */
};

/* It only chooses the kind of stores. */
enum fill_target {
    FILL_FOR_CPU,
    FILL_FOR_GPU,  /* No CPU will read the rows soon, so stores may bypass the cache. */
    FILL_IN_CACHE, /* The memory is used over and over, and should stay in the cache. */
};

/* Whether and where a fill may leave images to the consumer's GPU. */
struct offload {
    struct offload_area *area; /* NULL if the stream leaves none. */
    uint64_t first_row;        /* Within the slice. */
    bool overflows;            /* The workers are behind, so fields that need not use the GPU do. */
    bool postpones_caching;    /* Filling the image cache would leave more to the GPU, perhaps for nothing. */
};

struct fill {
    uint64_t rows;                     /* At most FILL_MAX_ROWS. */
    const uint64_t *indices;           /* Each row's sample, all in range. */
    const uint64_t *keys;              /* Each row's random key, from seed, epoch and position. */
    uint8_t *const *out;               /* For each field, where the first row goes; NULL leaves it out. */
    const struct row_lengths *lengths; /* For each length set, from the first row on. */
    enum fill_target target;
    proto_cut *cuts; /* NULL, or a zero for each row, which the fill may set until it has ended. */
    struct offload offload;
};
