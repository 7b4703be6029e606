/* JSON Lines. A page is one key's values in a run of lines, and a group is some MB of runs. */
#include <inttypes.h>

#include "daemon/store/unpack.h"
#include "daemon/tabular/cells.h"
#include "daemon/tabular/jsonl_index.h"
#include "daemon/tabular/jsonl_line.h"

#define GROUP_BYTES (4 * MIB) /* Orders depend on it, and on the runs' size. */

static const struct jsonl_index *index_of(const struct table *table) {
    return table->state;
}

static const char *way_next(const char *way) {
    return *way == JSONL_LIST ? way + 1 : way + strlen(way) + 1;
}

static int column_add(struct table *table, const struct jsonl_column *own, const char *file,
                      struct error *err) {
    static const enum dtype dtypes[JSONL_TOO_LARGE + 1] = {DTYPE_UINT8, DTYPE_BOOL, DTYPE_INT64, DTYPE_INT64,
                                                           DTYPE_FLOAT64};
    static const char *const refusals[] = {
        "holds a value of another type than before; write all with one type",
        "holds an integer beyond int64, or floats and an integer beyond 2^53; write it as a string",
        "has more than 1024 different keys, or is past the limits of nesting and names; flatten it"};
    struct schema_path path = {0};
    for (const char *way = own->way; *way; way = way_next(way))
        if (*way == JSONL_LIST)
            schema_path_add_list(&path, 0);
        else
            schema_path_add_name(&path, (struct cursor){(const uint8_t *)way + 1, strlen(way + 1)});
    struct table_column *column = schema_add(&table->schema, &path, file, err);
    if (!column)
        return err->code;
    column->dtype = own->kind <= JSONL_REAL ? dtypes[own->kind] : DTYPE_UINT8;
    column->content = own->kind == JSONL_STRING ? CONTENT_TEXT : CONTENT_NUMBERS;
    column->untyped = own->kind == JSONL_NULL;
    column->beyond_float = own->kind == JSONL_WIDE_INTEGER;
    column->decoded_bytes = own->bytes;
    return own->kind < JSONL_MIXED ? 0
                                   : table_column_refuse(column, err, "in line %" PRIu64 " %s", own->line,
                                                         refusals[own->kind - JSONL_MIXED]);
}

/* Whether the name has this extension, be another or a URL's query after it. */
static bool name_has(const char *path, const char *extension) {
    const char *found = strcasestr(strrchr(path, '/') ?: path, extension);
    return found && strchr(".?", found[strlen(extension)]);
}

static bool name_says_lines(const char *path) {
    return name_has(path, ".jsonl") || name_has(path, ".ndjson");
}

/* Whether the keys hold only lists and objects, as columns would, or are the row labels of a pandas Series.
 */
static bool keys_suit_table(const struct jsonl_index *index) {
    const struct jsonl_column *column = index->columns, *end = column + index->column_count;
    while (column < end && (*way_next(column->way) || column->kind == JSONL_TOO_LARGE))
        column++;
    return column == end || strcmp(index->columns[0].way + 1, "0") == 0;
}

/* A whole table that was written as one object is valid JSON Lines too. Each sign of it is also found in
 * files of one sample, so it takes two. */
static int only_line_check(struct table *table, const struct jsonl_index *index, const struct file *file,
                           struct error *err) {
    char last;
    if (file_read(file, file_bytes(file) - 1, 1, &last, err))
        return err->code;
    if (!name_says_lines(file->path) + (last != '\n') + keys_suit_table(index) >= 2)
        table->doubt = "is one JSON object, as json.dump and to_json write a whole table; write " JSONL_REMEDY
                       ", or if it is one sample, name it .jsonl and end it with a newline";
    return 0;
}

static int jsonl_read(struct table *table, const struct file *file, const struct open_context *context,
                      struct error *err) {
    const struct jsonl_index *index;
    if (jsonl_index_get(file, context, &index, err) ||
        (jsonl_runs(index)[index->run_count].first_row == 1 && only_line_check(table, index, file, err)))
        return err->code;
    table->state = (void *)index;
    table->digest = index->digest;
    for (uint64_t i = 0; i < index->column_count; i++)
        if (column_add(table, &index->columns[i], file->path, err))
            return err->code;
    const struct jsonl_run *first = jsonl_runs(index), *end = first + index->run_count;
    for (const struct jsonl_run *run = first + 1; run <= end; run++) {
        if (run < end && run->offset - first->offset < GROUP_BYTES)
            continue;
        if (table_add_group(table, run->first_row - first->first_row, 0, file->path, err))
            return err->code;
        first = run;
    }
    return 0;
}

static const struct jsonl_run *run_of(const struct table *table, uint64_t row) {
    const struct jsonl_run *runs = jsonl_runs(index_of(table));
    return &runs[SEARCH_FLOOR(runs, index_of(table)->run_count, first_row, row)];
}

static struct byte_range jsonl_locate(const struct chunk_access *access, uint64_t row) {
    const struct jsonl_run *run = run_of(access->table, row);
    return (struct byte_range){run->offset, run[1].offset - run->offset};
}

static int jsonl_cut(const struct chunk_access *access, struct chunk *chunk, struct error *err) {
    uint64_t row = access->table->groups[access->group].first_row;
    for (uint64_t end = row + access->rows; row < end;) {
        const struct jsonl_run *run = run_of(access->table, row);
        struct page_entry entry = {
            .rows = run[1].first_row - row, .offset = run->offset, .end = run[1].offset};
        if (chunk_add(chunk, entry, err))
            return err->code;
        row += entry.rows;
    }
    return 0;
}

struct decoder {
    const struct table_column *column;
    struct page *page;
    uint64_t items[PAGE_MAX_DEPTH + 1]; /* So far, at each level. */
    bool quoted;                        /* Of this line. */
    struct error *err;
};

static int number_add(struct decoder *decoder, const json_t *value) {
    enum dtype dtype = decoder->column->dtype;
    const char *number = decoder->quoted ? jsonl_quoted_number(value) : NULL;
    double real = number ? strtod(number, NULL) : json_number_value(value);
    int64_t integer = json_is_true(value) ? 1 : json_integer_value(value);
    return vector_append(&decoder->page->values, dtype == DTYPE_FLOAT64 ? (const void *)&real : &integer,
                         dtype_bytes(dtype), decoder->err);
}

/* Adds one item to a level. A key that is missing is a null. */
// NOLINTNEXTLINE(misc-no-recursion): at most PAGE_MAX_DEPTH deep.
static int item_add(struct decoder *decoder, const json_t *value, const char *way, uint32_t level) {
    struct page *page = decoder->page;
    struct error *err = decoder->err;
    for (; *way && *way != JSONL_LIST; way = way_next(way))
        value = json_object_get(value, way + 1);
    uint64_t item = decoder->items[level]++;
    if ((!value || json_is_null(value)) && vector_mark(&page->nulls[level], item, err))
        return err->code;
    if (!*way && decoder->column->content == CONTENT_NUMBERS)
        return number_add(decoder, value);
    if (!*way)
        return vector_append(&page->values, json_string_value(value), json_string_length(value), err)
                   ?: vector_push(&page->starts[level], page->values.bytes, err);
    for (size_t i = 0, count = json_array_size(value); i < count; i++)
        if (item_add(decoder, json_array_get(value, i), way + 1, level + 1))
            return err->code;
    return vector_push(&page->starts[level], decoder->items[level + 1], err);
}

static int lines_decode(struct decoder *decoder, struct cursor text, const char *way) {
    int rc = 0;
    for (uint32_t level = 0; rc == 0 && level < table_column_depth(decoder->column); level++)
        rc = vector_push(&decoder->page->starts[level], 0, decoder->err);
    for (struct cursor line; rc == 0 && jsonl_line_next(&text, &(uint64_t){0}, &line);) {
        json_error_t fault;
        json_t *value = jsonl_line_parse(line, &decoder->quoted, &fault);
        rc = value             ? item_add(decoder, value, way, 0)
             : errno == ENOMEM ? error_no_memory(decoder->err)
                               : page_damaged("a line near it is no longer JSON", decoder->err);
        json_decref(value);
    }
    return rc;
}

static int jsonl_decode(const struct chunk_access *access, const struct page_entry *entry, struct page *page,
                        struct error *err) {
    struct decoder decoder = {&access->table->schema.columns[access->column], page, .err = err};
    struct vector text = {0};
    int rc = chunk_read(access, entry->offset, entry->end - entry->offset, &text, err)
                 ?: lines_decode(&decoder, (struct cursor){text.data, text.bytes},
                                 index_of(access->table)->columns[access->column].way);
    vector_clear(&text);
    return rc == 0 && decoder.items[0] != entry->rows ? page_damaged("its lines do not fit the index", err)
                                                      : rc;
}

static uint64_t jsonl_line(const struct table *table, const struct file *file, uint64_t row) {
    const struct jsonl_run *run = run_of(table, row);
    uint64_t bytes = run[1].offset - run->offset, number = run->first_line;
    struct vector room = {0};
    struct error ignored;
    bool found = !vector_reserve(&room, bytes, 1, &ignored) &&
                 !file_read(file, run->offset, bytes, room.data, &ignored);
    struct cursor text = {room.data, bytes}, line;
    for (uint64_t i = run->first_row; found && i <= row; i++)
        found = jsonl_line_next(&text, &number, &line);
    vector_clear(&room);
    return found ? number : 0;
}

static bool is_packed(struct cursor head) {
    return cursor_skip(&head, "\x1f\x8b") || cursor_skip(&head, UNPACK_ZSTD_MAGIC);
}

static bool jsonl_probe(const struct opening *opening) {
    struct cursor head = opening->head, line;
    bool named = name_says_lines(opening->path);
    if (!opening->file || opening->typed)
        return false;
    if (is_packed(head))
        return named || name_has(opening->path, ".json");
    if (memchr(head.next, '\0', head.left_bytes) || cursor_skip(&head, "version https://git-lfs"))
        return false;
    if (named || !jsonl_line_next(&head, &(uint64_t){0}, &line))
        return named;
    if (name_has(opening->path, ".json")) /* Other JSON is refused with the remedy. */
        return cursor_skip(&line, "{") || cursor_skip(&line, "[");
    if (!cursor_skip(&line, "{"))
        return false;
    cursor_skip_space(&line);
    return line.left_bytes; /* A brace that has a line to itself starts some other JSON. */
}

static int jsonl_open(struct shard_file *shard_file, const struct opening *opening, struct error *err) {
    static const struct table_ops ops = {.read = jsonl_read,
                                         .cut = jsonl_cut,
                                         .decode = jsonl_decode,
                                         .locate = jsonl_locate,
                                         .line = jsonl_line,
                                         .untyped = true};
    struct file *file = shard_file->file;
    if (is_packed(opening->head) && unpack_whole(shard_file->file, opening->context, &file, err))
        return err->code;
    return fields_open(shard_file, opening, &ops, file, err);
}

const struct format_ops jsonl_format = {
    .name = "jsonl", .probe = jsonl_probe, .open = jsonl_open, TABLE_FORMAT_OPS};
