/* What a file format provides. A new one is a file that fills in format_ops, and a row in format.c.
 *
 * A format opens one path as a part: some samples, each with the same fields. It says where their bytes lie
 * and never copies them, so lists, sharing, staleness, read engines and conversions come for free. */
#pragma once

#include "daemon/source/cursor.h"
#include "daemon/source/reader.h"

#define FORMAT_HEAD_BYTES 512U

#define PART_NO_FIELD UINT32_MAX

enum storage {
    STORAGE_FIXED,    /* Samples of one shape, which part_locate finds. */
    STORAGE_VARIABLE, /* Any number of elements a sample, which `find` or `load` gives. */
    STORAGE_COMPUTED, /* One int64 a sample, which `compute` gives. */
};

/* A buffer that grows to the largest sample it has held. Starts as zeros; free `data` at the end. */
struct blob {
    uint8_t *data;
    uint64_t bytes, capacity_bytes;
};

/* A file and a sample in it, for messages. The result lives until the end of the full expression. */
struct sample_name {
    char text[ERROR_TEXT_BYTES / 2];
};

struct part_field {
    enum storage storage;
    char *name;         /* Owned. NULL for a format's only field. */
    struct file *file;  /* Owned: an unpacked member or a second file. NULL means the part's. */
    struct array array; /* A format with `locate` need only set the type. */
};

/* Fixed once open, and then read by any thread. */
struct part {
    const struct format_ops *format;
    const char *path;
    struct file *file; /* NULL for a folder. */
    void *state;       /* The format's. */
    json_t *classes;   /* Owned: the names of its labels, or NULL. */
    uint64_t samples;
    struct part_field *fields;
    uint32_t field_count;
};

/* What a format is shown of a path. */
struct opening {
    const char *path;
    struct cursor head;    /* The first FORMAT_HEAD_BYTES, or the whole of a shorter file. */
    const json_t *options; /* The source's object, or NULL. */
    const char *where;     /* Its place in the spec. */
    const struct open_context *context;
};

struct format_ops {
    const char *name;
    const char *const *options; /* The keys that its source may have, "path" included; ends with NULL. */

    /* Whether the part's file is of this format, be it damaged. No I/O. */
    bool (*probe)(const struct part *part, const struct opening *opening);

    /* Sets the part's samples and fields. part_close frees a half-built part. */
    int (*open)(struct part *part, const struct opening *opening, struct error *err);

    /* Says where a field of a sample lies: all of `out` but `to`. No I/O. If NULL, the samples are those of
     * the field's array. Windows, documents and archive members are other answers to this question. */
    void (*locate)(const struct part *part, uint32_t field, uint64_t sample, struct extent *out);

    /* The rest is optional, for formats whose fields are not STORAGE_FIXED. A sample that lacks the field, as
     * each lacks PART_NO_FIELD, gives -EBADMSG. `find` is like `locate`. */
    int (*find)(const struct part *part, uint32_t field, uint64_t sample, struct extent *out,
                struct error *err);
    int (*compute)(const struct part *part, uint32_t field, uint64_t sample, int64_t *out, struct error *err);
    /* In place of `find` where each sample is a file: reads at most `most_bytes`, and gives its whole size.
     */
    int (*load)(const struct part *part, uint64_t sample, struct reader *reader, uint64_t most_bytes,
                struct blob *out, uint64_t *file_bytes, struct error *err);
    /* If NULL, a sample goes by its file and number. May read the file. */
    void (*name_sample)(const struct part *part, uint32_t field, uint64_t sample, struct sample_name *out);
    void (*close)(struct part *part);
};

extern const struct format_ops idx_format, memory_format, npy_format, raw_format;

/* Takes over `file`, even if it fails, and finds its format. part_close follows in either case. */
int part_open(struct part *part, struct file *file, const json_t *options, const char *where,
              const struct open_context *context, struct error *err);
void part_close(struct part *part);

/* For `open`: adds a field whose samples are those of `array`, which must lie within `unpacked` or, if that
 * is NULL, the part's file. Takes over `unpacked` even if it fails. `name` may be NULL. */
int part_add_array(struct part *part, const char *name, const struct array *array, struct file *unpacked,
                   struct error *err);

/* Makes room for `bytes` and sets that size. What it held is lost. */
int blob_resize(struct blob *blob, uint64_t bytes, struct error *err);

static inline void part_locate(const struct part *part, uint32_t field, uint64_t sample, struct extent *out) {
    if (part->format->locate) {
        part->format->locate(part, field, sample, out);
        return;
    }
    const struct array *array = &part->fields[field].array;
    out->file = part->fields[field].file ? part->fields[field].file : part->file;
    out->offset = array->offset + sample * array->type.bytes;
    out->bytes = array->type.bytes;
    out->encoded = array->swapped || array->fortran ? array : NULL;
}

/* The header parsers. Each takes the first bytes of a file, does no I/O, and uses `path` only in messages. */
#define NPY_MAX_HEADER_BYTES (64U << 10)
int npy_parse(struct cursor bytes, const char *path, struct array *out, struct error *err);
int idx_parse(struct cursor bytes, const char *path, struct array *out, struct error *err);
int memory_parse(struct cursor bytes, const char *path, struct array *out, struct error *err);
