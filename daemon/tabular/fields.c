#include "daemon/tabular/fields.h"

#include <stdio.h>

#include "common/keys.h"
#include "daemon/store/share.h"

#define LENGTHS_SUFFIX ".lengths"
#define PANDAS_INDEX                                                                                         \
    "__index_level_" /* Row labels, which pandas stores once rows were filtered or shuffled. */

static const struct table *table_of(const struct shard_file *shard_file) {
    return ((const struct table_file *)shard_file->state)->table;
}

static struct shard_file_field *last_field(const struct shard_file *shard_file) {
    return &shard_file->fields[shard_file->field_count - 1];
}

/* Adds a field that delivers a column, or else the lengths of its inner lists. */
static int field_add(struct shard_file *shard_file, const char *name, uint32_t number, bool lengths,
                     bool optional, struct error *err) {
    const struct table_column *column = &table_of(shard_file)->schema.columns[number];
    uint32_t twin = shard_file_field_named(shard_file, name);
    if (twin != NO_FIELD) {
        shard_file->fields[twin].cells.refusal = "has the same name as another; rename one of them";
        shard_file->fields[twin].cells.optional = true;
        return 0;
    }
    bool fixed = table_column_is_fixed(column) && !column->refusal;
    if (shard_file_add_field(shard_file, name, fixed ? STORAGE_COMPUTED : STORAGE_VARIABLE,
                             lengths ? DTYPE_INT64 : column->dtype, err))
        return err->code;
    struct shard_file_field *field = last_field(shard_file);
    for (uint32_t i = 0; fixed && i < column->path.lists; i++) {
        field->array.type.shape[field->array.type.ndim++] = column->path.sizes[i];
        field->array.type.bytes *= column->path.sizes[i];
    }
    bool joined = column->content != CONTENT_NUMBERS && column->path.lists;
    field->cells = (struct cells){.column = number,
                                  .lengths = lengths,
                                  .content = lengths  ? CONTENT_NUMBERS
                                             : joined ? CONTENT_STRINGS
                                                      : column->content,
                                  .typing = column->untyped       ? TYPING_NONE
                                            : shard_file->samples ? TYPING_SURE
                                                                  : TYPING_NO_ROWS,
                                  .unit = lengths ? NULL : column->unit,
                                  .optional = optional || column->refusal,
                                  .refusal = column->refusal,
                                  .decoded_bytes = lengths ? 0 : column->decoded_bytes};
    return 0;
}

/* Hugging Face keeps an image or a sound as a struct of "bytes" and "path". If the column is the first of
 * these, gives the length of the struct's name; else 0. */
static size_t file_struct_name(const struct schema *schema, size_t number) {
    const struct table_column *column = &schema->columns[number];
    const char *name = column->path.name, *dot = strrchr(name, '.');
    if (!dot || strcmp(dot, ".bytes") != 0 || column->path.lists ||
        (column->content != CONTENT_BYTES && !column->untyped))
        return 0;
    size_t bytes = (size_t)(dot - name), members = 0;
    bool has_path = false;
    for (const struct table_column *other = schema->columns; other < schema->columns + schema->count;
         other++) {
        if (strncmp(other->path.name, name, bytes) != 0 || !strchr(".", other->path.name[bytes]))
            continue;
        members++;
        has_path |= strcmp(other->path.name + bytes, ".path") == 0;
    }
    return has_path && members == 2 ? bytes : 0;
}

static int column_add_fields(struct shard_file *shard_file, uint32_t number, struct error *err) {
    const struct schema *schema = &table_of(shard_file)->schema;
    const struct table_column *column = &schema->columns[number];
    char name[PROTO_NAME_BYTES];
    size_t bytes = file_struct_name(schema, number);
    (void)snprintf(name, sizeof(name), "%.*s", (int)bytes, column->path.name);
    if (bytes && field_add(shard_file, name, number, false, false, err))
        return err->code;
    const char *dot = strrchr(column->path.name, '.');
    bool is_path = dot && strcmp(dot, ".path") == 0 &&
                   ((number > 0 && file_struct_name(schema, number - 1)) ||
                    (number + 1 < schema->count && file_struct_name(schema, number + 1)));
    bool is_labels = strncmp(column->path.name, PANDAS_INDEX, strlen(PANDAS_INDEX)) == 0;
    if (field_add(shard_file, column->path.name, number, false, bytes || is_path || is_labels, err))
        return err->code;
    if (column->refusal || table_column_depth(column) < 2 ||
        snprintf(name, sizeof(name), "%s" LENGTHS_SUFFIX, column->path.name) >= (int)sizeof(name))
        return 0;
    return field_add(shard_file, name, number, true, true, err);
}

/* The column, if any, that stands where other files have a struct with this member. */
static const struct table_column *column_above(const struct schema *schema, const char *name) {
    for (const struct table_column *column = schema->columns; column < schema->columns + schema->count;
         column++) {
        size_t bytes = strlen(column->path.name);
        if (strncmp(name, column->path.name, bytes) == 0 && name[bytes] == '.')
            return column;
    }
    return NULL;
}

/* One of nulls, unless the file ought to have had it. */
static int field_add_absent(struct shard_file *shard_file, const char *name, bool optional,
                            struct error *err) {
    if (shard_file_add_field(shard_file, name, STORAGE_COMPUTED, DTYPE_UINT8, err))
        return err->code;
    const struct table *table = table_of(shard_file);
    const struct table_column *above = column_above(&table->schema, name);
    struct cells *cells = &last_field(shard_file)->cells;
    *cells = (struct cells){.column = NO_FIELD, .optional = optional};
    if (!table->rows || (above ? above->untyped : table->ops->untyped))
        return 0;
    cells->optional |= above && above->refusal;
    cells->refusal = above && above->refusal
                         ? above->refusal
                         : "is missing, though other files have it; add it, or leave this file out";
    return 0;
}

static int key_refuse(const struct shard_file *shard_file, const char *key, const char *where,
                      struct error *err) {
    char names[256] = "";
    for (size_t i = 0, used = 0; i < shard_file->field_count && used < sizeof(names); i++)
        used += (size_t)snprintf(names + used, sizeof(names) - used, "%s\"%s\"", i ? ", " : "",
                                 shard_file->fields[i].name);
    return error_set(err, -EINVAL, "%s.key: %s has no column \"%s\"; use one of %s", where, shard_file->path,
                     key, names);
}

/* Keeps only one field. */
static int key_apply(struct shard_file *shard_file, const char *key, const char *where, struct error *err) {
    if (shard_file_field_named(shard_file, key) == NO_FIELD &&
        (shard_file->samples ? key_refuse(shard_file, key, where, err)
                             : field_add_absent(shard_file, key, false, err)))
        return err->code;
    uint32_t kept = shard_file_field_named(shard_file, key);
    for (uint32_t i = 0; i < shard_file->field_count; i++)
        if (i != kept)
            free(shard_file->fields[i].name);
    shard_file->fields[0] = shard_file->fields[kept];
    shard_file->fields[0].cells.optional = false;
    shard_file->field_count = 1;
    shard_file->picked = true;
    return 0;
}

int fields_open(struct shard_file *shard_file, const struct opening *opening, const struct table_ops *ops,
                struct file *file, struct error *err) {
    struct table_file *own = shard_file->state = calloc(1, sizeof(*own));
    if (!own) {
        file_close(file == shard_file->file ? NULL : file);
        return error_no_memory(err);
    }
    own->file = file;
    const char *key = NULL;
    if (keys_string(opening->options, opening->where, "key", &key, err) ||
        table_share(ops, file, opening->context, &own->table, err))
        return err->code;
    shard_file->samples = own->table->rows;
    shard_file->digest = own->table->digest;
    shard_file->doubt = own->table->doubt;
    for (uint32_t i = 0; i < own->table->schema.count; i++)
        if (column_add_fields(shard_file, i, err))
            return err->code;
    return key ? key_apply(shard_file, key, opening->where, err) : 0;
}

void fields_close(struct shard_file *shard_file) {
    struct table_file *own = shard_file->state;
    if (!own)
        return;
    share_release(own->table);
    if (own->file != shard_file->file)
        file_close(own->file);
    free(own);
}

static void type_adopt(const struct shard_file *shard_file, struct shard_file_field *field,
                       const struct shard_file_field *from) {
    const struct table *table = table_of(shard_file);
    bool is_list = field->storage == STORAGE_VARIABLE;
    bool gives_way = field->cells.typing < from->cells.typing &&
                     (!is_list || !shard_file->samples || from->storage == STORAGE_VARIABLE);
    /* In JSON, 1 may stand for 1.0. */
    bool widens =
        table->ops->untyped && field->storage == from->storage && !from->array.type.ndim &&
        !field->cells.lengths && field->array.type.dtype == DTYPE_INT64 &&
        from->array.type.dtype == DTYPE_FLOAT64 &&
        (field->cells.column == NO_FIELD || !table->schema.columns[field->cells.column].beyond_float);
    if (from->cells.refusal || (!gives_way && !widens))
        return;
    field->storage = from->storage;
    field->array.type = from->array.type;
    field->cells.content = from->cells.content;
    field->cells.typing = from->cells.typing;
    field->cells.unit = from->cells.unit;
}

bool fields_fit(const struct shard_file *shard_file, const struct shard_file *other) {
    for (uint32_t i = 0; i < shard_file->field_count; i++) {
        uint32_t same = shard_file_field_named(other, shard_file->fields[i].name);
        if (same == NO_FIELD)
            return false;
        const struct table_column *own =
            &table_of(shard_file)->schema.columns[shard_file->fields[i].cells.column];
        const struct table_column *theirs =
            &table_of(other)->schema.columns[other->fields[same].cells.column];
        if (!own->untyped && table_column_depth(own) != table_column_depth(theirs))
            return false;
    }
    return shard_file->field_count;
}

int fields_adopt(struct shard_file *to, const struct shard_file *from, struct error *err) {
    for (uint32_t i = 0; i < from->field_count; i++) {
        const struct shard_file_field *field = &from->fields[i];
        uint32_t own = i < to->field_count && strcmp(to->fields[i].name, field->name) == 0
                           ? i
                           : shard_file_field_named(to, field->name);
        if (own == NO_FIELD && (to->picked || from->picked))
            continue;
        if (own == NO_FIELD && to->field_count >= 3 * SCHEMA_MAX_COLUMNS)
            return error_set(err, -EINVAL,
                             "%s: brings the files' columns past the limit of %u; pick one with \"key\"",
                             from->path, SCHEMA_MAX_COLUMNS);
        if (own == NO_FIELD && field_add_absent(to, field->name, field->cells.optional, err))
            return err->code;
        type_adopt(to, own == NO_FIELD ? last_field(to) : &to->fields[own], field);
    }
    return 0;
}
