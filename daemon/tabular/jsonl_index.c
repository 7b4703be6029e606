/* Types and errors depend on the order of the lines, but few lines change them. So threads try parts of the
 * file against the types so far, and only a part that would change something is parsed again in its turn. */
#include "daemon/tabular/jsonl_index.h"

#include <inttypes.h>

#include "common/grow.h"
#include "common/text.h"
#include "daemon/os/machine.h"
#include "daemon/store/parallel.h"
#include "daemon/tabular/jsonl_line.h"

#define LINE_MAX_BYTES (64 * MIB)
#define STEP_BYTES MIB /* The digest, and so a saved state, depends on it. */
#define MOST_PARTS 16U
#define RUN_BYTES (32 * KIB) /* A full shuffle that misses the cache parses a run for each row. */
#define MAX_INNER_KEYS 1024U /* An object with more is a map. */
#define MAX_NODES (4 * SCHEMA_MAX_COLUMNS)
#define EXACT_REAL (INT64_C(1) << 53)

/* All values at one way. */
struct node {
    enum jsonl_kind kind;
    uint64_t line, bytes;
    json_t *members; /* Of an object: the number of each key's node. */
    size_t item;     /* Of a list: its items' node, or 0. */
};

/* Whole lines, or none if the next is too long. */
struct part {
    struct buffer room;
    uint64_t bytes;
    struct node *nodes; /* If it passed its trial: a copy of the scan's, with only its own bytes. */
    size_t node_count;
};

struct scan {
    const struct file *file;
    const struct open_context *context;
    struct node *nodes; /* The first is the lines' own. */
    size_t node_count, node_capacity;
    struct jsonl_run *runs;
    size_t run_count, run_capacity;
    struct jsonl_column *columns;
    size_t column_count, column_capacity;
    uint64_t rows, line, digest;
    bool quoted; /* Of this line. */
    bool trial;  /* It fails where it would add a node or change a kind. */
    struct part parts[MOST_PARTS];
    struct error *err;
};

static atomic_uint scan_count; /* They share the processors. Guards no other data. */

static int trial_fail(const struct scan *scan) {
    return scan->err->code = -EAGAIN;
}

static int keys_refuse(const struct scan *scan) {
    return error_set(scan->err, -EINVAL,
                     "%s: has more than the limit of %u different keys by line %" PRIu64 "; write %s",
                     scan->file->path, SCHEMA_MAX_COLUMNS, scan->line,
                     scan->line > 1 ? "those that you need" : JSONL_REMEDY);
}

static int node_add(struct scan *scan, size_t *out) {
    if (scan->trial)
        return trial_fail(scan);
    if (scan->node_count == MAX_NODES)
        return keys_refuse(scan);
    if (!grow_array(scan->nodes, scan->node_capacity, scan->node_count + 1))
        return error_no_memory(scan->err);
    scan->nodes[ *out = scan->node_count++] = (struct node){0};
    return 0;
}

static enum jsonl_kind value_kind(const struct scan *scan, const json_t *value) {
    static const enum jsonl_kind kinds[] = {
        [JSON_OBJECT] = JSONL_OBJECT,   [JSON_ARRAY] = JSONL_ARRAY, [JSON_STRING] = JSONL_STRING,
        [JSON_INTEGER] = JSONL_INTEGER, [JSON_REAL] = JSONL_REAL,   [JSON_TRUE] = JSONL_BOOLEAN,
        [JSON_FALSE] = JSONL_BOOLEAN,   [JSON_NULL] = JSONL_NULL};
    const char *number = scan->quoted ? jsonl_quoted_number(value) : NULL;
    if (number)
        return jsonl_is_integer(number) ? JSONL_HUGE_INTEGER : JSONL_REAL;
    json_int_t integer = json_integer_value(value);
    return integer > EXACT_REAL || integer < -EXACT_REAL ? JSONL_WIDE_INTEGER : kinds[json_typeof(value)];
}

static enum jsonl_kind kinds_join(enum jsonl_kind had, enum jsonl_kind found) {
    if (had == found || found == JSONL_NULL || had >= JSONL_MIXED)
        return had;
    if (had == JSONL_NULL || found >= JSONL_MIXED)
        return found;
    enum jsonl_kind low = had < found ? had : found, high = had < found ? found : had;
    if (low < JSONL_INTEGER || high > JSONL_REAL)
        return JSONL_MIXED;
    return low == JSONL_WIDE_INTEGER ? JSONL_HUGE_INTEGER : high;
}

static int node_join(struct scan *scan, size_t number, enum jsonl_kind found) {
    struct node *node = &scan->nodes[number];
    enum jsonl_kind kind = kinds_join(node->kind, found);
    if (kind == node->kind)
        return 0;
    node->line = scan->line;
    node->kind = kind;
    return scan->trial ? trial_fail(scan) : 0;
}

/* Gives 0 as the member if the object has too many. */
static int member_find(struct scan *scan, size_t number, const char *key, size_t *out) {
    json_t *members = scan->nodes[number].members;
    *out = (size_t)json_integer_value(json_object_get(members, key));
    if (*out)
        return 0;
    if (number && json_object_size(members) == MAX_INNER_KEYS)
        return node_join(scan, number, JSONL_TOO_LARGE);
    if (node_add(scan, out))
        return scan->err->code;
    members = scan->nodes[number].members = members ?: json_object();
    return json_object_set_new(members, key, json_integer((json_int_t)*out)) ? error_no_memory(scan->err) : 0;
}

// NOLINTNEXTLINE(misc-no-recursion): at most SCHEMA_MAX_NESTING deep.
static int value_scan(struct scan *scan, size_t number, json_t *value, unsigned depth) {
    if (node_join(scan, number, depth > SCHEMA_MAX_NESTING ? JSONL_TOO_LARGE : value_kind(scan, value)))
        return scan->err->code;
    scan->nodes[number].bytes += sizeof(uint64_t) + json_string_length(value);
    if (scan->nodes[number].kind >= JSONL_MIXED)
        return 0;
    size_t inner = scan->nodes[number].item;
    if (json_is_array(value) && !inner && node_add(scan, &inner))
        return scan->err->code;
    scan->nodes[number].item = inner;
    for (size_t i = 0, count = json_array_size(value); i < count; i++)
        if (value_scan(scan, inner, json_array_get(value, i), depth + 1))
            return scan->err->code;
    const char *key;
    json_t *member;
    json_object_foreach (value, key, member)
        if (member_find(scan, number, key, &inner) || (inner && value_scan(scan, inner, member, depth + 1)))
            return scan->err->code;
    return 0;
}

static int line_scan(struct scan *scan, struct cursor line) {
    json_error_t fault;
    json_t *value = jsonl_line_parse(line, &scan->quoted, &fault);
    int rc;
    if (json_is_object(value))
        rc = value_scan(scan, 0, value, 0);
    else if (value)
        rc = error_set(scan->err, -EINVAL, "%s: line %" PRIu64 " is not a JSON object; write " JSONL_REMEDY,
                       scan->file->path, scan->line);
    else if (errno == ENOMEM)
        rc = error_no_memory(scan->err);
    else if (!scan->rows && json_error_code(&fault) == json_error_premature_end_of_input)
        rc = error_set(scan->err, -EINVAL,
                       "%s: is in no known format, since line %" PRIu64
                       " ends within a JSON value, as if indented or cut off; write " JSONL_REMEDY,
                       scan->file->path, scan->line);
    else
        rc = error_set(scan->err, -EINVAL,
                       "%s: line %" PRIu64
                       " is not JSON: %s, at character %d; mend or remove it, and write each "
                       "sample on one line",
                       scan->file->path, scan->line, fault.text, fault.column);
    json_decref(value);
    return rc;
}

static int run_add(struct scan *scan, uint64_t offset) {
    if (!grow_array(scan->runs, scan->run_capacity, scan->run_count + 1))
        return error_no_memory(scan->err);
    scan->runs[scan->run_count++] = (struct jsonl_run){scan->rows, offset, scan->line};
    return 0;
}

static int part_read(const struct scan *scan, struct part *part, uint64_t offset) {
    uint64_t left = file_bytes(scan->file) - offset;
    part->bytes = 0;
    for (uint64_t step = STEP_BYTES; !part->bytes && step <= LINE_MAX_BYTES; step *= 2) {
        uint64_t bytes = min_u64(step, left);
        if (!buffer_reserve(&part->room, bytes))
            return error_no_memory(scan->err);
        if (open_context_step(scan->context, "indexing", offset, offset + left, scan->err) ||
            file_read(scan->file, offset, bytes, part->room.data, scan->err))
            return scan->err->code;
        const uint8_t *newline = memrchr(part->room.data, '\n', bytes);
        part->bytes = bytes == left ? left : newline ? (uint64_t)(newline + 1 - part->room.data) : 0;
    }
    return 0;
}

static int part_try(void *user, size_t number, const struct open_context *context, struct error *err) {
    (void)context;
    struct scan *scan = user;
    struct part *part = &scan->parts[number];
    struct scan trial = {.file = scan->file,
                         .nodes = calloc(scan->node_count, sizeof(struct node)),
                         .trial = true,
                         .err = err};
    bool passed = trial.nodes;
    for (size_t i = 0; passed && i < scan->node_count; i++) {
        trial.nodes[i] = scan->nodes[i];
        trial.nodes[i].bytes = 0;
    }
    for (struct cursor text = {part->room.data, part->bytes}, line;
         passed && jsonl_line_next(&text, &trial.line, &line);)
        passed = line_scan(&trial, line) == 0;
    part->nodes = passed ? trial.nodes : NULL;
    part->node_count = scan->node_count;
    free(passed ? NULL : trial.nodes);
    return 0;
}

/* A trial holds even if an earlier part has changed kinds since, because kinds only widen. */
static int part_scan(struct scan *scan, const struct part *part, uint64_t start) {
    struct cursor text = {part->room.data, part->bytes};
    if (!part->bytes)
        return error_set(scan->err, -EINVAL,
                         "%s: line %" PRIu64 " is longer than the limit of %s; write " JSONL_REMEDY,
                         scan->file->path, scan->line + 1, text_size(LINE_MAX_BYTES).text);
    scan->digest = XXH64(text.next, text.left_bytes, scan->digest);
    for (size_t i = 0; part->nodes && i < part->node_count; i++)
        scan->nodes[i].bytes += part->nodes[i].bytes;
    for (struct cursor line; jsonl_line_next(&text, &scan->line, &line);) {
        uint64_t offset = start + part->bytes - text.left_bytes;
        if (!part->nodes && line_scan(scan, line))
            return scan->err->code;
        scan->rows++;
        if (offset - scan->runs[scan->run_count - 1].offset >= RUN_BYTES && run_add(scan, offset))
            return scan->err->code;
    }
    return 0;
}

/* Goes on by up to `most` parts. One with a long line is the last, which bounds the memory. */
static int parts_scan(struct scan *scan, uint64_t *offset, size_t most) {
    const struct open_context quiet = {.cancelled = scan->context->cancelled};
    size_t count = 0;
    int rc = 0;
    for (uint64_t end = *offset; rc == 0 && count < most && end < file_bytes(scan->file);) {
        struct part *part = &scan->parts[count++];
        rc = part_read(scan, part, end);
        end += part->bytes;
        if (part->room.bytes > STEP_BYTES)
            break;
    }
    if (rc == 0 && count > 1)
        rc = parallel_run(count, part_try, scan, &quiet, "indexing", scan->err);
    for (struct part *part = scan->parts; part < scan->parts + count; part++) {
        rc = rc ?: part_scan(scan, part, *offset);
        *offset += part->bytes;
        buffer_clear(&part->room);
        free(part->nodes);
        part->nodes = NULL;
    }
    return rc;
}

static int file_scan(struct scan *scan) {
    uint64_t end = file_bytes(scan->file), offset = 0;
    uint32_t processors = end > STEP_BYTES ? machine_cpu_count() : 1;
    scan_count++;
    int rc = parts_scan(scan, &offset, 1); /* The first would fail its trial. */
    while (rc == 0 && offset < end)
        rc = parts_scan(scan, &offset, min_u64(div_up(processors, scan_count), MOST_PARTS));
    scan_count--;
    return rc ?: run_add(scan, end);
}

static int column_add(struct scan *scan, const struct jsonl_column *column) {
    if (scan->column_count == SCHEMA_MAX_COLUMNS)
        return keys_refuse(scan);
    if (!grow_array(scan->columns, scan->column_capacity, scan->column_count + 1))
        return error_no_memory(scan->err);
    scan->columns[scan->column_count++] = *column;
    return 0;
}

/* Adds the leaves at and below a node, to which `column` has `used` bytes of way. */
// NOLINTNEXTLINE(misc-no-recursion): at most SCHEMA_MAX_NESTING deep.
static int columns_list(struct scan *scan, size_t number, struct jsonl_column column, size_t used) {
    const struct node *node = &scan->nodes[number];
    column.kind = used + 4 > JSONL_WAY_BYTES ? JSONL_TOO_LARGE : node->kind;
    column.line = node->line;
    column.bytes = node->bytes;
    if (column.kind == JSONL_ARRAY) {
        column.way[used] = JSONL_LIST;
        return columns_list(scan, node->item, column, used + 1);
    }
    if (column.kind != JSONL_OBJECT)
        return number ? column_add(scan, &column) : 0;
    const char *key;
    json_t *member;
    json_object_foreach (node->members, key, member) {
        struct jsonl_column inner = column;
        inner.way[used] = JSONL_KEY;
        memcpy(inner.way + used + 1, key, min_u64(strlen(key), JSONL_WAY_BYTES - used - 3));
        if (columns_list(scan, (size_t)json_integer_value(member), inner, used + strlen(key) + 2))
            return scan->err->code;
    }
    return 0;
}

static int index_write(const struct scan *scan, struct index *out) {
    size_t column_bytes = scan->column_count * sizeof(*scan->columns);
    size_t run_bytes = scan->run_count * sizeof(*scan->runs);
    if (index_allocate(out, sizeof(struct jsonl_index) + column_bytes + run_bytes, scan->file->path,
                       scan->err))
        return scan->err->code;
    struct jsonl_index *index = out->data;
    *index = (struct jsonl_index){scan->column_count, scan->run_count - 1, scan->digest};
    if (scan->columns)
        memcpy(index->columns, scan->columns, column_bytes);
    if (scan->runs)
        memcpy(index->columns + index->column_count, scan->runs, run_bytes);
    return 0;
}

static int index_build(void *user, struct index *out, struct error *err) {
    struct scan *scan = user;
    scan->err = err;
    int rc = node_add(scan, &(size_t){0}) ?: run_add(scan, 0) ?: file_scan(scan);
    if (rc == 0)
        rc = columns_list(scan, 0, (struct jsonl_column){0}, 0) ?: index_write(scan, out);
    for (size_t i = 0; i < scan->node_count; i++)
        json_decref(scan->nodes[i].members);
    free(scan->nodes);
    free(scan->runs);
    free(scan->columns);
    return rc;
}

static bool index_is_sound(const struct index *index, uint64_t file_bytes) {
    (void)file_bytes; /* Each run is checked when it is read. */
    const struct jsonl_index *own = index->data;
    bool sound = index->bytes >= sizeof(*own) && own->column_count <= SCHEMA_MAX_COLUMNS &&
                 own->run_count < index->bytes &&
                 index->bytes == sizeof(*own) + own->column_count * sizeof(struct jsonl_column) +
                                     (own->run_count + 1) * sizeof(struct jsonl_run) &&
                 jsonl_runs(own)[0].first_row == 0;
    for (uint64_t i = 0; sound && i < own->column_count; i++) {
        const char *end = own->columns[i].way + JSONL_WAY_BYTES;
        sound = own->columns[i].kind <= JSONL_TOO_LARGE && !end[-1] && !end[-2];
    }
    for (uint64_t i = 0; sound && i < own->run_count; i++)
        sound = jsonl_runs(own)[i].first_row <= jsonl_runs(own)[i + 1].first_row;
    return sound;
}

int jsonl_index_get(const struct file *file, const struct open_context *context,
                    const struct jsonl_index **out, struct error *err) {
    static const struct index_cache cache = {0x15040002, index_is_sound};
    return file_index(file, &cache, index_build, &(struct scan){.file = file, .context = context},
                      (const void **)out, err);
}
