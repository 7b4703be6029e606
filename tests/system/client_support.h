/* What the tests of reconnects, arrays and gathers share. */
#pragma once

#include "tests/system/consumer.h"

/* The rows of image.npy, from data_write_small, as an array in memory. */
loaderd_array *array_from_images(uint64_t samples);

/* Opens with `array` as "memory:0". `members` is as for stream_open, but with " for quotes. */
int array_try_open(const char *members, loaderd_array *array, loaderd_stream **stream);

/* The batch must be exactly these samples, in order and byte for byte. */
void batch_require(const loaderd_stream *stream, const loaderd_batch *batch, const int64_t *samples,
                   size_t count);

/* Releases behind the default CUDA stream of each GPU shard, so that the slot takes the fenced way back. */
void batch_release_fenced(loaderd_batch *batch);

void ids_draw(unsigned *seed, uint64_t samples, int64_t *ids, size_t count);
