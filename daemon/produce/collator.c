#include "daemon/produce/collator.h"

#include "common/util.h"
#include "daemon/dataset/table_columns.h"
#include "daemon/produce/offload.h"
#include "daemon/produce/producer.h"
#include "daemon/produce/read_ahead.h"
#include "daemon/produce/rows.h"
#include "daemon/tabular/page_cache.h"

#define TASK_BYTES (4 * MIB) /* About a millisecond's work. */
#define GUESS_SAMPLES 256U
#define MOST_JPEG_ROOM_BYTES (256 * MIB) /* For a field of one slice. The CPU decodes what does not fit. */
#define GUESS_RUN 128U /* In a table, where each place costs a page, they come in runs of this many. */
#define AHEAD_BYTES (64 * MIB) /* Enough pages for every worker to decode some. */
#define AHEAD_CACHE_DIVISOR 16U

struct collator {
    struct producer producer;
    struct recipes recipes;
    const struct recipe *measured[PROTO_MAX_FIELDS]; /* For each length set. */
    struct read_ahead *ahead;                        /* NULL if nothing is decoded ahead. */
    const struct column *paged[PROTO_MAX_FIELDS];    /* The columns whose pages are decoded, each once. */
    uint32_t paged_count;
};

static struct collator *collator_of(const struct producer *producer) {
    return CONTAINER_OF(producer, struct collator, producer);
}

static void *reader_scratch_create(void) {
    return reader_create();
}

static void reader_scratch_destroy(void *reader) {
    reader_destroy(reader);
}

static const struct scratch_type reader_scratch = {reader_scratch_create, reader_scratch_destroy};

struct reader *collator_reader(const struct scratch *scratch) {
    return scratch_find(scratch, &reader_scratch);
}

static void cuts_mark(const struct field_fill *filled, uint32_t field, proto_cut *cuts) {
    for (uint64_t row = 0; row < filled->rows; row++)
        if (!cuts[row] && rows_sample_length(filled, row) > filled->recipe->field->padding.max_length)
            cuts[row] = (proto_cut)(field + 1);
}

int collator_fill(const struct recipes *recipes, struct scratch *scratch, const struct fill *fill,
                  uint64_t *bad_row, struct error *err) {
    struct field_fill own = {.rows = fill->rows,
                             .indices = fill->indices,
                             .keys = fill->keys,
                             .target = fill->target,
                             .reader = scratch_get(scratch, &reader_scratch),
                             .offload = fill->offload,
                             .thread_scratch = scratch};
    if (!own.reader)
        return error_no_memory(err);
    offload_clear(&fill->offload, fill->rows);
    int rc = 0;
    /* After a bad sample, the other fields still fill the rows before it. */
    for (uint32_t i = 0; i < recipes->count && (rc == 0 || rc == -EBADMSG); i++) {
        const struct field *field = &recipes->fields[i];
        if (!fill->out[i])
            continue;
        own.recipe = &recipes->each[i];
        own.out = fill->out[i];
        own.field_number = i;
        own.lengths =
            field->form == PROTO_FORM_FIXED ? (struct row_lengths){0} : fill->lengths[field->length_set];
        own.lengths.longest = field_width(field, own.lengths.longest);
        own.scratch = scratch_get(scratch, own.recipe->kind->scratch);
        rc = (own.scratch ? own.recipe->kind->fill(&own, err) : error_no_memory(err)) ?: rc;
        if (field->cuts && fill->cuts && (rc == 0 || rc == -EBADMSG))
            cuts_mark(&own, i, fill->cuts);
    }
    if (rc == -EBADMSG)
        *bad_row = own.rows;
    return reader_finish(own.reader, rc, err);
}

static void collator_expect(struct producer *producer, const uint64_t *indices, uint64_t rows) {
    const struct collator *collator = collator_of(producer);
    for (uint32_t i = 0; collator->ahead && i < collator->paged_count; i++)
        read_ahead_add(collator->ahead, collator->paged[i], indices, rows);
}

static int collator_produce(struct producer *producer, struct scratch *scratch, const struct fill *fill,
                            struct fill_done *done, uint64_t *bad_row, struct error *err) {
    (void)done;
    if (!producer->length_sets)
        collator_expect(producer, fill->indices, fill->rows);
    return collator_fill(&collator_of(producer)->recipes, scratch, fill, bad_row, err);
}

static int recipe_measure(const struct recipe *recipe, struct scratch *scratch, const uint64_t *indices,
                          uint64_t rows, uint64_t *lengths, uint64_t *bad_row, struct error *err) {
    struct reader *reader = scratch_get(scratch, &reader_scratch);
    if (!reader)
        return error_no_memory(err);
    int rc = 0;
    for (uint64_t row = 0; rc == 0 && row < rows; *bad_row = row++)
        if (recipe->kind->count)
            lengths[row] = recipe->kind->count(recipe->column, indices[row]);
        else
            rc = column_length(recipe->column, indices[row], reader, &lengths[row], err);
    return reader_finish(reader, rc, err);
}

static int collator_measure(struct producer *producer, struct scratch *scratch, uint32_t length_set,
                            const uint64_t *indices, uint64_t rows, uint64_t *lengths, uint64_t *bad_row,
                            struct error *err) {
    if (length_set == 0)
        collator_expect(producer, indices, rows);
    return recipe_measure(collator_of(producer)->measured[length_set], scratch, indices, rows, lengths,
                          bad_row, err);
}

/* Has a remote sample's size fetched, if no index holds it. */
static void length_expect(const struct column *column, uint64_t sample) {
    struct extent extent;
    (void)column_expect_object(column, sample, true);
    if (column->arrays && column_foresee(column, sample, &extent))
        (void)file_expect(extent.file, (struct byte_range){extent.offset, 1}, (struct byte_range){0});
}

/* Looks at a few samples from all over the data. A bad one is for on_error to judge. */
static int lengths_guess(struct producer *producer, const struct recipe *recipe, struct error *err) {
    struct field *field = recipe->field;
    uint64_t samples = dataset_samples(producer->dataset), count = min_u64(samples, GUESS_SAMPLES);
    uint64_t run = segment_is_table(recipe->column->segments) ? GUESS_RUN : 1;
    for (uint64_t i = 0; i < count; i++)
        length_expect(recipe->column, samples / count * i);
    struct scratch scratch = {0};
    int rc = 0;
    for (uint64_t i = 0; (rc == 0 || rc == -EBADMSG) && i < count; i++) {
        uint64_t sample = samples / count * (i - i % run) + i % run, length = 0, bad_row;
        rc = recipe_measure(recipe, &scratch, &sample, 1, &length, &bad_row, err);
        field->mean_length += div_up(length, count);
        field->most_length = max_u64(field->most_length, length);
    }
    scratch_clear(&scratch);
    return rc == -EBADMSG ? 0 : rc;
}

static int length_set_join(struct collator *collator, struct recipe *recipe, struct error *err) {
    struct producer *producer = &collator->producer;
    struct field *field = recipe->field;
    while (field->length_set < producer->length_sets &&
           (collator->measured[field->length_set]->column != recipe->column ||
            collator->measured[field->length_set]->kind->count != recipe->kind->count))
        field->length_set++;
    if (field->length_set == producer->length_sets)
        collator->measured[producer->length_sets++] = recipe;
    if (field->form == PROTO_FORM_OFFSETS)
        return 0;
    int rc = lengths_guess(producer, recipe, err);
    uint64_t length =
        field->form == PROTO_FORM_LONGEST ? field_width(field, field->most_length) : field->mean_length;
    recipe->row_cost_bytes =
        max_u64(recipe->row_cost_bytes, min_u64(length, TASK_BYTES) * dtype_bytes(field->dtype));
    return rc;
}

static int jpeg_room_plan(struct producer *producer, const struct spec *spec, const struct recipe *recipe,
                          uint32_t entry, struct error *err) {
    struct field *field = recipe->field;
    int rc = lengths_guess(producer, recipe, err);
    uint64_t rows = spec->global_rows / spec->world / spec->slice_count;
    uint64_t mean_bytes = min_u64(field->mean_length, MOST_JPEG_ROOM_BYTES) + sizeof(struct proto_tables);
    field->jpeg_room_bytes =
        min_u64(rows * mean_bytes * 3 / 2 + 2 * field->most_length, MOST_JPEG_ROOM_BYTES);
    field->jpeg_entry = entry;
    return rc;
}

/* Pages that are read in random order and do not fit would leave the cache again before their turn. */
static int pages_plan(struct collator *collator, bool shuffled, struct error *err) {
    struct producer *producer = &collator->producer;
    for (uint32_t i = 0; i < collator->recipes.count; i++) {
        const struct column *column = collator->recipes.each[i].column;
        uint32_t seen = 0;
        while (seen < collator->paged_count && collator->paged[seen]->segments != column->segments)
            seen++;
        uint64_t bytes = seen < collator->paged_count ? 0 : table_column_page_bytes(column);
        if (bytes)
            collator->paged[collator->paged_count++] = column;
        producer->page_bytes += bytes;
    }
    uint64_t limit = page_cache_limit();
    if (!producer->page_bytes || (shuffled && producer->page_bytes > limit))
        return 0;
    uint64_t row_bytes = div_up(producer->page_bytes, max_u64(dataset_samples(producer->dataset), 1));
    producer->ahead_rows = min_u64(AHEAD_BYTES, limit / AHEAD_CACHE_DIVISOR) / row_bytes;
    collator->ahead = read_ahead_create(&reader_scratch);
    return collator->ahead ? 0 : error_no_memory(err);
}

static int collator_open(struct producer *producer, const struct spec *spec,
                         const struct open_context *context, struct error *err) {
    struct collator *collator = collator_of(producer);
    struct recipes *recipes = &collator->recipes;
    struct open_context selecting = *context;
    selecting.select = spec->select;
    selecting.fields = spec->fields;
    if (dataset_open(spec->data, "data", &selecting, &producer->dataset, err) ||
        recipes_plan(recipes, producer->dataset, spec->fields, spec->select, err))
        return err->code;
    producer->fields = recipes->fields;
    producer->field_count = recipes->count;
    uint64_t cost_bytes = 0;
    uint32_t jpeg_fields = 0;
    for (struct recipe *recipe = recipes->each; recipe < recipes->each + recipes->count; recipe++) {
        if (recipe->field->form != PROTO_FORM_FIXED && length_set_join(collator, recipe, err))
            return err->code;
        if (spec->offloads && recipe->field->wants_gpu && recipe->field->suits_gpu &&
            jpeg_room_plan(producer, spec, recipe, jpeg_fields++, err))
            return err->code;
        if (recipe->kind->decodes || column_may_be_bad(recipe->column))
            producer->workload = WORKLOAD_DECODES;
        producer->cuts |= recipe->field->cuts;
        cost_bytes += recipe->row_cost_bytes;
    }
    producer->task_rows = min_u64(div_up(TASK_BYTES, max_u64(cost_bytes, 1)), FILL_MAX_ROWS);
    return pages_plan(collator, context->shuffled, err);
}

static void collator_close(struct producer *producer) {
    read_ahead_destroy(collator_of(producer)->ahead);
    recipes_clear(&collator_of(producer)->recipes);
}

static const struct column *collator_column(const struct producer *producer, uint32_t field) {
    return collator_of(producer)->recipes.each[field].column;
}

static const struct column *collator_stored_column(const struct producer *producer, uint32_t field,
                                                   const char **reason) {
    const struct recipe *recipe = &collator_of(producer)->recipes.each[field];
    const struct column *column = recipe->column;
    *reason =
        recipe->field->form == PROTO_FORM_FIXED ? "its rows are converted or decoded" : "its size varies";
    return recipe->kind->copies && !column->computed && recipe->field->dtype == column->type.dtype ? column
                                                                                                   : NULL;
}

static const char *collator_read_method(const struct producer *producer, uint32_t field) {
    return column_read_method(collator_of(producer)->recipes.each[field].column);
}

const struct producer_ops collator_producer = {.bytes = sizeof(struct collator),
                                               .open = collator_open,
                                               .close = collator_close,
                                               .fill = collator_produce,
                                               .measure = collator_measure,
                                               .expect = collator_expect,
                                               .column = collator_column,
                                               .stored_column = collator_stored_column,
                                               .read_method = collator_read_method};
