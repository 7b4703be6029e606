/* A table's columns as a shard file's fields, and how the fields of several tables are brought to agree. */
#pragma once

#include "daemon/tabular/table.h"

/* A format's `open`. `file` is the shard file's own, or one that it takes over even if it fails. */
int fields_open(struct shard_file *shard_file, const struct opening *opening, const struct table_ops *ops,
                struct file *file, struct error *err);
void fields_close(struct shard_file *shard_file);

/* The state of such a shard file. */
struct table_file {
    struct table *table; /* A share. */
    struct file *file;
};

/* Gives `to` the fields of `from` that it lacks, and their types where its own values leave those open. */
int fields_adopt(struct shard_file *to, const struct shard_file *from, struct error *err);

/* Whether a table has fields, and another has them all, nested as deep. Both have rows, and have adopted
 * none. */
bool fields_fit(const struct shard_file *shard_file, const struct shard_file *other);
