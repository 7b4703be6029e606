/* Writes .npy files and knows their rows, without any of the product's code. */
#include "tests/system/data.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/system/scenario.h"

#define HEADER_BYTES 128

/* The pattern is ours alone, and checking each access to it would take most of a sanitized run. */
#define UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))

struct pattern {
    uint64_t key, mask;
};

static struct pattern pattern_of(const char *name, bool is_bool, int64_t sample) {
    uint64_t key = (uint64_t)sample + 1;
    for (; *name; name++)
        key = (key ^ key >> 29) * UINT64_C(0x9e3779b97f4a7c15) + (uint8_t)*name;
    return (struct pattern){.key = key, .mask = is_bool ? UINT64_C(0x0101010101010101) : UINT64_MAX};
}

UNCHECKED static uint64_t pattern_word(struct pattern pattern, uint64_t number) {
    uint64_t word = (pattern.key + number) * UINT64_C(0xbf58476d1ce4e5b9);
    return (word ^ word >> 31) & pattern.mask;
}

UNCHECKED static void row_fill(struct pattern pattern, uint64_t *words, uint64_t count) {
    for (uint64_t i = 0; i < count; i++)
        words[i] = pattern_word(pattern, i);
}

typedef uint64_t unaligned_word __attribute__((aligned(1), may_alias));

UNCHECKED static bool row_matches(struct pattern pattern, const unaligned_word *words, uint64_t row_bytes) {
    uint64_t count = row_bytes / sizeof *words;
    for (uint64_t i = 0; i < count; i++)
        if (words[i] != pattern_word(pattern, i))
            return false;
    uint64_t last = pattern_word(pattern, count);
    return memcmp(words + count, &last, row_bytes % sizeof last) == 0;
}

void data_write(const char *name, const char *descr, const char *shape, uint64_t row_bytes,
                uint64_t samples) {
    FILE *file = fopen(TEXT("%s.npy", name), "we");
    REQUIRE(file);
    const char start[] = {'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0, HEADER_BYTES - 10, 0};
    REQUIRE_EQ(fwrite(start, 1, sizeof start, file), sizeof start);
    const char *header = TEXT("{'descr': '%s', 'fortran_order': False, 'shape': (%llu, %s), }", descr,
                              (unsigned long long)samples, shape);
    REQUIRE_EQ(fprintf(file, "%-*s\n", HEADER_BYTES - 11, header), HEADER_BYTES - 10);
    uint64_t words = row_bytes / sizeof(uint64_t) + 1;
    uint64_t *row = calloc(words, sizeof *row);
    REQUIRE(row);
    for (uint64_t sample = 0; sample < samples; sample++) {
        row_fill(pattern_of(name, descr[1] == 'b', (int64_t)sample), row, words);
        REQUIRE_EQ(fwrite(row, 1, row_bytes, file), row_bytes);
    }
    free(row);
    REQUIRE_OK(fclose(file));
}

void data_write_small(uint64_t samples) {
    data_write("image", "|u1", "5, 7, 3", 105, samples);
    data_write("label", "<i8", "", 8, samples);
}

void data_write_large(uint64_t samples) {
    data_write("views", "<f4", "2, 3, 256, 256", 1536 * KIB, samples);
    data_write("mask", "|b1", "2, 3, 16, 16", 1536, samples);
    data_write("crops", "<f4", "4, 3, 128, 128", 768 * KIB, samples);
}

void data_row_make(const char *name, int64_t sample, void *row, uint64_t row_bytes) {
    uint64_t count = row_bytes / sizeof(uint64_t) + 1;
    uint64_t *words = calloc(count, sizeof *words);
    REQUIRE(words);
    row_fill(pattern_of(name, false, sample), words, count);
    memcpy(row, words, row_bytes);
    free(words);
}

bool data_row_matches(const loaderd_field *field, int64_t sample, const void *row) {
    return row_matches(pattern_of(field->name, strcmp(field->dtype, "bool") == 0, sample), row,
                       field->row_bytes);
}
