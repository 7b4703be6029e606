/* What libloaderd asks of a GPU's JPEG decoder. decoder/ implements it, as a library of its own. */
#pragma once

#include "common/error.h"
#include "proto/proto.h"

/* One row to make. The description has been checked against the limits and the row. */
struct decoder_job {
    const uint8_t *file;
    struct proto_jpeg jpeg;
    uint64_t row_address; /* On the GPU, of height * width * channels bytes. */
    uint32_t height, width, channels;
};

/* One thread at a time may use a decoder. It must have relaxed its capture mode. */
struct decoder_ops {
    /* After a failure too, `*out` needs `destroy`, which takes NULL. */
    int (*create)(int ordinal, void **out, struct error *err);
    void (*destroy)(void *decoder);

    /* Returns once the GPU has finished, also after a failure. */
    int (*run)(void *decoder, const struct decoder_job *jobs, size_t count, struct error *err);
};
