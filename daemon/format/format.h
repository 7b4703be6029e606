/* What a file format provides. A new one is a file that fills in format_ops, and a row in format.c.
 *
 * A format opens one path as a shard file: some samples, each with the same fields. It says where their bytes
 * lie and never copies them, so lists, sharing, staleness, read engines and conversions come for free. */
#pragma once

#include <jansson.h>

#include "common/cursor.h"
#include "common/search.h"
#include "daemon/store/reader.h"

#define FORMAT_HEAD_BYTES 512U
#define NO_FIELD UINT32_MAX
#define MAX_WINDOW (UINT64_C(1) << 30)
/* A format that lists them can be cut into windows and, if it has documents, packed. */
#define WINDOW_OPTIONS "window", "overlap", "pack"

enum storage {
    STORAGE_FIXED,    /* Samples of one shape, which shard_file_locate finds. */
    STORAGE_VARIABLE, /* Any number of elements a sample, which `find` or `sample_path` gives. */
    STORAGE_COMPUTED, /* One int64 a sample, which `compute` gives; or a table's cell of one shape. */
    STORAGE_JOINED,   /* Samples of one shape that are made of documents: see dataset/joined.h. */
};

/* A file and a sample in it, for messages. The result lives until the end of the full expression. */
struct sample_name {
    char text[ERROR_TEXT_BYTES / 2];
};

/* Where the documents start in a file of tokens. */
struct documents {
    uint64_t count, tokens, digest;
    uint64_t starts[]; /* In tokens, from 0; one more than `count`. Tokens may follow the last. */
};

/* The last of the starts that is not after `token`. */
static inline uint64_t documents_find(const struct documents *documents, uint64_t token) {
    return search_floor(documents->starts, documents->count + 1, sizeof(uint64_t), token);
}

/* What a table's cells hold. */
enum cell_content {
    CONTENT_NUMBERS,
    CONTENT_TEXT,
    CONTENT_BYTES,
    CONTENT_STRINGS, /* Lists of text or bytes, each joined. */
};

/* A type gives way to a surer one in another file. */
enum typing {
    TYPING_NONE,
    TYPING_NO_ROWS,
    TYPING_SURE,
};

/* A table's field. */
struct cells {
    uint32_t column; /* NO_FIELD if the file lacks it. */
    bool lengths;    /* It holds the lengths of the column's inner lists. */
    bool optional;   /* It is delivered only if the spec names it. */
    enum cell_content content;
    enum typing typing;
    const char *unit;       /* Of a time, as in "ms". Or NULL. */
    const char *refusal;    /* Why it cannot be delivered, as in "holds decimals; cast it". Or NULL. */
    uint64_t decoded_bytes; /* About how much its pages take in the cache. */
};

/* What stands for a table's null. */
struct fill_value {
    bool given;
    _Alignas(16) uint8_t element[32]; /* For a number. */
    struct cursor text;               /* For a string. A null list is empty. */
};

/* How a table's cell is wanted. */
struct cell_form {
    enum dtype dtype;
    const struct fill_value *fill;
};

/* Where one sample's field is, however it is stored. */
struct sample_place {
    struct extent extent; /* Without `to`. With no file, it has only a size, and the bytes are at `data`. */
    const uint8_t *data;  /* Lasts until the reader is next used for a sample, or is finished. */
    int64_t value;        /* What `data` points to, for a computed sample. */
};

struct shard_file_field {
    enum storage storage;
    char *name;            /* Owned. NULL for a format's only field. */
    struct file *file;     /* Owned: an unpacked member or a second file. NULL means the shard file's. */
    struct array array;    /* Unless fixed, only the type of one element. */
    uint64_t stride_bytes; /* From one sample to the next; less than a sample where windows overlap. */
    struct cells cells;    /* Of a table. Its packs and windows have only `decoded_bytes`. */
};

/* One file of a source, one folder of classes, or a list of images. Fixed once open, and then read by any
 * thread. */
struct shard_file {
    const struct format_ops *format;
    const char *path;
    struct file *file; /* NULL for a folder or a list. */
    uint64_t samples;
    struct shard_file_field *fields;
    uint32_t field_count;
    bool picked; /* Its one field was chosen by "key", so its name need not be that of other shard files. */

    /* The rest may be left zero. */
    void *state;                       /* The format's. */
    struct remote *remote;             /* For the URLs that `sample_path` gives. */
    json_t *classes;                   /* Owned: the names of its labels. */
    const struct documents *documents; /* Where they start among its tokens. */
    uint64_t digest;                   /* Of its index or listing, for the fingerprint. */
    const char *doubt; /* Why it is refused, unless another file of its source shows that it is a shard. */
};

/* What a format is shown of a path. */
struct opening {
    const char *path;
    const struct file *file; /* NULL for a folder. */
    struct cursor head;      /* The first FORMAT_HEAD_BYTES, or the whole of a shorter file. */
    const json_t *options;   /* The source's object, or NULL. */
    bool typed;              /* They give a "dtype", so a format with a weak magic number must look twice. */
    const char *where;       /* Its place in the spec. */
    const struct open_context *context;
};

struct format_ops {
    const char *name;
    const char *const *options; /* The keys that its source may have, "path" included; ends with NULL. */
    bool pictures;              /* Its variable field is decoded unless the spec says otherwise. */

    /* Whether the file is of this format, be it damaged. No I/O. */
    bool (*probe)(const struct opening *opening);

    /* Sets the shard file's samples and fields. shard_file_close frees a half-built shard file. */
    int (*open)(struct shard_file *shard_file, const struct opening *opening, struct error *err);

    /* The rest is optional, and needed only by fields that are not fixed. The first four do no I/O. */
    void (*find)(const struct shard_file *shard_file, uint32_t field, uint64_t sample, struct extent *out);
    int64_t (*compute)(const struct shard_file *shard_file, uint32_t field, uint64_t sample);
    /* In place of `find`, where each sample is a file of its own. */
    void (*sample_path)(const struct shard_file *shard_file, uint64_t sample, char *path, size_t path_bytes);

    /* In place of those three, for a table: see tabular/table.h. -EBADMSG if the cell is damaged, or is null
     * and has no fill. */
    int (*place)(const struct shard_file *shard_file, uint32_t field, uint64_t sample,
                 const struct cell_form *form, struct reader *reader, struct sample_place *out,
                 struct error *err);
    /* Whether the caller should `place` the cell ahead of time, since nobody has decoded it or means to. No
     * I/O. */
    bool (*claim)(const struct shard_file *shard_file, uint32_t field, uint64_t sample);
    /* The bytes of the file that placing the cell would read, or about those. No I/O. */
    bool (*foresee)(const struct shard_file *shard_file, uint32_t field, uint64_t sample, struct extent *out);
    /* Gives `to` the fields that it lacks, and the types that it leaves open. Both are tables. */
    int (*adopt)(struct shard_file *to, const struct shard_file *from, struct error *err);

    /* If present, samples and whole files may lack a field, and `refuse` then explains, with -EBADMSG. */
    bool (*has)(const struct shard_file *shard_file, uint32_t field, uint64_t sample);
    int (*refuse)(const struct shard_file *shard_file, uint32_t field, uint64_t sample, struct error *err);

    /* A block is a run of samples that are cheapest read together, such as a row group. Gives the sample
     * after the last of the block that holds `sample`. "shuffle": "blocks" orders by it, so it depends on the
     * file alone, and never changes. No I/O. If absent, dataset/blocks.c cuts the file into runs of some MB.
     */
    uint64_t (*block_end)(const struct shard_file *shard_file, uint64_t sample);

    /* If absent, a sample goes by its path, or by its file and number. */
    void (*name_sample)(const struct shard_file *shard_file, uint32_t field, uint64_t sample,
                        struct sample_name *out);
    void (*close)(struct shard_file *shard_file);
};

/* Given the path and the options, opens a file or folder and finds its format. `shard_file` starts as zeros,
 * and shard_file_close follows whatever the result. */
int shard_file_open(struct shard_file *shard_file, struct opening opening, struct error *err);
void shard_file_close(struct shard_file *shard_file);

/* Whether shard_file_open would find a format for the path. */
int format_is_known(struct opening opening, bool *known, struct error *err);

/* For `open`: adds a field whose samples are those of `array`, which must lie within `unpacked` or, if that
 * is NULL, the shard file's file. Takes over `unpacked` even if it fails. `name` may be NULL. */
int shard_file_add_array(struct shard_file *shard_file, const char *name, const struct array *array,
                         struct file *unpacked, struct error *err);

/* Adds a field of any other kind. */
int shard_file_add_field(struct shard_file *shard_file, const char *name, enum storage storage,
                         enum dtype dtype, struct error *err);

/* Whether a field's integers can be read as those of `dtype`, which then holds them all; and does so. */
bool shard_file_can_widen(const struct shard_file *shard_file, uint32_t field, enum dtype dtype);
void shard_file_widen(struct shard_file *shard_file, uint32_t field, enum dtype dtype);

/* Whether all its fields are fixed. Then shard_file_open applies a "window", and else leaves it to its
 * caller. */
bool shard_file_has_arrays(const struct shard_file *shard_file);

/* Reads "window" and "overlap". Without a window, both results are 0. */
int window_read(const struct opening *opening, uint64_t *window, uint64_t *stride, struct error *err);

static inline uint64_t windows_count(uint64_t elements, uint64_t window, uint64_t stride) {
    return elements < window ? 0 : (elements - window) / stride + 1;
}

/* The field's number, or NO_FIELD. */
uint32_t shard_file_field_named(const struct shard_file *shard_file, const char *name);

/* For a fixed field. Sets all of `out` but `to`. */
static inline void shard_file_locate(const struct shard_file *shard_file, uint32_t field, uint64_t sample,
                                     struct extent *out) {
    const struct shard_file_field *own = &shard_file->fields[field];
    out->file = own->file ? own->file : shard_file->file;
    out->offset = own->array.offset + sample * own->stride_bytes;
    out->bytes = own->array.type.bytes;
    out->encoded = array_is_encoded(&own->array) ? &own->array : NULL;
}

/* One step of a shard file's digest. Saved states hold the result, so it never changes. */
uint64_t digest_number(uint64_t digest, uint64_t number);
