/* Opens the sources of a spec's "data" and lines their fields up as columns. */
#include "daemon/source/dataset.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "daemon/json_list.h"
#include "daemon/source/column.h"
#include "daemon/source/guard.h"
#include "daemon/source/source.h"

#define DEFAULT_MAX_MAP_COUNT 65530U

/* Fixed once open. */
struct dataset {
    struct source *sources;
    size_t source_count;
    struct column *columns;
    size_t column_count;
};

static uint64_t max_map_count(void) {
    char text[32] = "";
    FILE *file = fopen("/proc/sys/vm/max_map_count", "re");
    if (!file)
        return DEFAULT_MAX_MAP_COUNT;
    uint64_t count = fgets(text, sizeof(text), file) ? strtoull(text, NULL, 10) : 0;
    (void)fclose(file);
    return count ? count : DEFAULT_MAX_MAP_COUNT;
}

int sources_init(struct error *err) {
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) < 0)
        return error_set(err, -errno,
                         "cannot read the limit on open files: %m; allow getrlimit in the sandbox");
    /* The rest is for peers, rings, threads and the driver. */
    content_set_budgets(max_map_count() / 2, descriptors.rlim_cur / 4);
    return guard_install(err);
}

static int dataset_add_column(struct dataset *dataset, const char *name, const struct source *source,
                              uint32_t field, const char *where, struct error *err) {
    if (!name[0] || strlen(name) >= PROTO_NAME_BYTES)
        return error_set(err, -EINVAL, "%s: a field's name must have 1 to %u bytes; rename it", where,
                         PROTO_NAME_BYTES - 1);
    struct column *columns = reallocarray(dataset->columns, dataset->column_count + 1, sizeof(*columns));
    if (!columns)
        return error_no_memory(err);
    dataset->columns = columns;
    struct column *column = &columns[dataset->column_count++];
    *column = (struct column){.type = source->parts[0].fields[field].array.type,
                              .segments = calloc(source->part_count, sizeof(*column->segments)),
                              .segment_count = source->part_count};
    if (!column->segments)
        return error_no_memory(err);
    memcpy(column->name, name, strlen(name));
    uint64_t first = 0;
    for (size_t i = 0; i < source->part_count; first += source->parts[i++].samples)
        column->segments[i] = (struct segment){first, &source->parts[i], field};
    return 0;
}

/* With a `name`, the source must have one field. Without, its fields keep their own names. */
static int dataset_add_source(struct dataset *dataset, const char *name, const json_t *spec,
                              const char *where, const struct open_context *context, struct error *err) {
    const struct source *first = &dataset->sources[0];
    struct source *source = &dataset->sources[dataset->source_count++];
    int rc = source_open(source, spec, where, context, err);
    if (rc < 0)
        return rc;
    const struct part *part = &source->parts[0];
    if (name && part->field_count != 1)
        return error_set(err, -EINVAL, "%s: %s has %u fields; pick one, or give it as the whole of \"data\"",
                         where, part->file->path, part->field_count);
    if (source->samples != first->samples)
        return error_set(err, -EINVAL,
                         "%s (%s) has %" PRIu64 " samples, but \"%s\" (%s) has %" PRIu64
                         "; fields must be of equal length, so check that the files belong together",
                         where, part->file->path, source->samples, dataset->columns[0].name,
                         first->parts[0].file->path, first->samples);
    for (uint32_t i = 0; i < part->field_count && rc == 0; i++) {
        const char *own_name = part->fields[i].name ? part->fields[i].name : "data";
        rc = dataset_add_column(dataset, name ? name : own_name, source, i, where, err);
    }
    return rc;
}

static int dataset_add_named(struct dataset *dataset, const json_t *data, const char *key,
                             const struct open_context *context, struct error *err) {
    if (json_object_get(data, "mix"))
        return error_set(err, -EINVAL, "%s.mix: \"mix\" is reserved and cannot name a field; rename it", key);
    if (json_object_size(data) > PROTO_MAX_FIELDS)
        return error_set(err, -EINVAL, "%s: has %zu fields, and the limit is %u; name only those you need",
                         key, json_object_size(data), PROTO_MAX_FIELDS);
    const char *name;
    json_t *spec;
    json_object_foreach ((json_t *)data, name, spec) {
        char where[WHERE_BYTES];
        (void)snprintf(where, sizeof(where), "%s.%s", key, name);
        int rc = dataset_add_source(dataset, name, spec, where, context, err);
        if (rc < 0)
            return rc;
    }
    return 0;
}

int dataset_open(const json_t *data, const char *key, const struct open_context *context,
                 struct dataset **out, struct error *err) {
    bool named = json_object_size(data) > 0 && !json_object_get(data, "path");
    struct dataset *dataset = calloc(1, sizeof(*dataset));
    if (!dataset)
        return error_no_memory(err);
    int rc;
    dataset->sources = calloc(named ? json_object_size(data) : 1, sizeof(*dataset->sources));
    if (!dataset->sources)
        rc = error_no_memory(err);
    else if (named)
        rc = dataset_add_named(dataset, data, key, context, err);
    else
        rc = dataset_add_source(dataset, NULL, data, key, context, err);
    if (rc < 0)
        dataset_close(dataset);
    else
        *out = dataset;
    return rc;
}

void dataset_close(struct dataset *dataset) {
    if (!dataset)
        return;
    for (size_t i = 0; i < dataset->column_count; i++)
        free(dataset->columns[i].segments);
    for (size_t i = 0; i < dataset->source_count; i++)
        source_close(&dataset->sources[i]);
    free(dataset->columns);
    free(dataset->sources);
    free(dataset);
}

uint64_t dataset_samples(const struct dataset *dataset) {
    return dataset->sources[0].samples;
}

const struct column *dataset_columns(const struct dataset *dataset, size_t *count) {
    *count = dataset->column_count;
    return dataset->columns;
}

const json_t *dataset_classes(const struct dataset *dataset) {
    return dataset->sources[0].parts[0].classes;
}

static json_t *column_describe(const struct column *column) {
    json_t *shape = json_array();
    for (uint32_t i = 0; i < column->type.ndim; i++)
        json_list_add(&shape, json_integer((json_int_t)column->type.shape[i]));
    return json_pack("{s:s, s:s, s:I, s:s, s:o}", "name", column->name, "format",
                     column->segments[0].part->format->name, "files", (json_int_t)column->segment_count,
                     "dtype", dtype_name(column->type.dtype), "shape", shape);
}

json_t *dataset_describe(const struct dataset *dataset) {
    json_t *fields = json_array();
    for (size_t i = 0; i < dataset->column_count; i++)
        json_list_add(&fields, column_describe(&dataset->columns[i]));
    return json_pack("{s:I, s:o}", "samples", (json_int_t)dataset_samples(dataset), "fields", fields);
}
