/* Walks a source's JSON (a path, a list, or an object with options) and opens each file that it names. */
#include "daemon/source/source.h"

#include <stdlib.h>

#include "common/util.h"
#include "daemon/source/paths.h"

#define MAX_NESTING 8U

struct walk {
    struct source *source;
    const char *where;
    const struct open_context *context;
    struct error *err;
};

static int parts_agree(const struct part *first, const struct part *part, struct error *err) {
    if (part->field_count != first->field_count)
        return error_set(err, -EINVAL, "%s: has %u fields, but %s has %u; the files of a source must agree",
                         part->file->path, part->field_count, first->file->path, first->field_count);
    for (uint32_t i = 0; i < part->field_count; i++) {
        const struct sample_type *type = &part->fields[i].array.type, *wanted = &first->fields[i].array.type;
        if (!sample_type_equal(type, wanted))
            return error_set(
                err, -EINVAL,
                "%s: has samples of %s, but %s has %s; the files of a source must agree in dtype "
                "and shape",
                part->file->path, sample_type_format(type).text, first->file->path,
                sample_type_format(wanted).text);
    }
    return 0;
}

/* Takes over `file`. */
static int walk_file(const struct walk *walk, struct file *file, const json_t *options) {
    struct source *source = walk->source;
    if (source->part_count == source->capacity) {
        size_t capacity = max_u64(2 * source->capacity, 1);
        struct part *parts = reallocarray(source->parts, capacity, sizeof(*parts));
        if (!parts) {
            file_close(file);
            return error_no_memory(walk->err);
        }
        source->parts = parts;
        source->capacity = capacity;
    }
    struct part *part = &source->parts[source->part_count++];
    int rc = part_open(part, file, options, walk->where, walk->context, walk->err);
    if (rc == 0)
        rc = parts_agree(&source->parts[0], part, walk->err);
    if (rc < 0)
        return rc;
    if (part->samples > INT64_MAX - source->samples)
        return error_set(walk->err, -EINVAL,
                         "%s: brings the samples past the limit of 2^63; check its header", file->path);
    source->samples += part->samples;
    return 0;
}

static bool is_memory(const char *path, uint64_t *number) {
    struct cursor text = {(const uint8_t *)path, strlen(path)};
    return cursor_skip(&text, "memory:") && cursor_decimal(&text, number) && text.left_bytes == 0;
}

static int walk_memory(const struct walk *walk, const char *name, uint64_t number, const json_t *options) {
    if (number >= walk->context->array_count)
        return error_set(walk->err, -EINVAL,
                         "%s: names %s, but %zu arrays came with the spec; pass it, or write ./%s for a file",
                         walk->where, name, walk->context->array_count, name);
    struct file *file = NULL;
    int rc = file_open_memory(name, walk->context->arrays[number], &file, walk->err);
    return rc < 0 ? rc : walk_file(walk, file, options);
}

static int walk_pattern(const struct walk *walk, const char *pattern, const json_t *options) {
    uint64_t number;
    if (is_memory(pattern, &number))
        return walk_memory(walk, pattern, number, options);
    struct paths paths = {0};
    int rc = paths_expand(&paths, walk->context->directory, pattern, walk->err);
    for (size_t i = 0; i < paths.count && rc == 0; i++) {
        struct file *file = NULL;
        rc = open_context_step(walk->context, "opening files", i, paths.count, walk->err);
        if (rc == 0)
            rc = file_open(paths.names[i], walk->context, &file, walk->err);
        if (rc == 0)
            rc = walk_file(walk, file, options);
    }
    paths_clear(&paths);
    return rc;
}

// NOLINTNEXTLINE(misc-no-recursion): at most MAX_NESTING deep.
static int walk_value(const struct walk *walk, const json_t *value, const json_t *options, unsigned depth) {
    if (depth > MAX_NESTING)
        return error_set(walk->err, -EINVAL, "%s: is nested more than %u deep; use one flat list",
                         walk->where, MAX_NESTING);
    if (json_string_length(value) > 0)
        return walk_pattern(walk, json_string_value(value), options);
    if (!options && json_object_get(value, "path"))
        return walk_value(walk, json_object_get(value, "path"), value, depth + 1);
    if (json_array_size(value) == 0)
        return error_set(walk->err, -EINVAL,
                         "%s: names no file; give a path, a list of paths, or an object with \"path\"",
                         walk->where);
    int rc = 0;
    for (size_t i = 0; i < json_array_size(value) && rc == 0; i++)
        rc = walk_value(walk, json_array_get(value, i), options, depth + 1);
    return rc;
}

int source_open(struct source *source, const json_t *spec, const char *where,
                const struct open_context *context, struct error *err) {
    struct walk walk = {source, where, context, err};
    return walk_value(&walk, spec, NULL, 0);
}

void source_close(struct source *source) {
    for (size_t i = 0; i < source->part_count; i++)
        part_close(&source->parts[i]);
    free(source->parts);
}
