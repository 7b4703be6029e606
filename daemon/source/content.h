/* The table of file contents that all streams share, and the budgets for holding them open. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* A range this long is worth a system call before its first read. */
#define CONTENT_PREPARE_BYTES (UINT64_C(128) << 10)

/* Compared as bytes, so it has no padding. */
struct content_key {
    uint64_t device, inode, file_bytes, mtime_ns, ctime_ns;
    uint64_t packed_end; /* 0 for the file itself, else where the range that was unpacked ends. */
};

/* One version of a file, or an unpacked range of it. What streams share about a file belongs here. */
struct content {
    struct content_key key;

    /* Under the table's lock. */
    struct content *next;
    uint64_t users;

    /* Held across I/O, but only by those who open this very content. */
    pthread_mutex_t load_lock;
    bool loaded;

    /* Written under load_lock until loaded, then fixed. */
    uint64_t bytes;
    uint64_t reserved_bytes; /* Of host_budget; the last release returns them. */
    const uint8_t *map;      /* All of it, or NULL. */
    int fd;                  /* Without a mapping and within the budget, else -1. */
    atomic_uchar *prepared;  /* A bit for each CONTENT_PREPARE_BYTES. Only a hint, so relaxed. */
    uint64_t prepared_bits;

    atomic_bool random; /* Read-around is off for the mapping. Only a hint, so relaxed. */
};

/* How many files may be mapped, and how many more may keep a descriptor. */
void content_set_budgets(uint64_t mappings, uint64_t descriptors);

/* The table's entry, which is empty if it is new. NULL for lack of memory. */
struct content *content_acquire(const struct content_key *key);
void content_release(struct content *content); /* Takes NULL. */

/* Unless it is loaded: maps `fd`, else keeps a copy of it, else leaves readers to open the file by path.
 * Content that has no path gets its descriptor whatever the budget. Returns 0 or a negative errno. */
int content_load(struct content *content, int fd, bool has_path);

void content_expect_random(struct content *content);

/* Before the first read of a long range of the mapping, fetches and maps it whole instead of by faults. */
void content_prepare(struct content *content, uint64_t offset, uint64_t bytes);

/* "mapping", "io_uring" or "pread": what has served it lately. Any thread; never waits. */
const char *content_read_method(const struct content *content);
