#include "daemon/stream/prefetch.h"

#include <limits.h>

#include "daemon/dataset/blocks.h"
#include "daemon/dataset/joined.h"
#include "daemon/os/thread.h"
#include "daemon/store/remote/disk_cache.h"
#include "daemon/store/remote/fetch.h"
#include "daemon/store/remote/remote.h"

#define MOST_STEPS 16384U
#define MOST_WINDOW_BYTES (256 * MIB)
#define WINDOWS_IN_CACHE 4U /* For each stream. The cache holds on to the newest half of what it has. */
#define RINGS_IN_EPOCH 32U
#define DRAWN_ROWS 256U
#define LANE_BYTES (12 * MIB) /* The blocks that a lane has in use. */
#define DEFAULT_LANES_SHARE 16U

/* How much is fetched around a sample. */
enum breadth {
    BREADTH_SAMPLE,
    BREADTH_REQUEST,
    BREADTH_BLOCK,
};

struct prefetcher {
    /* Fixed at create. */
    const struct plan *plan;
    const struct column *columns[PROTO_MAX_FIELDS];
    uint32_t column_count, slot_count;
    uint64_t *block_starts, block_count; /* NULL unless the order goes by blocks. */
    uint64_t file_bytes;
    pthread_t thread;

    /* The thread's. */
    struct scratch scratch;
    enum breadth breadth;
    uint64_t asked_bytes;
    uint64_t asked_before[MOST_STEPS]; /* Each step, by its count. */

    pthread_mutex_t lock; /* Covers the rest. Steps are counted from the last seek. */
    pthread_cond_t moved;
    bool closing, sought;
    struct step first, latest; /* Of those that were begun. */
    uint64_t begun, passed;
    uint64_t sure_epoch; /* The consumer has reached it. It may never want the next. */
};

static struct step step_after(const struct plan *plan, const struct step *step) {
    return plan->order->ops->step_at(&plan->steps, step->epoch, step->position + step->samples);
}

static struct byte_range block_range(const struct prefetcher *prefetcher, const struct column *column,
                                     uint64_t sample, const struct file *file) {
    const uint64_t *start =
        prefetcher->block_starts +
        search_floor(prefetcher->block_starts, prefetcher->block_count, sizeof *start, sample);
    struct extent first, last;
    if (!column_foresee(column, start[0], &first) || !column_foresee(column, start[1] - 1, &last) ||
        first.file != file || last.file != file || last.offset < first.offset)
        return (struct byte_range){0};
    return (struct byte_range){first.offset, last.offset + last.bytes - first.offset};
}

/* `span` is NULL for the whole of a sample of the dataset's own. */
static void sample_fetch(struct prefetcher *prefetcher, const struct column *column, uint64_t sample,
                         const struct spans *span) {
    const uint64_t request_bytes = REQUEST_CHUNKS * CHUNK_BYTES;
    struct extent extent;
    if (!column_foresee(column, sample, &extent)) {
        prefetcher->asked_bytes += column_expect_object(column, sample, false);
        return;
    }
    struct byte_range needed = {extent.offset, extent.bytes}, wide = {0};
    const struct segment *segment = column_segment(column, sample);
    if (segment_is_table(segment)) {
        /* It is wide already. */
    } else if (prefetcher->breadth == BREADTH_REQUEST) {
        wide.offset = needed.offset / request_bytes * request_bytes;
        wide.bytes = round_up(needed.offset + needed.bytes, request_bytes) - wide.offset;
    } else if (prefetcher->breadth == BREADTH_BLOCK && !span) {
        wide = block_range(prefetcher, column, sample, extent.file);
    }
    if (span && !column->arrays && !segment_is_table(segment)) {
        const struct array *array = &segment->shard_file->fields[segment->field].array;
        uint64_t item_bytes = array->widened ? dtype_bytes(array->stored) : column->type.bytes;
        needed = (struct byte_range){needed.offset + span->first * item_bytes, span->length * item_bytes};
        wide.bytes = needed.bytes == extent.bytes ? wide.bytes : 0;
    }
    prefetcher->asked_bytes += file_expect(extent.file, needed, wide);
}

static void row_fetch(struct prefetcher *prefetcher, uint64_t sample) {
    for (uint32_t i = 0; i < prefetcher->column_count; i++) {
        const struct column *column = prefetcher->columns[i];
        if (!segment_is_joined(column_segment(column, sample)))
            sample_fetch(prefetcher, column, sample, NULL);
        else
            for (struct spans spans = spans_begin(column, sample); spans.stored && spans_next(&spans);)
                sample_fetch(prefetcher, spans.stored, spans.document, &spans);
    }
}

static uint64_t cache_share_bytes(void) {
    struct disk_cache_status cache = disk_cache_status();
    return cache.limit_bytes / max_u64(cache.users, 1);
}

static uint64_t window_bytes(void) {
    return min_u64(cache_share_bytes() / WINDOWS_IN_CACHE, MOST_WINDOW_BYTES);
}

/* More than a sample is worth fetching if the rest will be wanted before it is evicted. */
static enum breadth breadth_choose(const struct prefetcher *prefetcher) {
    const struct spec *spec = &prefetcher->plan->spec;
    if (spec->shuffle == SHUFFLE_BLOCKS) {
        uint64_t used_bytes =
            spec->lanes ? spec->lanes * LANE_BYTES : prefetcher->file_bytes / DEFAULT_LANES_SHARE;
        used_bytes = min_u64(max_u64(used_bytes / spec->world, LANE_BYTES), prefetcher->file_bytes);
        return used_bytes <= cache_share_bytes() ? BREADTH_BLOCK : BREADTH_SAMPLE;
    }
    bool fits = prefetcher->file_bytes <= disk_cache_status().limit_bytes;
    bool in_order = spec->shuffle != SHUFFLE_FULL && spec->world == 1;
    return !spec->subset && (fits || in_order) ? BREADTH_REQUEST : BREADTH_SAMPLE;
}

static bool step_is_wanted(struct prefetcher *prefetcher, uint64_t count) {
    pthread_mutex_lock(&prefetcher->lock);
    bool wanted = !prefetcher->closing && !prefetcher->sought && prefetcher->passed <= count;
    pthread_mutex_unlock(&prefetcher->lock);
    return wanted;
}

/* Waits for room in the queue, which a seek or a close empties. False if the step is no longer wanted. */
static bool queue_await(struct prefetcher *prefetcher, uint64_t count) {
    if (step_is_wanted(prefetcher, count))
        remote_await_room(prefetcher->plan->remote);
    return step_is_wanted(prefetcher, count);
}

/* Of a step that is larger than the window, the rest is left to the reads. */
static void step_fetch(struct prefetcher *prefetcher, const struct step *step, uint64_t count) {
    const struct plan *plan = prefetcher->plan;
    uint64_t positions[DRAWN_ROWS], indices[DRAWN_ROWS], keys[DRAWN_ROWS];
    uint64_t end_bytes = prefetcher->asked_bytes + cache_share_bytes() / WINDOWS_IN_CACHE;
    int64_t shown[DRAWN_ROWS];
    struct error ignored; /* That step will meet it too. */
    for (uint32_t number = 0; step->samples && number < plan->steps.slices; number++) {
        struct step_slice slice = step_slice(&plan->steps, step, number);
        for (uint64_t first = 0; first < slice.rows; first += DRAWN_ROWS) {
            struct draw draw = {
                step->epoch,   min_u64(slice.rows - first, DRAWN_ROWS), positions, indices, keys, shown,
                step->position};
            for (uint64_t row = 0; row < draw.rows; row++)
                positions[row] = step_row_position(step, &slice, first + row);
            if (!queue_await(prefetcher, count) ||
                plan->order->ops->draw(plan->order, &prefetcher->scratch, &draw, &ignored))
                return;
            for (uint64_t row = 0; row < draw.rows && prefetcher->asked_bytes <= end_bytes; row++)
                row_fetch(prefetcher, indices[row]);
        }
    }
}

static bool step_is_due(const struct prefetcher *prefetcher, const struct step *step, uint64_t count) {
    if (!prefetcher->begun || (step->epoch > prefetcher->sure_epoch && count >= prefetcher->begun))
        return false;
    return count <= prefetcher->passed ||
           (count - prefetcher->passed < MOST_STEPS &&
            prefetcher->asked_bytes - prefetcher->asked_before[prefetcher->passed % MOST_STEPS] <
                window_bytes());
}

static void *prefetcher_main(void *argument) {
    struct prefetcher *prefetcher = argument;
    struct step step = {0};
    pthread_mutex_lock(&prefetcher->lock);
    for (uint64_t count = 0; !prefetcher->closing;) {
        if (prefetcher->sought) {
            if (count)
                remote_forget(prefetcher->plan->remote);
            prefetcher->sought = false;
            step = prefetcher->first;
            count = 0;
        }
        if (!step_is_due(prefetcher, &step, count)) {
            pthread_cond_wait(&prefetcher->moved, &prefetcher->lock);
            continue;
        }
        prefetcher->breadth =
            step.epoch > prefetcher->sure_epoch ? BREADTH_SAMPLE : breadth_choose(prefetcher);
        pthread_mutex_unlock(&prefetcher->lock);
        prefetcher->asked_before[count % MOST_STEPS] = prefetcher->asked_bytes;
        step_fetch(prefetcher, &step, count++);
        step = step_after(prefetcher->plan, &step);
        pthread_mutex_lock(&prefetcher->lock);
    }
    pthread_mutex_unlock(&prefetcher->lock);
    scratch_clear(&prefetcher->scratch);
    return NULL;
}

void prefetcher_begin(struct prefetcher *prefetcher, const struct step *step) {
    if (!prefetcher)
        return;
    pthread_mutex_lock(&prefetcher->lock);
    struct step next = step_after(prefetcher->plan, &prefetcher->latest);
    if (!prefetcher->begun || step->epoch != next.epoch || step->position != next.position) {
        if (prefetcher->begun)
            remote_forget(prefetcher->plan->remote);
        prefetcher->sought = true;
        prefetcher->first = *step;
        prefetcher->begun = prefetcher->passed = 0;
        prefetcher->sure_epoch = step->epoch;
    }
    if (step->number >= prefetcher->slot_count)
        prefetcher->sure_epoch = step->epoch;
    prefetcher->latest = *step;
    prefetcher->begun++;
    pthread_cond_signal(&prefetcher->moved);
    pthread_mutex_unlock(&prefetcher->lock);
}

void prefetcher_pass(struct prefetcher *prefetcher) {
    if (!prefetcher)
        return;
    pthread_mutex_lock(&prefetcher->lock);
    /* A seek may have dropped batches that were begun. */
    prefetcher->passed = max_u64(min_u64(prefetcher->passed + 1, prefetcher->begun),
                                 prefetcher->begun - min_u64(prefetcher->begun, PROTO_MAX_SLOTS));
    pthread_cond_signal(&prefetcher->moved);
    pthread_mutex_unlock(&prefetcher->lock);
}

static void columns_find(struct prefetcher *prefetcher, const struct producer *producer) {
    for (uint32_t field = 0; field < producer->field_count; field++) {
        const struct column *column = producer->ops->column(producer, field);
        uint32_t seen = 0;
        while (seen < prefetcher->column_count && prefetcher->columns[seen] != column)
            seen++;
        if (seen == prefetcher->column_count && column->segment_count)
            prefetcher->columns[prefetcher->column_count++] = column;
    }
}

static void prefetcher_free(struct prefetcher *prefetcher) {
    pthread_cond_destroy(&prefetcher->moved);
    pthread_mutex_destroy(&prefetcher->lock);
    free(prefetcher->block_starts);
    free(prefetcher);
}

uint32_t prefetcher_most_slots(const struct plan *plan) {
    if (!remote_is_used(plan->remote) || !plan->order->ops->step_at)
        return PROTO_MAX_SLOTS;
    uint64_t steps = plan->steps.epoch_samples / plan->steps.global_rows;
    return (uint32_t)min_u64(steps / RINGS_IN_EPOCH, PROTO_MAX_SLOTS);
}

int prefetcher_create(const struct plan *plan, uint32_t slot_count, struct prefetcher **out,
                      struct error *err) {
    const struct producer *producer = plan->producer->source ?: plan->producer;
    *out = NULL;
    if (!remote_is_used(plan->remote) || !plan->order->ops->step_at || !producer->ops->column)
        return 0;
    struct prefetcher *prefetcher = calloc(1, sizeof *prefetcher);
    if (!prefetcher)
        return error_no_memory(err);
    struct remote_status status;
    remote_status(plan->remote, &status);
    prefetcher->plan = plan;
    prefetcher->slot_count = slot_count;
    prefetcher->file_bytes = status.file_bytes;
    pthread_mutex_init(&prefetcher->lock, NULL);
    pthread_cond_init(&prefetcher->moved, NULL);
    columns_find(prefetcher, producer);
    int rc = plan->spec.shuffle == SHUFFLE_BLOCKS
                 ? dataset_blocks(producer->dataset, &prefetcher->block_starts, &prefetcher->block_count, err)
                 : 0;
    rc = rc ?: thread_start(&prefetcher->thread, "loaderd-ahead", prefetcher_main, prefetcher, err);
    if (rc == 0)
        *out = prefetcher;
    else
        prefetcher_free(prefetcher);
    return rc;
}

void prefetcher_destroy(struct prefetcher *prefetcher) {
    if (!prefetcher)
        return;
    pthread_mutex_lock(&prefetcher->lock);
    prefetcher->closing = true;
    pthread_cond_signal(&prefetcher->moved);
    pthread_mutex_unlock(&prefetcher->lock);
    remote_forget(prefetcher->plan->remote);
    pthread_join(prefetcher->thread, NULL);
    prefetcher_free(prefetcher);
}
