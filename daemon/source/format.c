/* The table of formats, and the choice among them by a file's content. */
#include "daemon/source/format.h"

#include <stdlib.h>

#include "common/util.h"
#include "daemon/keys.h"

/* Asked in this order. Raw takes whatever has a "dtype", so it comes last. */
static const struct format_ops *const formats[] = {
    &memory_format,
    &npy_format,
    &idx_format,
    &raw_format,
};

static const struct format_ops *format_find(const struct part *part, const struct opening *opening) {
    /* Raw data may begin like any format; "offset" is how a user overrules the content. */
    if (json_is_integer(json_object_get(opening->options, "offset")))
        return &raw_format;
    for (size_t i = 0; i < ARRAY_COUNT(formats); i++)
        if (formats[i]->probe(part, opening))
            return formats[i];
    return NULL;
}

static int format_unknown(const struct opening *opening, struct error *err) {
    struct cursor head = opening->head;
    if (head.left_bytes == 0)
        return error_set(err, -EINVAL, "%s: is empty; copy or write it again", opening->path);
    if (cursor_skip(&head, "version https://git-lfs"))
        return error_set(err, -EINVAL, "%s: is a Git LFS pointer, not the data; run git lfs pull",
                         opening->path);
    if (cursor_skip(&head, "\x80") && cursor_peek(&head) >= 2 && cursor_peek(&head) <= 5)
        return error_set(err, -EINVAL,
                         "%s: is a pickle, which is never loaded; save the arrays with numpy.save",
                         opening->path);
    return error_set(err, -EINVAL,
                     "%s: is in no known format; for raw binary, give {\"path\": ..., \"dtype\": ..., "
                     "\"shape\": [...]}",
                     opening->path);
}

static int format_check_options(const struct format_ops *format, const struct opening *opening,
                                struct error *err) {
    if (!opening->options)
        return 0;
    int rc = keys_check(opening->options, opening->where, format->options, err);
    if (rc < 0 && format != &raw_format && json_object_get(opening->options, "dtype"))
        return error_set(
            err, rc,
            "%s.dtype: is for raw files, but %s is %s; to convert it, put \"dtype\" under \"fields\", "
            "and to read it as raw, add \"offset\"",
            opening->where, opening->path, format->name);
    return rc;
}

int part_open(struct part *part, struct file *file, const json_t *options, const char *where,
              const struct open_context *context, struct error *err) {
    *part = (struct part){.path = file->path, .file = file};
    uint8_t head[FORMAT_HEAD_BYTES];
    size_t head_bytes = min_u64(file->content->bytes, sizeof(head));
    int rc = file_read(file, 0, head_bytes, head, err);
    if (rc < 0)
        return rc;
    struct opening opening = {file->path, {head, head_bytes}, options, where, context};
    part->format = format_find(part, &opening);
    if (!part->format) {
        /* A misspelt "dtype" is the likelier fault. */
        rc = format_check_options(&raw_format, &opening, err);
        return rc < 0 ? rc : format_unknown(&opening, err);
    }
    rc = format_check_options(part->format, &opening, err);
    return rc < 0 ? rc : part->format->open(part, &opening, err);
}

void part_close(struct part *part) {
    if (part->format && part->format->close)
        part->format->close(part);
    json_decref(part->classes);
    for (uint32_t i = 0; i < part->field_count; i++) {
        free(part->fields[i].name);
        file_close(part->fields[i].file);
    }
    free(part->fields);
    file_close(part->file);
}

int part_add_array(struct part *part, const char *name, const struct array *array, struct file *unpacked,
                   struct error *err) {
    struct part_field *fields = reallocarray(part->fields, part->field_count + 1, sizeof(*fields));
    if (!fields) {
        file_close(unpacked);
        return error_no_memory(err);
    }
    part->fields = fields;
    struct part_field *field = &fields[part->field_count++];
    *field = (struct part_field){.name = name ? strdup(name) : NULL, .file = unpacked, .array = *array};
    if (name && !field->name)
        return error_no_memory(err);
    part->samples = array->samples;
    const struct file *file = unpacked ? unpacked : part->file;
    return array_check_fits(array, file->content->bytes, file->path, err);
}

int blob_resize(struct blob *blob, uint64_t bytes, struct error *err) {
    if (bytes >= blob->capacity_bytes) {
        free(blob->data);
        uint64_t capacity_bytes = bytes + bytes / 4 + 1;
        *blob = (struct blob){.data = malloc(capacity_bytes)};
        if (!blob->data)
            return error_no_memory(err);
        blob->capacity_bytes = capacity_bytes;
    }
    blob->bytes = bytes;
    return 0;
}
