/* What reading a JSON Lines file through tells: where its lines are, and the type of each key. */
#pragma once

#include "daemon/tabular/schema.h"

#define JSONL_WAY_BYTES 512U
#define JSONL_KEY 'k'  /* In a way: before a key, which ends with a NUL. */
#define JSONL_LIST 'l' /* In a way: steps into a list. */
#define JSONL_REMEDY                                                                                         \
    "each sample as {\"key\": ...} on a line, as pandas does with orient=\"records\", lines=True"

enum jsonl_kind {
    JSONL_NULL,
    JSONL_BOOLEAN,
    JSONL_INTEGER,
    JSONL_WIDE_INTEGER, /* One that float64 would round. */
    JSONL_REAL,
    JSONL_STRING,
    JSONL_ARRAY,
    JSONL_OBJECT,
    /* The rest cannot be delivered. */
    JSONL_MIXED,
    JSONL_HUGE_INTEGER,
    JSONL_TOO_LARGE, /* It has too many keys, or too long a way. */
};

struct jsonl_column {
    uint64_t kind;
    uint64_t line;             /* That gave it its kind. */
    uint64_t bytes;            /* Of its values. */
    char way[JSONL_WAY_BYTES]; /* From a line's object to the values. Two NULs or more end it. */
};

/* Some whole lines. */
struct jsonl_run {
    uint64_t first_row, offset, first_line;
};

/* The columns are followed by the runs, and one more for the end of the file. */
struct jsonl_index {
    uint64_t column_count, run_count, digest;
    struct jsonl_column columns[];
};

static inline const struct jsonl_run *jsonl_runs(const struct jsonl_index *index) {
    return (const struct jsonl_run *)(index->columns + index->column_count);
}

/* It lives as long as the file. */
int jsonl_index_get(const struct file *file, const struct open_context *context,
                    const struct jsonl_index **out, struct error *err);
