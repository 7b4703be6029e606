/* The inside of a dataset, which dataset.c shares with mix.c alone. */
#pragma once

#include "daemon/source/column.h"
#include "daemon/source/source.h"

/* Fixed once open. It has either sources or the parts of a mix. */
struct dataset {
    uint64_t samples;
    struct source *sources;
    size_t source_count;
    struct mix_part *mix;
    size_t mix_count;
    struct column *columns;
    size_t column_count;
    const struct part *classed; /* The first with classes, or NULL. */
};

struct mix_part {
    struct dataset dataset;
    struct part numbering; /* Gives the field "source". */
    int64_t number;
    uint64_t first; /* Its sample 0 in the mix. */
};

/* Each fills a zeroed dataset, which is cleared later whatever the result. */
int dataset_add_sources(struct dataset *dataset, const json_t *data, const char *key,
                        const struct open_context *context, struct error *err);
int mix_open(struct dataset *dataset, const json_t *data, const char *key, const struct open_context *context,
             struct error *err);

/* A column with room for that many calls of column_append, or NULL for lack of memory. */
struct column *dataset_new_column(struct dataset *dataset, const char *name, size_t segment_count);
void column_append(struct column *column, struct segment segment);
