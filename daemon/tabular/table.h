/* What Parquet, Arrow and JSON Lines share. A table is columns by groups of rows. One column of one group is
 * a chunk, and a chunk is cut into pages. A format says what there is and decodes a page; it fills in
 * table_ops, and takes the rest of its format_ops from cells.h. */
#pragma once

#include <pthread.h>

#include "daemon/tabular/page_cache.h"
#include "daemon/tabular/schema.h"

struct table_group {
    uint64_t first_row;
    uint64_t block_rows; /* It is cut into blocks of this many. */
};

struct page_entry {
    uint64_t first_row, rows; /* In its group. One without rows is there for the others, and comes first. */
    uint64_t offset, end, count, flags; /* The format's. */
    struct page_slot slot;
};

struct chunk {
    struct page_entry *entries;
    size_t count, capacity;
};

/* One version of a file, for all streams. Fixed once read, but for `chunks`. */
struct table {
    const struct table_ops *ops;
    void *state; /* The format's. */
    struct schema schema;
    struct table_group *groups;
    size_t group_count, group_capacity;
    uint64_t rows;
    uint64_t digest;     /* Of the footer or index, for the fingerprint. */
    uint64_t held_bytes; /* In the host budget. */
    const char *doubt;   /* As in struct shard_file. */

    /* By group, then column. Each is stored once, with release, under the lock of its group's stripe. */
    struct chunk *_Atomic *chunks;
    pthread_mutex_t stripes[16];
};

/* One thread's way to one chunk. */
struct chunk_access {
    const struct table *table;
    const struct file *file;
    struct reader *reader;
    size_t group;
    uint32_t column;
    uint64_t rows;       /* Of the group. */
    struct chunk *chunk; /* NULL while it is being cut. */
};

/* But for `read`, they fail without naming the file, and with -EBADMSG if it is at fault. */
struct table_ops {
    /* Adds the columns and the groups, and sets the digest. `clear` follows whatever the result. */
    int (*read)(struct table *table, const struct file *file, const struct open_context *context,
                struct error *err);
    void (*clear)(void *state); /* Optional. */

    /* Adds the pages, which cover the group's rows. It comes when the chunk is first needed. */
    int (*cut)(const struct chunk_access *access, struct chunk *chunk, struct error *err);
    int (*decode)(const struct chunk_access *access, const struct page_entry *entry, struct page *page,
                  struct error *err);

    /* Where the chunk's pages lie in the file, or only those of this row of the table. No I/O. */
    struct byte_range (*locate)(const struct chunk_access *access, uint64_t row);

    /* The line of a text file that holds this row of the table, or 0. If absent, rows go by their numbers. */
    uint64_t (*line)(const struct table *table, const struct file *file, uint64_t row);

    bool untyped; /* Its types are guessed from the values, so they give way to those of other files. */
};

/* Gives the table that all streams share, for share_release. */
int table_share(const struct table_ops *ops, const struct file *file, const struct open_context *context,
                struct table **out, struct error *err);

/* For `read`. `bytes` is the group's size without compression, or 0 if it cannot be read in parts. */
int table_add_group(struct table *table, uint64_t rows, uint64_t bytes, const char *path, struct error *err);

/* For `read`: counts the state's memory against the budget, until the table goes. */
int table_reserve(struct table *table, uint64_t bytes, const char *path, struct error *err);

/* For `cut`. Sets the entry's first row. */
int chunk_add(struct chunk *chunk, struct page_entry entry, struct error *err);

/* Appends a range of the file to `to`. */
int chunk_read(const struct chunk_access *access, uint64_t offset, uint64_t bytes, struct vector *to,
               struct error *err);

/* Given `table`, `file`, `reader` and `column`, sets the rest of `access`, and finds the page of a row of the
 * table. */
int table_find_page(struct chunk_access *access, uint64_t row, struct page_entry **out, struct error *err);

/* As page_claim, for the page of a row or, if its chunk has yet to be cut, for that. No I/O. */
bool table_claim(const struct table *table, uint32_t column, uint64_t row);

/* As page_hold, for the entry's slot. */
int table_hold_page(const struct chunk_access *access, struct page_entry *entry, struct error *err);

size_t table_group_of(const struct table *table, uint64_t row);
uint64_t table_group_end(const struct table *table, size_t group);
