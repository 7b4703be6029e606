/* Leaves JPEG files to the consumer's GPU: puts each one's codes in the batch, with the part that its row
 * shows. proto_jpeg describes what the consumer then reads. */
#pragma once

#include "daemon/produce/codec/options.h"
#include "daemon/produce/kind.h"

/* One slice's room for files, in one batch. */
struct offload_area {
    uint8_t *base;
    uint64_t bytes;
    uint32_t fields;
    /* Tasks only add to these, and the scheduler's lock orders that before the batch is handed over. */
    _Atomic uint64_t used_bytes, files;
};

void offload_area_reset(struct offload_area *area, uint8_t *base, uint64_t bytes, uint32_t fields,
                        uint64_t slice_rows);

/* Notes in the field what its options ask of the GPU, and whether the GPU can make such rows. If it must and
 * cannot, that is an error at `where`. */
int offload_describe(struct field *field, const struct image_options *options, const char *where,
                     struct error *err);

/* Marks the rows as the daemon's own. Every fill of them starts with this. */
void offload_clear(const struct offload *offload, uint64_t rows);

/* Whether the row is left to the GPU. If not, it is the caller's to decode. */
bool offload_row(const struct field_fill *fill, uint64_t row, const struct image_options *options,
                 struct cursor file);
