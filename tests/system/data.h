/* Datasets whose every byte is a function of the field's name, the sample and the offset. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "client/loaderd.h"

/* Members of a spec, for what the functions below write. */
#define SMALL_DATA "'data': {'image': 'image.npy', 'label': 'label.npy'}"
#define LARGE_DATA "'data': {'views': 'views.npy', 'mask': 'mask.npy', 'crops': 'crops.npy'}"

/* Rows of 105 and 8 bytes, so that nothing is aligned by luck. */
void data_write_small(uint64_t samples);

/* float32 [2,3,256,256], bool [2,3,16,16] and float32 [4,3,128,128]: 2.36 MB a sample. */
void data_write_large(uint64_t samples);

/* Writes NAME.npy. `descr` is NumPy's, such as "<f4"; `shape` is a sample's, such as "2, 3". */
void data_write(const char *name, const char *descr, const char *shape, uint64_t row_bytes, uint64_t samples);

/* One row of the field `name`, for writers of other formats. */
void data_row_make(const char *name, int64_t sample, void *row, uint64_t row_bytes);

bool data_row_matches(const loaderd_field *field, int64_t sample, const void *row);
