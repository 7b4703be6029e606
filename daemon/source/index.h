/* What is learnt by reading a file through: one block of memory for all streams, and its copy on disk. */
#pragma once

#include "daemon/source/file.h"

struct index {
    void *data;
    uint64_t bytes;
};

/* Fills `out` by way of index_allocate. */
typedef int index_build_fn(void *user, struct index *out, struct error *err);

/* Gives the file's index, which lives as long as the file. Builds it unless another stream has. With a
 * `cache_version`, which changes with the layout, it is also kept in the user's cache folder. */
int index_share(const struct file *file, uint32_t cache_version, index_build_fn *build, void *user,
                const void **out, struct error *err);

/* Zeroed, and counted against the memory budget. index_share frees it if the build fails. */
int index_allocate(struct index *index, uint64_t bytes, const char *path, struct error *err);
