#include "daemon/stream/batch.h"

#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "daemon/os/trace.h"

#define STEP_ROWS 1024U
#define MOST_AHEAD_STEPS 256U
#define EXPECTED_ROWS 512U

bool batch_init(struct batch *batch, const struct plan *plan, const struct ring *ring, uint32_t slot) {
    uint32_t length_sets = plan->producer->length_sets;
    uint64_t rows = ring->layout.slot_rows;
    batch->plan = plan;
    batch->ring = ring;
    batch->slot = slot;
    batch->descriptor = descriptor_create(ring, slot, length_sets);
    if (length_sets && (batch->indices = calloc(3 * rows, sizeof(uint64_t)))) {
        batch->keys = batch->indices + rows;
        batch->skips = batch->keys + rows;
    }
    batch->cuts = plan->producer->cuts ? calloc(rows, sizeof *batch->cuts) : NULL;
    return batch->descriptor && (!length_sets || batch->indices) && (!plan->producer->cuts || batch->cuts);
}

void batch_clear(struct batch *batch) {
    descriptor_destroy(batch->descriptor);
    free(batch->indices);
    free(batch->cuts);
}

static void areas_reset(struct batch *batch) {
    const struct layout *layout = &batch->ring->layout;
    for (uint32_t slice = 0; slice < layout->slice_count; slice++)
        offload_area_reset(&batch->areas[slice],
                           batch->ring->shared.base + ring_jpegs_offset(batch->ring, batch->slot, slice),
                           layout->jpeg_bytes, layout->jpeg_fields, layout->slice_rows);
}

bool batch_begin(struct batch *batch, const struct step *step) {
    batch->step = *step;
    batch->routes = ring_routes(batch->ring);
    batch->rows = 0;
    struct proto_slot *header = ring_slot_header(batch->ring, batch->slot);
    header->epoch = step->epoch;
    header->step = step->number;
    header->position = step->position;
    header->global_valid_rows = step->samples;
    header->flags = step->last ? PROTO_SLOT_LAST : 0;
    for (uint32_t slice = 0; slice < batch->plan->steps.slices; slice++) {
        batch->slices[slice] = step_slice(&batch->plan->steps, step, slice);
        batch->slice_rows[slice] = batch->slices[slice].rows;
        batch->first_rows[slice] = batch->rows;
        header->slices[slice] = (struct proto_slice){batch->rows, batch->slice_rows[slice]};
        batch->rows += batch->slice_rows[slice];
    }
    areas_reset(batch);
    if (batch->indices) {
        memset(batch->skips, 0, batch->rows * sizeof *batch->skips);
        return true;
    }
    descriptor_place(batch->descriptor, batch->slice_rows);
    descriptor_publish(batch->descriptor, batch->routes);
    return false;
}

uint64_t batch_gpu_images(const struct batch *batch) {
    uint64_t images = 0;
    for (uint32_t slice = 0; slice < batch->plan->steps.slices; slice++)
        images += batch->areas[slice].files;
    return images;
}

/* Some neighbouring rows of one slice, at most FILL_MAX_ROWS. */
struct rows {
    uint32_t slice;
    uint64_t first, count;
    uint64_t *indices, *keys;
};

static struct rows rows_within(const struct rows *rows, uint64_t first, uint64_t count) {
    return (struct rows){rows->slice, rows->first + first, count, rows->indices + first, rows->keys + first};
}

/* Finds the rows' samples, and shows the consumer those and which rows are valid. `skips` may be NULL. */
static int rows_draw(const struct batch *batch, struct scratch *scratch, struct rows rows,
                     const uint64_t *skips, struct error *err) {
    const struct order *order = batch->plan->order;
    const struct step_slice *slice = &batch->slices[rows.slice];
    struct proto_slot *header = ring_slot_header(batch->ring, batch->slot);
    uint64_t first = batch->first_rows[rows.slice] + rows.first;
    uint8_t *valid = proto_slot_valid(header, batch->ring->layout.slot_rows) + first;
    uint64_t valid_rows = min_u64(slice->samples - min_u64(rows.first, slice->samples), rows.count);
    memset(valid, 1, valid_rows);
    memset(valid + valid_rows, 0, rows.count - valid_rows);

    uint64_t positions[FILL_MAX_ROWS];
    for (uint64_t row = 0; row < rows.count; row++) {
        positions[row] = step_row_position(&batch->step, slice, rows.first + row);
        if (skips && skips[row]) {
            positions[row] = (positions[row] + skips[row]) % order->epoch_samples;
            valid[row] = 0;
        }
    }
    struct draw draw = {.epoch = order->ops->step_at ? batch->step.epoch : batch->step.number,
                        .rows = rows.count,
                        .positions = positions,
                        .indices = rows.indices,
                        .keys = rows.keys,
                        .shared_indices = proto_slot_indices(header) + first,
                        .step_position = batch->step.position};
    return order->ops->draw(order, scratch, &draw, err);
}

/* Tells the producer of a later step's samples, or of some from all over it. */
static void step_expect(const struct batch *batch, struct scratch *scratch) {
    const struct plan *plan = batch->plan;
    struct producer *producer = plan->producer->source ?: plan->producer;
    uint64_t steps = min_u64(producer->ahead_rows / max_u64(batch->rows, 1), MOST_AHEAD_STEPS);
    uint64_t left = plan->steps.epoch_samples - batch->step.position;
    if (!steps || !plan->order->ops->step_at || plan->steps.global_rows >= left / steps)
        return;
    struct step step = plan->order->ops->step_at(&plan->steps, batch->step.epoch,
                                                 batch->step.position + steps * plan->steps.global_rows);
    uint64_t positions[EXPECTED_ROWS], indices[EXPECTED_ROWS], keys[EXPECTED_ROWS];
    int64_t shown[EXPECTED_ROWS];
    struct draw draw = {step.epoch, 0, positions, indices, keys, shown, .step_position = step.position};
    uint64_t stride = div_up(batch->rows, EXPECTED_ROWS);
    for (uint32_t number = 0; number < plan->steps.slices; number++) {
        struct step_slice slice = step_slice(&plan->steps, &step, number);
        for (uint64_t row = 0; row < slice.samples && draw.rows < EXPECTED_ROWS; row += stride)
            positions[draw.rows++] = step_row_position(&step, &slice, row);
    }
    struct error ignored; /* That step will meet it too. */
    if (draw.rows && plan->order->ops->draw(plan->order, scratch, &draw, &ignored) == 0)
        producer->ops->expect(producer, indices, draw.rows);
}

/* `err` says what is wrong with the sample. Gives 0 if the row may show the next one. */
static int sample_skip(const struct batch *batch, uint32_t slice, uint64_t row, uint64_t sample,
                       uint64_t *skips, struct error *err) {
    const struct plan *plan = batch->plan;
    int rc = plan->bad_samples ? bad_samples_add(plan->bad_samples, sample, err) : -EBADMSG;
    if (rc)
        return rc;
    uint64_t position = step_row_position(&batch->step, &batch->slices[slice], row) + *skips;
    *skips += bad_runs_pass(plan->bad_runs, batch->step.epoch, position % plan->order->epoch_samples);
    if (*skips >= plan->order->epoch_samples)
        return error_set(err, -EBADMSG, "every sample is bad, so none can replace another. The last: %s",
                         err->text);
    return 0;
}

/* Measures one length set, and gives 1 if it had to replace a sample. */
static int rows_measure(struct batch *batch, struct scratch *scratch, const struct rows *rows,
                        uint32_t length_set, struct error *err) {
    struct producer *producer = batch->plan->producer;
    uint64_t *lengths = descriptor_lengths(batch->descriptor, length_set, rows->slice) + rows->first;
    uint64_t *skips = batch->skips + batch->first_rows[rows->slice] + rows->first;
    bool replaced = false;
    for (uint64_t row = 0, bad_row = 0;; replaced = true) {
        int rc = producer->ops->measure(producer, scratch, length_set, rows->indices + row, rows->count - row,
                                        lengths + row, &bad_row, err);
        if (rc != -EBADMSG)
            return rc ?: replaced;
        row += bad_row;
        if (sample_skip(batch, rows->slice, rows->first + row, rows->indices[row], &skips[row], err) ||
            rows_draw(batch, scratch, rows_within(rows, row, 1), &skips[row], err))
            return err->code;
    }
}

static int slice_measure(struct batch *batch, struct scratch *scratch, uint32_t slice, struct error *err) {
    uint32_t length_sets = batch->plan->producer->length_sets;
    for (uint64_t first = 0; first < batch->slice_rows[slice]; first += FILL_MAX_ROWS) {
        uint64_t kept = batch->first_rows[slice] + first;
        struct rows rows = {slice, first, min_u64(batch->slice_rows[slice] - first, FILL_MAX_ROWS),
                            batch->indices + kept, batch->keys + kept};
        int rc = rows_draw(batch, scratch, rows, batch->skips + kept, err);
        /* A replacement outdates the sets before the one that found it. */
        for (uint32_t set = 0; rc >= 0 && set<length_sets; set = rc> 0 && set > 0 ? 0 : set + 1)
            rc = rows_measure(batch, scratch, &rows, set, err);
        if (rc < 0)
            return rc;
    }
    return 0;
}

/* Has one length set count the longest row of the whole step. A bad sample fails all ranks alike. */
static int step_measure(struct batch *batch, struct scratch *scratch, uint32_t length_set,
                        struct error *err) {
    const struct step *step = &batch->step;
    const struct order *order = batch->plan->order;
    struct producer *producer = batch->plan->producer;
    uint64_t positions[STEP_ROWS], indices[STEP_ROWS], keys[STEP_ROWS], lengths[STEP_ROWS], longest = 0,
                                                                                            bad_row;
    int64_t shared[STEP_ROWS];
    for (uint64_t first = 0; first < step->samples; first += STEP_ROWS) {
        struct draw draw = {.epoch = step->epoch,
                            .rows = min_u64(step->samples - first, STEP_ROWS),
                            .positions = positions,
                            .indices = indices,
                            .keys = keys,
                            .shared_indices = shared,
                            .step_position = step->position};
        for (uint64_t row = 0; row < draw.rows; row++)
            positions[row] = step->position + first + row;
        if (order->ops->draw(order, scratch, &draw, err) ||
            producer->ops->measure(producer, scratch, length_set, indices, draw.rows, lengths, &bad_row, err))
            return err->code;
        for (uint64_t row = 0; row < draw.rows; row++)
            longest = max_u64(longest, lengths[row]);
    }
    descriptor_widen(batch->descriptor, length_set, longest);
    return 0;
}

static int global_measure(struct batch *batch, struct scratch *scratch, struct error *err) {
    const struct producer *producer = batch->plan->producer;
    bool done[PROTO_MAX_FIELDS] = {0};
    for (const struct field *field = producer->fields; field < producer->fields + producer->field_count;
         field++) {
        if (field->form != PROTO_FORM_LONGEST || done[field->length_set])
            continue;
        done[field->length_set] = true;
        if (step_measure(batch, scratch, field->length_set, err))
            return err->code;
    }
    return 0;
}

int batch_measure(struct batch *batch, struct scratch *scratch, struct arena *needed, struct error *err) {
    const struct layout *layout = &batch->ring->layout;
    for (uint32_t slice = 0; slice < layout->slice_count; slice++)
        if (slice_measure(batch, scratch, slice, err))
            return err->code;
    if (batch->plan->spec.global_longest && global_measure(batch, scratch, err))
        return err->code;
    step_expect(batch, scratch);
    *needed = descriptor_place(batch->descriptor, batch->slice_rows);
    if (needed->shard_bytes > layout->arena.shard_bytes || needed->host_bytes > layout->arena.host_bytes)
        return BATCH_TOO_LARGE;
    areas_reset(batch); /* After a replacement, all rows are filled again. */
    descriptor_publish(batch->descriptor, batch->routes);
    return 0;
}

static enum fill_target task_target(const struct task *task) {
    if (!task->batch->ring->first_gpu)
        return FILL_FOR_CPU;
    /* What goes into the slot with the same stores would push the trays out of the cache. */
    bool cached = task->range.routes->plan.mostly_early && tray_suits_cache(&task->range.tray);
    return cached ? FILL_IN_CACHE : FILL_FOR_GPU;
}

static struct offload task_offload(const struct task *task, uint64_t first_row) {
    struct batch *batch = task->batch;
    return (struct offload){.area = batch->ring->layout.jpeg_fields ? &batch->areas[task->range.slice] : NULL,
                            .first_row = first_row,
                            .overflows = task->overflows,
                            .postpones_caching = task->overflowed_lately && batch->step.epoch == 0};
}

static int rows_fill(struct task *task, struct scratch *scratch, struct rows rows, uint64_t *bad_row,
                     struct error *err) {
    const struct descriptor *descriptor = task->batch->descriptor;
    struct producer *producer = task->batch->plan->producer;
    uint8_t *out[PROTO_MAX_FIELDS];
    struct row_lengths lengths[PROTO_MAX_FIELDS];
    for (uint32_t i = 0; i < producer->field_count; i++) {
        /* A replacement does not fit what was measured, so the task then only seeks out the good samples. */
        bool outdated = task->changed_lengths && producer->fields[i].form != PROTO_FORM_FIXED;
        out[i] = outdated || task->range.routes->direct[i]
                     ? NULL
                     : descriptor_address(descriptor, &task->range, i, rows.first);
    }
    for (uint32_t set = 0; set < producer->length_sets; set++)
        lengths[set] = descriptor_row_lengths(descriptor, set, rows.slice, rows.first);
    struct fill fill = {rows.count, rows.indices,      rows.keys, out,
                        lengths,    task_target(task), NULL,      task_offload(task, rows.first)};
    if (task->batch->cuts) {
        fill.cuts = task->batch->cuts + task->batch->first_rows[rows.slice] + rows.first;
        memset(fill.cuts, 0, rows.count * sizeof *fill.cuts);
    }
    trace_begin("collate");
    int rc = producer->ops->fill(producer, scratch, &fill, &task->done, bad_row, err);
    trace_end();
    return rc;
}

int task_skip(struct task *task, uint64_t bad_row, uint64_t sample, struct error *err) {
    struct batch *batch = task->batch;
    task->next_row += bad_row;
    uint64_t row = batch->first_rows[task->range.slice] + task->range.first_row + task->next_row;
    if (bad_row || !task->skips)
        task->skips = batch->skips ? batch->skips[row] : 0;
    int rc = sample_skip(batch, task->range.slice, task->range.first_row + task->next_row, sample,
                         &task->skips, err);
    if (batch->skips) {
        batch->skips[row] = task->skips;
        task->changed_lengths = true;
    }
    return rc;
}

int task_fill(struct task *task, struct scratch *scratch, uint64_t *indices, struct error *err) {
    const struct batch *batch = task->batch;
    uint64_t keys[FILL_MAX_ROWS];
    struct rows all = {task->range.slice, task->range.first_row, task->range.rows, indices, keys};
    int rc = 0;
    if (batch->indices) {
        uint64_t kept = batch->first_rows[all.slice] + all.first;
        memcpy(indices, batch->indices + kept, all.count * sizeof *indices);
        all.keys = batch->keys + kept;
    } else if (all.count) {
        if (!all.slice && !all.first && !task->next_row)
            step_expect(batch, scratch);
        rc = rows_draw(batch, scratch, rows_within(&all, task->next_row, all.count - task->next_row), NULL,
                       err);
    }
    while (rc == 0 && task->next_row < all.count) {
        struct rows left = rows_within(&all, task->next_row, all.count - task->next_row);
        uint64_t bad_row = 0;
        if (task->skips && rows_draw(batch, scratch, rows_within(&left, 0, 1), &task->skips, err))
            return err->code;
        rc = rows_fill(task, scratch, left, &bad_row, err);
        if (rc != -EBADMSG)
            break;
        rc = task_skip(task, bad_row, left.indices[bad_row], err);
    }
    return rc;
}
