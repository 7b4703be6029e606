#include "daemon/stream/scheduler.h"

#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "common/util.h"
#include "daemon/produce/collator.h"
#include "daemon/ring/copies.h"
#include "daemon/stream/prefetch.h"
#include "daemon/stream/slots.h"
#include "daemon/stream/warnings.h"

/* This many threads that copy long rows fill a PCIe 5 link. More only take memory bandwidth from the GPU's
 * reads, and cores from the trainer. Short rows wait for memory's latency instead, and gain from every
 * worker. */
#define WORKERS_A_LINK 12U
#define LONG_ROW_BYTES (2 * KIB)

/* The messages, calls and wake-ups for a batch of up to this size cost about as much as making it. So several
 * share them, once the consumer has enough batches in hand not to notice. */
#define SMALL_BATCH_BYTES MIB

enum state {
    STATE_STOPPED, /* Before the start, after a failure, and at the end. */
    STATE_RUNNING,
    STATE_GROWING, /* The ring's memory must not be touched, and the consumer's messages are ignored. */
    STATE_GROWN,   /* They are still ignored, until it has the new ring. */
};

struct scheduler {
    /* Fixed at create. */
    const struct plan *plan;
    const struct order_ops *order;
    struct ring *ring;
    struct scheduler_events events;
    struct copies *copies;         /* NULL without a GPU. */
    struct prefetcher *prefetcher; /* NULL without URLs. */
    bool stays_near_gpu;
    struct pool_lane lane;

    pthread_mutex_t lock; /* Covers the rest. */
    pthread_cond_t work_ended;
    enum state state;
    struct slots slots;
    struct order_cursor next;         /* Of the next step to begin. */
    uint32_t generation;              /* As in proto_seek. */
    uint64_t in_flight;               /* Tasks and transfers. */
    uint64_t tasks_running;           /* Pending fills included. */
    uint64_t tasks_to_post;           /* Ready to start, and not yet asked of the pool. */
    uint64_t tasks_posted;            /* Asked of it, and not yet started. */
    STAILQ_HEAD(, slot_task) resumed; /* Running tasks whose pending fill met a bad sample. */
    bool publishing, failed;
    const struct slot_task *first_failed; /* Its slot is in the queue; `failure` is its error. */
    struct error failure;
    struct meter meter;
    struct tally tally;
    struct warnings warnings;
    sem_t *pass_wake;
    uint64_t pass_end_rows;
};

static struct order_cursor cursor_after(const struct step *step) {
    return (struct order_cursor){step->epoch + step->last, step->last ? 0 : step->position + step->samples};
}

static struct proto_shared *shared_of(const struct scheduler *scheduler) {
    return (struct proto_shared *)scheduler->ring->shared.base;
}

static void consumer_waits_read(struct scheduler *scheduler) {
    if (scheduler->state == STATE_GROWING)
        return;
    uint64_t wait_ns = atomic_load_explicit(&shared_of(scheduler)->wait_ns, memory_order_relaxed);
    uint64_t since_ns = atomic_load_explicit(&shared_of(scheduler)->waiting_since_ns, memory_order_relaxed);
    meter_note_waits(&scheduler->meter, wait_ns, since_ns);
}

/* It must come before a slot is used again, or its mark would count for the next batch there. */
static void taken_slots_read(struct scheduler *scheduler) {
    tally_take(&scheduler->tally,
               atomic_exchange_explicit(&shared_of(scheduler)->taken_slots, 0, memory_order_relaxed));
}

static bool batches_are_small(const struct scheduler *scheduler) {
    return scheduler->plan->producer->workload == WORKLOAD_COPIES &&
           layout_slot_bytes(&scheduler->ring->layout) <= SMALL_BATCH_BYTES;
}

/* How many batches the consumer has yet to take, if they are small and that is enough; else 0. */
static uint32_t batches_in_hand(struct scheduler *scheduler) {
    if (scheduler->state != STATE_RUNNING || !scheduler->order->step_at || !batches_are_small(scheduler))
        return 0;
    taken_slots_read(scheduler);
    uint32_t count = (uint32_t)__builtin_popcountll(scheduler->tally.offered_slots);
    return count >= PROTO_ENOUGH_IN_HAND ? count : 0;
}

static void meter_update(struct scheduler *scheduler) {
    struct meter *meter = &scheduler->meter;
    meter_advance(meter, now_ns(), slots_stage(&scheduler->slots));
    meter->tasks_running = scheduler->tasks_running;
    if (meter_mark_due(meter)) {
        consumer_waits_read(scheduler);
        meter_mark(meter);
    }
}

/* No more than there are trays for, and than the producer wants. Whatever takes up either ends in
 * work_schedule, which posts the rest. */
static void tasks_post(struct scheduler *scheduler) {
    uint64_t room = trays_room(&scheduler->slots.trays, &ring_routes(scheduler->ring)->plan);
    uint64_t most_fills = scheduler->plan->producer->most_fills;
    if (most_fills)
        room = min_u64(room, most_fills - min_u64(scheduler->tasks_running, most_fills));
    uint64_t count = min_u64(scheduler->tasks_to_post, room - min_u64(scheduler->tasks_posted, room));
    scheduler->tasks_to_post -= count;
    scheduler->tasks_posted += count;
    pool_post(&scheduler->lane, count);
}

/* Follows every change: gives free slots their steps and asks for workers. The cursor runs on into the next
 * epoch, so there is no stall between two. */
static void work_schedule(struct scheduler *scheduler) {
    if (scheduler->state != STATE_RUNNING)
        return;
    for (struct slot *slot; !scheduler->first_failed && (slot = slots_take_free(&scheduler->slots));) {
        struct step step = scheduler->order->step_at(&scheduler->plan->steps, scheduler->next.epoch,
                                                     scheduler->next.position);
        scheduler->next = cursor_after(&step);
        prefetcher_begin(scheduler->prefetcher, &step);
        scheduler->tasks_to_post += slots_begin(&scheduler->slots, slot, &step);
    }
    meter_update(scheduler);
    tasks_post(scheduler);
}

static struct proto_ready batch_hand_over(struct scheduler *scheduler, struct slot *slot) {
    const struct batch *batch = &slot->batch;
    struct totals *totals = &scheduler->meter.now;
    slots_hand_over(&scheduler->slots, slot);
    prefetcher_pass(scheduler->prefetcher);
    struct delivery delivery = {.batches = 1,
                                .rows = batch->rows,
                                .bytes = descriptor_bytes(batch->descriptor),
                                .gpu_images = batch_gpu_images(batch),
                                .cut_rows = warnings_review_batch(&scheduler->warnings, batch)};
    if (scheduler->order->step_at)
        delivery.end = cursor_after(&batch->step);
    tally_offer(&scheduler->tally, batch->slot, delivery);
    if (!scheduler->events.marks_taken)
        tally_take(&scheduler->tally, UINT64_MAX);
    totals->batches++;
    totals->rows += batch->rows;
    totals->bytes += delivery.bytes;
    if (scheduler->pass_wake && totals->rows >= scheduler->pass_end_rows) {
        sem_post(scheduler->pass_wake);
        scheduler->pass_wake = NULL;
    }
    return (struct proto_ready){.slot = batch->slot, .generation = scheduler->generation};
}

/* Finished batches wait for the next while the consumer has over twice as many. Should that one be slow, the
 * consumer's releases bring them out. */
static bool publishing_is_due(struct scheduler *scheduler) {
    bool more_to_come;
    uint32_t finished = slots_count_finished(&scheduler->slots, &more_to_come);
    return finished && (!more_to_come || 2 * finished >= batches_in_hand(scheduler));
}

/* One thread at a time sends, without the lock, and takes along whatever finishes meanwhile. */
static void finished_slots_publish(struct scheduler *scheduler) {
    if (scheduler->publishing)
        return;
    scheduler->publishing = true;
    const struct scheduler_events *events = &scheduler->events;
    while (scheduler->state == STATE_RUNNING && publishing_is_due(scheduler)) {
        struct proto_ready ready[PROTO_MAX_SLOTS];
        size_t count = 0;
        struct slot *slot;
        while ((slot = slots_finished_head(&scheduler->slots)) && slot->outcome == SLOT_WHOLE)
            ready[count++] = batch_hand_over(scheduler, slot);
        enum slot_outcome outcome = slot ? slot->outcome : SLOT_WHOLE;
        meter_update(scheduler);
        if (slot)
            scheduler->state = outcome == SLOT_FAILED ? STATE_STOPPED : STATE_GROWING;
        scheduler->failed = outcome == SLOT_FAILED;
        pthread_mutex_unlock(&scheduler->lock);
        if (count)
            events->ready(events->user, ready, count);
        if (outcome == SLOT_FAILED)
            events->failed(events->user, &scheduler->failure);
        if (outcome == SLOT_TOO_LARGE)
            events->outgrown(events->owner);
        pthread_mutex_lock(&scheduler->lock);
    }
    scheduler->publishing = false;
}

/* Tasks start in order, so the earliest that fails is the same one however they race. */
static void task_fail(struct scheduler *scheduler, const struct slot_task *task, const struct error *err) {
    const struct slot_task *first = scheduler->first_failed;
    struct slot *slot = task->slot;
    slot->outcome = SLOT_FAILED;
    if (scheduler->state == STATE_RUNNING && slot->queued &&
        (!first || (first->slot == slot ? task < first : slot->sequence < first->slot->sequence))) {
        scheduler->first_failed = task;
        scheduler->failure = *err;
    }
}

/* After a task or one of its transfers has ended. Once the lock is let go, the scheduler may be gone. */
static void work_end_and_unlock(struct scheduler *scheduler, struct slot_task *task,
                                const struct error *err) {
    if (err)
        task_fail(scheduler, task, err);
    scheduler->tasks_to_post += slots_end_work(&scheduler->slots, task);
    work_schedule(scheduler);
    finished_slots_publish(scheduler);
    scheduler->in_flight--;
    pthread_cond_signal(&scheduler->work_ended);
    pthread_mutex_unlock(&scheduler->lock);
}

static void transfer_done(struct transfer *transfer, const struct error *err) {
    struct slot_task *task = CONTAINER_OF(transfer, struct shard_transfer, transfer)->user;
    struct scheduler *scheduler = task->owner;
    pthread_mutex_lock(&scheduler->lock);
    task->slot->transfers--;
    work_end_and_unlock(scheduler, task, err);
}

/* Queues a filled task's rows on the GPUs at once, so that a large batch is copied while it is being made. */
static void task_send(struct scheduler *scheduler, struct slot_task *task, const uint64_t *indices) {
    const struct row_range *range = &task->work.range;
    struct slot *slot = task->slot;
    pthread_mutex_lock(&scheduler->lock);
    const struct descriptor *end = --slot->slice_tasks_left[range->slice] ? NULL : slot->batch.descriptor;
    bool stopped = scheduler->state == STATE_STOPPED; /* By now another daemon may have adopted the ring. */
    pthread_mutex_unlock(&scheduler->lock);
    for (uint32_t shard = 0; !stopped && shard < scheduler->ring->shard_count; shard++) {
        struct shard_transfer *transfer = copies_plan(scheduler->copies, range, indices, end, shard);
        if (!transfer)
            continue;
        transfer->user = task;
        transfer->transfer.done = transfer_done;
        pthread_mutex_lock(&scheduler->lock);
        trays_hold(&scheduler->slots.trays, &range->tray);
        transfer->transfer.can_wait = batches_in_hand(scheduler) > 0;
        slot->transfers++;
        scheduler->in_flight++;
        pthread_mutex_unlock(&scheduler->lock);
        device_submit(&transfer->transfer);
    }
}

static void task_end_and_unlock(struct scheduler *scheduler, struct slot_task *task,
                                const struct error *err) {
    scheduler->tasks_running--;
    task->slot->tasks_running--;
    task->slot->changed_lengths |= task->work.changed_lengths;
    work_end_and_unlock(scheduler, task, err);
}

/* On the producer's thread. Drawing a replacement may read a file, so that goes back to the pool. */
static void pending_fill_done(struct fill_done *done, int rc, uint64_t bad_row, uint64_t bad_sample,
                              struct error *err) {
    struct slot_task *task = CONTAINER_OF(done, struct slot_task, work.done);
    struct scheduler *scheduler = task->owner;
    bool resumes = rc == -EBADMSG && task_skip(&task->work, bad_row, bad_sample, err) == 0;
    if (rc == 0 && scheduler->copies)
        task_send(scheduler, task, NULL);
    pthread_mutex_lock(&scheduler->lock);
    if (!resumes || !task->slot->queued) {
        task_end_and_unlock(scheduler, task, rc ? err : NULL);
        return;
    }
    STAILQ_INSERT_TAIL(&scheduler->resumed, task, link);
    scheduler->tasks_posted++;
    pool_post(&scheduler->lane, 1);
    pthread_mutex_unlock(&scheduler->lock);
}

static struct slot_task *task_take(struct scheduler *scheduler) {
    scheduler->tasks_posted--;
    struct slot_task *task = STAILQ_FIRST(&scheduler->resumed);
    if (task) {
        STAILQ_REMOVE_HEAD(&scheduler->resumed, link);
        return task;
    }
    bool starved = false;
    task = scheduler->state == STATE_RUNNING ? slots_take_task(&scheduler->slots, &starved) : NULL;
    scheduler->tasks_to_post += starved;
    if (task) {
        task->owner = scheduler;
        task->work.done.call = pending_fill_done;
        scheduler->in_flight++;
        scheduler->tasks_running++;
        meter_update(scheduler); /* It may have taken the last tray. */
    }
    return task;
}

static int task_do(struct scheduler *scheduler, struct slot_task *task, struct scratch *scratch,
                   struct arena *needed, struct error *err) {
    struct batch *batch = &task->slot->batch;
    if (task->phase == PHASE_MEASURE)
        return batch_measure(batch, scratch, needed, err);
    if (task->phase == PHASE_VERIFY)
        return copies_verify(scheduler->copies, batch->routes, batch->slot, batch->slice_rows, err);
    topology_enter(scheduler->stays_near_gpu ? scheduler->ring->nodes[task->work.range.slice] : NULL);
    uint64_t indices[FILL_MAX_ROWS];
    int rc = task_fill(&task->work, scratch, indices, err);
    if (rc == 0 && scheduler->copies)
        task_send(scheduler, task, indices);
    return rc;
}

static uint64_t storage_ns(const struct scratch *scratch) {
    const struct reader *reader = collator_reader(scratch);
    return reader ? reader_storage_ns(reader) : 0;
}

static void task_run(struct pool_lane *lane, struct scratch *scratch) {
    struct scheduler *scheduler = CONTAINER_OF(lane, struct scheduler, lane);
    pthread_mutex_lock(&scheduler->lock);
    struct slot_task *task = task_take(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
    if (!task)
        return;

    bool needs_trays_back = task->work.range.tray.bytes && !batches_are_small(scheduler);
    uint64_t started_ns = now_ns(), storage_before_ns = storage_ns(scratch);
    struct arena needed = {0};
    struct error err;
    int rc = task_do(scheduler, task, scratch, &needed, &err);
    uint64_t task_ns = now_ns() - started_ns;

    pthread_mutex_lock(&scheduler->lock);
    scheduler->meter.now.task_ns += task_ns;
    scheduler->meter.now.storage_ns += storage_ns(scratch) - storage_before_ns;
    if (rc == FILL_PENDING) { /* The task is no longer ours, and may have ended. */
        pthread_mutex_unlock(&scheduler->lock);
        return;
    }
    if (rc == BATCH_TOO_LARGE) {
        task->slot->outcome = SLOT_TOO_LARGE;
        task->slot->needed = needed;
    }
    task_end_and_unlock(scheduler, task, rc < 0 ? &err : NULL);
    /* With a worker on every core, a copy thread that wakes may wait for a time slice, which outlasts the
     * trays. Small batches have a tray each. */
    if (needs_trays_back)
        sched_yield();
}

/* How many threads at once are of any use; 0 for all. */
static uint32_t useful_workers(const struct producer *producer, const struct ring *ring) {
    bool link_bound =
        ring->first_gpu && producer->workload == WORKLOAD_COPIES && ring->layout.row_bytes >= LONG_ROW_BYTES;
    const char *reason;
    for (uint32_t i = 0; i < producer->field_count; i++)
        link_bound &= producer->fields[i].row_bytes < LONG_ROW_BYTES ||
                      producer->ops->stored_column(producer, i, &reason);
    return link_bound ? WORKERS_A_LINK * ring->layout.slice_count : 0;
}

int scheduler_create(const struct plan *plan, struct ring *ring, const struct scheduler_events *events,
                     struct scheduler **out, struct error *err) {
    struct scheduler *scheduler = calloc(1, sizeof *scheduler);
    if (!scheduler)
        return error_no_memory(err);
    struct producer *producer = plan->producer;
    scheduler->plan = plan;
    scheduler->order = plan->order->ops;
    scheduler->ring = ring;
    scheduler->events = *events;
    /* Decoding needs every core more than it needs near memory. */
    scheduler->stays_near_gpu = producer->workload == WORKLOAD_COPIES;
    const struct numa_node *node = scheduler->stays_near_gpu ? ring->nodes[0] : NULL;
    scheduler->lane = (struct pool_lane){
        .run = task_run, .node = node ? node->id : NODE_ANY, .most_running = useful_workers(producer, ring)};
    scheduler->next = (struct order_cursor){plan->epoch, plan->position};
    tally_move(&scheduler->tally, scheduler->next);
    scheduler->warnings = (struct warnings){.send = events->warned, .user = events->user};
    pthread_mutex_init(&scheduler->lock, NULL);
    pthread_cond_init(&scheduler->work_ended, NULL);
    STAILQ_INIT(&scheduler->resumed);
    meter_start(&scheduler->meter, now_ns());

    /* Later routes never cut a slice into more tasks than the first do. */
    uint64_t slice_tasks = div_up(ring->layout.slice_rows, ring_routes(ring)->plan.task_rows);
    bool has_slots = slots_init(&scheduler->slots, plan, ring, slice_tasks);
    scheduler->copies = ring->first_gpu ? copies_create(ring, slice_tasks) : NULL;
    int rc = !has_slots || (ring->first_gpu && !scheduler->copies) ? error_no_memory(err) : 0;
    if (rc == 0)
        rc = prefetcher_create(plan, ring->slot_count, &scheduler->prefetcher, err);
    if (rc == 0 && producer->ops->attach)
        rc = producer->ops->attach(producer, ring_staging(ring), ring->layout.field_offsets, err);
    if (rc)
        scheduler_destroy(scheduler);
    else
        *out = scheduler;
    return rc;
}

void scheduler_start(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    warnings_review_plan(&scheduler->warnings, scheduler->plan);
    scheduler->state = STATE_RUNNING;
    work_schedule(scheduler);
    pthread_mutex_unlock(&scheduler->lock);
}

/* For a scheduler that no longer runs. */
static void work_drain(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    while (scheduler->in_flight)
        pthread_cond_wait(&scheduler->work_ended, &scheduler->lock);
    pthread_mutex_unlock(&scheduler->lock);
    pool_drain(&scheduler->lane);
}

void scheduler_destroy(struct scheduler *scheduler) {
    if (!scheduler)
        return;
    struct producer *producer = scheduler->plan->producer;
    pthread_mutex_lock(&scheduler->lock);
    if (scheduler->state == STATE_RUNNING)
        scheduler->state = STATE_STOPPED;
    pthread_mutex_unlock(&scheduler->lock);
    if (producer->ops->detach)
        producer->ops->detach(producer);
    work_drain(scheduler);
    prefetcher_destroy(scheduler->prefetcher);
    pthread_cond_destroy(&scheduler->work_ended);
    pthread_mutex_destroy(&scheduler->lock);
    copies_destroy(scheduler->copies);
    slots_clear(&scheduler->slots);
    free(scheduler);
}

bool scheduler_grow(struct scheduler *scheduler) {
    work_drain(scheduler);
    pthread_mutex_lock(&scheduler->lock);
    const struct slot *slot = slots_finished_head(&scheduler->slots);
    struct step step = slot->batch.step;
    struct arena needed = slot->needed;
    taken_slots_read(scheduler);
    pthread_mutex_unlock(&scheduler->lock);

    uint64_t wait_ns = atomic_load_explicit(&shared_of(scheduler)->wait_ns, memory_order_relaxed);
    struct error err;
    bool grown = ring_grow(scheduler->ring, needed, !scheduler->order->step_at, &err) == 0;

    pthread_mutex_lock(&scheduler->lock);
    if (grown) {
        atomic_store_explicit(&shared_of(scheduler)->wait_ns, wait_ns, memory_order_relaxed);
        slots_reset(&scheduler->slots);
        scheduler->tasks_to_post = scheduler->tasks_posted = 0;
        scheduler->first_failed = NULL;
        scheduler->state = STATE_GROWN;
    } else {
        error_write(&scheduler->failure, err.code,
                    "step %" PRIu64 " of epoch %" PRIu64
                    " has rows so long that it needs a larger ring: %s. Or cut "
                    "long rows, with a number as the field's \"length\"",
                    step.number, step.epoch, err.text);
        scheduler->failed = true;
    }
    pthread_mutex_unlock(&scheduler->lock);
    if (!grown)
        scheduler->events.failed(scheduler->events.user, &scheduler->failure);
    return grown;
}

void scheduler_await_routes(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    while (slots_use_older_routes(&scheduler->slots, ring_routes(scheduler->ring),
                                  scheduler->state == STATE_RUNNING))
        pthread_cond_wait(&scheduler->work_ended, &scheduler->lock);
    pthread_mutex_unlock(&scheduler->lock);
}

void scheduler_wake_after_pass(struct scheduler *scheduler, sem_t *wake) {
    const struct step_plan *steps = &scheduler->plan->steps;
    pthread_mutex_lock(&scheduler->lock);
    scheduler->pass_wake = wake;
    scheduler->pass_end_rows = scheduler->meter.now.rows + div_up(steps->epoch_samples, steps->world);
    pthread_mutex_unlock(&scheduler->lock);
}

/* Takes the lock and brings the tally up to date, unless the consumer's message was about a ring that is
 * being replaced. */
static bool message_lock(struct scheduler *scheduler) {
    pthread_mutex_lock(&scheduler->lock);
    if (scheduler->state != STATE_GROWING && scheduler->state != STATE_GROWN) {
        taken_slots_read(scheduler);
        return true;
    }
    pthread_mutex_unlock(&scheduler->lock);
    return false;
}

int scheduler_release(struct scheduler *scheduler, uint64_t slots) {
    if (!scheduler->order->step_at)
        return -EPROTO;
    if (!message_lock(scheduler))
        return 0;
    bool owned = slots_reclaim(&scheduler->slots, slots);
    if (owned) {
        scheduler->slots.free_mask |= slots;
        work_schedule(scheduler);
        finished_slots_publish(scheduler);
    }
    pthread_mutex_unlock(&scheduler->lock);
    return owned ? 0 : -EPROTO;
}

static bool seek_is_possible(const struct scheduler *scheduler, const struct proto_seek *seek) {
    return seek->epoch <= INT64_MAX && seek->position <= scheduler->plan->steps.epoch_samples;
}

static void cursors_move(struct scheduler *scheduler, const struct proto_seek *seek) {
    scheduler->generation = seek->generation;
    scheduler->next = (struct order_cursor){seek->epoch, seek->position};
    tally_move(&scheduler->tally, scheduler->next);
    work_schedule(scheduler);
}

int scheduler_seek(struct scheduler *scheduler, const struct proto_seek *seek) {
    if (!scheduler->order->step_at || !seek_is_possible(scheduler, seek))
        return -EPROTO;
    if (!message_lock(scheduler))
        return 0;
    slots_abandon(&scheduler->slots);
    scheduler->tasks_to_post = 0;
    pthread_cond_signal(
        &scheduler->work_ended); /* scheduler_await_routes may be waiting for a dropped task. */
    scheduler->first_failed = NULL;
    cursors_move(scheduler, seek);
    pthread_mutex_unlock(&scheduler->lock);
    return 0;
}

int scheduler_gather(struct scheduler *scheduler, const struct proto_gather *gather) {
    if (scheduler->order->step_at || gather->rows > scheduler->plan->steps.global_rows)
        return -EPROTO;
    if (!message_lock(scheduler))
        return 0;
    struct slots *slots = &scheduler->slots;
    bool owned = gather->slot < slots->count && slots_reclaim(slots, UINT64_C(1) << gather->slot);
    if (owned) {
        struct step step = {.number = gather->ordinal ? gather->ordinal - 1 : slots->next_sequence,
                            .samples = gather->rows};
        scheduler->tasks_to_post += slots_begin(slots, &slots->each[gather->slot], &step);
        work_schedule(scheduler);
    }
    pthread_mutex_unlock(&scheduler->lock);
    return owned ? 0 : -EPROTO;
}

int scheduler_restart(struct scheduler *scheduler, const struct proto_seek *start) {
    pthread_mutex_lock(&scheduler->lock);
    bool allowed =
        scheduler->state == STATE_GROWN && seek_is_possible(scheduler, start) && !start->generation;
    if (allowed) {
        scheduler->state = STATE_RUNNING;
        if (scheduler->order->step_at)
            tally_take_before(&scheduler->tally, (struct order_cursor){start->epoch, start->position});
        cursors_move(scheduler, start);
        if (scheduler->slots.depth < scheduler->slots.count)
            scheduler->events.depth(scheduler->events.user, scheduler->slots.depth);
    }
    pthread_mutex_unlock(&scheduler->lock);
    return allowed ? 0 : -EPROTO;
}

static int depth_set(struct scheduler *scheduler, uint64_t prefetch, struct error *err) {
    if (!scheduler->order->step_at)
        return error_set(err, -EINVAL, "prefetch: a table gathers only what it is asked for; tune a loader");
    if (scheduler->state == STATE_STOPPED || scheduler->failed)
        return error_set(err, -EINVAL, "prefetch: the stream is not running; see loaderctl status");
    uint32_t most = scheduler->slots.count - 1;
    if (prefetch < 1 || prefetch > most)
        return error_set(
            err, -EINVAL,
            "prefetch: this stream has room for 1 to %" PRIu32 "; for more, set prefetch in its spec", most);
    scheduler->slots.depth = (uint32_t)prefetch + 1;
    work_schedule(scheduler);
    if (scheduler->state == STATE_RUNNING) /* Else the consumer hears of it once it has the new ring. */
        scheduler->events.depth(scheduler->events.user, scheduler->slots.depth);
    return 0;
}

int scheduler_set_prefetch(struct scheduler *scheduler, uint64_t prefetch, struct error *err) {
    pthread_mutex_lock(&scheduler->lock);
    int rc = depth_set(scheduler, prefetch, err);
    pthread_mutex_unlock(&scheduler->lock);
    return rc;
}

struct pool_lane *scheduler_lane(struct scheduler *scheduler) {
    return &scheduler->lane;
}

void scheduler_status(struct scheduler *scheduler, struct scheduler_status *out) {
    pthread_mutex_lock(&scheduler->lock);
    meter_update(scheduler);
    consumer_waits_read(scheduler);
    if (scheduler->state != STATE_GROWING)
        taken_slots_read(scheduler);
    *out = (struct scheduler_status){
        .taken = scheduler->tally.taken,
        .warnings = scheduler->warnings.count,
        .totals = scheduler->meter.now,
        .window = meter_window(&scheduler->meter),
        .consumer_slots = (uint32_t)__builtin_popcountll(scheduler->slots.consumer_mask),
        .untaken_slots = (uint32_t)__builtin_popcountll(scheduler->tally.offered_slots),
        .prefetch = scheduler->slots.depth - 1};
    if (scheduler->failed)
        out->failure = scheduler->failure;
    pthread_mutex_unlock(&scheduler->lock);
}
