#include "daemon/stream/pipeline.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/util.h"
#include "daemon/collate/pool.h"
#include "daemon/stream/task.h"

/* A task's copies to one shard. The worker that filled the task owns it until the device does. */
struct delivery {
    struct transfer transfer;
    struct pipeline *pipeline;
    struct slot *slot;
};

/* Under pipeline->lock. */
struct slot {
    uint32_t index;
    struct step step;
    uint64_t rows;
    uint64_t slice_tasks, tasks_issued;
    uint64_t slice_tasks_left[PROTO_MAX_SHARDS];
    uint64_t in_flight; /* Tasks that run, and transfers. */
    bool queued;        /* Else one in flight belongs to an old generation, and is free once that ends. */
    bool failed;
    uint64_t sequence;
    TAILQ_ENTRY(slot) link;
};

struct rate_mark {
    uint64_t at_ns, rows;
};

struct pipeline {
    /* Fixed at create. */
    const struct supply *supply;
    struct pipeline_events events;
    uint64_t task_rows, most_slice_tasks;
    struct delivery *deliveries; /* By slot, shard and task; NULL without a GPU. */
    struct copy *copies;         /* One for each field of each delivery. */
    struct pool_lane lane;

    pthread_mutex_t lock; /* Covers the rest. */
    pthread_cond_t quiet;
    struct slot slots[PROTO_MAX_SLOTS];
    TAILQ_HEAD(, slot) queue;            /* The slots being made, in the order of their steps. */
    uint64_t free_slots, consumer_slots; /* One bit a slot. */
    uint64_t next_epoch, next_position, next_sequence;
    uint32_t generation;
    uint64_t in_flight; /* Over all slots. */
    bool running;       /* From start until failure or destroy. */
    bool publishing, failed;
    const struct slot *first_failed; /* In the queue; `failure` is its error. */
    struct error failure;
    uint64_t handed_epoch, handed_position, batches, rows;
    struct rate_mark marks[2]; /* The older first. */
};

static uint64_t slot_bit(const struct slot *slot) {
    return UINT64_C(1) << slot->index;
}

static bool slot_has_tasks(const struct pipeline *pipeline, const struct slot *slot) {
    return !slot->failed && slot->tasks_issued < slot->slice_tasks * pipeline->supply->plan.slices;
}

static void step_pass(const struct step *step, uint64_t *epoch, uint64_t *position) {
    *epoch = step->epoch + step->last;
    *position = step->last ? 0 : step->position + step->samples;
}

/* Describes the step to the consumer, cuts it into tasks and returns their number. */
static uint64_t slot_begin(struct pipeline *pipeline, struct slot *slot, const struct step *step) {
    const struct supply *supply = pipeline->supply;
    struct proto_slot *header = rings_slot_header(&supply->rings, slot->index);
    header->epoch = step->epoch;
    header->step = step->number;
    header->position = step->position;
    header->global_valid_rows = step->samples;
    header->flags = step->last ? PROTO_SLOT_LAST : 0;
    slot->rows = 0;
    slot->slice_tasks = 1;
    for (uint32_t slice = 0; slice < supply->plan.slices; slice++) {
        uint64_t rows = step_slice(&supply->plan, step, slice).rows;
        header->slices[slice] = (struct proto_slice){slice * supply->layout.slice_rows, rows};
        slot->rows += rows;
        slot->slice_tasks = max_u64(slot->slice_tasks, div_up(rows, pipeline->task_rows));
    }
    for (uint32_t slice = 0; slice < supply->plan.slices; slice++)
        slot->slice_tasks_left[slice] = slot->slice_tasks;
    slot->step = *step;
    slot->tasks_issued = 0;
    slot->failed = false;
    slot->queued = true;
    slot->sequence = pipeline->next_sequence++;
    TAILQ_INSERT_TAIL(&pipeline->queue, slot, link);
    return slot->slice_tasks * supply->plan.slices;
}

/* The cursor runs on into the next epoch, so there is no stall between them. */
static void free_slots_begin(struct pipeline *pipeline) {
    uint64_t tasks = 0;
    while (pipeline->running && pipeline->free_slots && !pipeline->first_failed) {
        struct slot *slot = &pipeline->slots[__builtin_ctzll(pipeline->free_slots)];
        pipeline->free_slots &= ~slot_bit(slot);
        struct step step = step_at(&pipeline->supply->plan, pipeline->next_epoch, pipeline->next_position);
        step_pass(&step, &pipeline->next_epoch, &pipeline->next_position);
        tasks += slot_begin(pipeline, slot, &step);
    }
    pool_post(&pipeline->lane, tasks);
}

static struct slot *finished_head(const struct pipeline *pipeline) {
    struct slot *slot = TAILQ_FIRST(&pipeline->queue);
    return pipeline->running && slot && !slot->in_flight && !slot_has_tasks(pipeline, slot) ? slot : NULL;
}

static struct proto_ready slot_hand_over(struct pipeline *pipeline, struct slot *slot) {
    TAILQ_REMOVE(&pipeline->queue, slot, link);
    slot->queued = false;
    pipeline->consumer_slots |= slot_bit(slot);
    step_pass(&slot->step, &pipeline->handed_epoch, &pipeline->handed_position);
    pipeline->batches++;
    pipeline->rows += slot->rows;
    uint64_t now = now_ns();
    if (now - pipeline->marks[1].at_ns >= NS_PER_S) {
        pipeline->marks[0] = pipeline->marks[1];
        pipeline->marks[1] = (struct rate_mark){now, pipeline->rows};
    }
    return (struct proto_ready){.slot = slot->index, .generation = pipeline->generation};
}

/* One thread at a time sends, without the lock, and takes along whatever finishes meanwhile. */
static void finished_slots_publish(struct pipeline *pipeline) {
    if (pipeline->publishing)
        return;
    pipeline->publishing = true;
    while (finished_head(pipeline)) {
        struct proto_ready ready[PROTO_MAX_SLOTS];
        size_t count = 0;
        struct slot *slot;
        while ((slot = finished_head(pipeline)) && !slot->failed)
            ready[count++] = slot_hand_over(pipeline, slot);
        if (slot) {
            pipeline->running = false;
            pipeline->failed = true;
        }
        pthread_mutex_unlock(&pipeline->lock);
        if (count)
            pipeline->events.ready(pipeline->events.user, ready, count);
        if (slot)
            pipeline->events.failed(pipeline->events.user, &pipeline->failure);
        pthread_mutex_lock(&pipeline->lock);
    }
    pipeline->publishing = false;
}

static void slot_fail(struct pipeline *pipeline, struct slot *slot, const struct error *err) {
    slot->failed = true;
    if (pipeline->running && slot->queued &&
        (!pipeline->first_failed || slot->sequence < pipeline->first_failed->sequence)) {
        pipeline->first_failed = slot;
        pipeline->failure = *err;
    }
}

static void work_begin(struct pipeline *pipeline, struct slot *slot) {
    slot->in_flight++;
    pipeline->in_flight++;
}

/* Ends a task or a transfer. Once this returns the pipeline may be gone. */
static void work_end(struct pipeline *pipeline, struct slot *slot, const struct error *err) {
    pthread_mutex_lock(&pipeline->lock);
    if (err)
        slot_fail(pipeline, slot, err);
    if (--slot->in_flight == 0 && !slot->queued) {
        pipeline->free_slots |= slot_bit(slot);
        free_slots_begin(pipeline);
    }
    finished_slots_publish(pipeline);
    if (--pipeline->in_flight == 0)
        pthread_cond_signal(&pipeline->quiet);
    pthread_mutex_unlock(&pipeline->lock);
}

static void delivery_done(struct transfer *transfer, const struct error *err) {
    struct delivery *delivery = CONTAINER_OF(transfer, struct delivery, transfer);
    work_end(delivery->pipeline, delivery->slot, err);
}

static void task_deliver(struct pipeline *pipeline, struct slot *slot, const struct task *task,
                         uint64_t number) {
    const struct supply *supply = pipeline->supply;
    pthread_mutex_lock(&pipeline->lock);
    bool ends_slice = --slot->slice_tasks_left[task->slice] == 0;
    pthread_mutex_unlock(&pipeline->lock);
    for (uint32_t i = 0; i < supply->rings.shard_count; i++) {
        const struct shard *shard = &supply->rings.shards[i];
        if (shard->slice != task->slice || !shard->memory.needs_copies)
            continue;
        uint64_t place =
            ((uint64_t)task->slot * supply->rings.shard_count + i) * pipeline->most_slice_tasks + number;
        struct copy *copies = &pipeline->copies[place * supply->layout.field_count];
        size_t count = task_copies(supply, task, pipeline->task_rows, ends_slice, shard, copies);
        if (count == 0)
            continue;
        struct delivery *delivery = &pipeline->deliveries[place];
        *delivery = (struct delivery){
            .transfer = {.ring = shard->ring, .copies = copies, .copy_count = count, .done = delivery_done},
            .pipeline = pipeline,
            .slot = slot};
        pthread_mutex_lock(&pipeline->lock);
        work_begin(pipeline, slot);
        pthread_mutex_unlock(&pipeline->lock);
        device_submit(&delivery->transfer);
    }
}

/* Takes the earliest step's next task, whose place among its slice's goes to `number`. Slices take turns,
 * so that the links of several GPUs are busy at once. There may be none: a seek or a failure drops tasks. */
static struct slot *task_take(struct pipeline *pipeline, struct task *task, uint64_t *number) {
    const struct step_plan *plan = &pipeline->supply->plan;
    struct slot *slot = NULL;
    pthread_mutex_lock(&pipeline->lock);
    if (pipeline->running)
        TAILQ_FOREACH (slot, &pipeline->queue, link)
            if (slot_has_tasks(pipeline, slot))
                break;
    if (slot) {
        *task = (struct task){
            .step = slot->step, .slot = slot->index, .slice = (uint32_t)(slot->tasks_issued % plan->slices)};
        *number = slot->tasks_issued++ / plan->slices;
        task->part = step_slice(plan, &task->step, task->slice);
        task->first_row = min_u64(*number * pipeline->task_rows, task->part.rows);
        task->rows = min_u64(pipeline->task_rows, task->part.rows - task->first_row);
        work_begin(pipeline, slot);
    }
    pthread_mutex_unlock(&pipeline->lock);
    return slot;
}

static void task_run(struct pool_lane *lane, struct collate_scratch *scratch) {
    struct pipeline *pipeline = CONTAINER_OF(lane, struct pipeline, lane);
    struct task task;
    uint64_t number;
    struct slot *slot = task_take(pipeline, &task, &number);
    if (!slot)
        return;
    struct error err;
    int rc = task.rows ? task_fill(pipeline->supply, &task, scratch, &err) : 0;
    if (rc == 0 && pipeline->deliveries)
        task_deliver(pipeline, slot, &task, number);
    work_end(pipeline, slot, rc ? &err : NULL);
}

int pipeline_create(const struct supply *supply, const struct pipeline_events *events, struct pipeline **out,
                    struct error *err) {
    struct pipeline *pipeline = calloc(1, sizeof *pipeline);
    if (!pipeline)
        return error_no_memory(err);
    pipeline->supply = supply;
    pipeline->events = *events;
    pipeline->task_rows = task_rows_choose(supply);
    pipeline->most_slice_tasks = div_up(supply->layout.slice_rows, pipeline->task_rows);
    pipeline->lane.run = task_run;
    pthread_mutex_init(&pipeline->lock, NULL);
    pthread_cond_init(&pipeline->quiet, NULL);
    TAILQ_INIT(&pipeline->queue);
    for (uint32_t i = 0; i < supply->rings.slot_count; i++) {
        pipeline->slots[i].index = i;
        pipeline->free_slots |= slot_bit(&pipeline->slots[i]);
    }
    pipeline->next_epoch = pipeline->handed_epoch = supply->epoch;
    pipeline->next_position = pipeline->handed_position = supply->position;
    pipeline->marks[0].at_ns = pipeline->marks[1].at_ns = now_ns();

    if (supply->rings.first_gpu) {
        size_t count = pipeline->most_slice_tasks * supply->rings.slot_count * supply->rings.shard_count;
        pipeline->deliveries = calloc(count, sizeof *pipeline->deliveries);
        pipeline->copies = calloc(count * supply->layout.field_count, sizeof *pipeline->copies);
        if (!pipeline->deliveries || !pipeline->copies) {
            pipeline_destroy(pipeline);
            return error_no_memory(err);
        }
    }
    *out = pipeline;
    return 0;
}

void pipeline_start(struct pipeline *pipeline) {
    pthread_mutex_lock(&pipeline->lock);
    pipeline->running = true;
    free_slots_begin(pipeline);
    pthread_mutex_unlock(&pipeline->lock);
}

void pipeline_destroy(struct pipeline *pipeline) {
    if (!pipeline)
        return;
    pthread_mutex_lock(&pipeline->lock);
    pipeline->running = false;
    while (pipeline->in_flight)
        pthread_cond_wait(&pipeline->quiet, &pipeline->lock);
    pthread_mutex_unlock(&pipeline->lock);
    pool_drain(&pipeline->lane);
    pthread_cond_destroy(&pipeline->quiet);
    pthread_mutex_destroy(&pipeline->lock);
    free(pipeline->copies);
    free(pipeline->deliveries);
    free(pipeline);
}

int pipeline_release(struct pipeline *pipeline, uint64_t slots) {
    pthread_mutex_lock(&pipeline->lock);
    bool owned = (slots & ~pipeline->consumer_slots) == 0;
    if (owned) {
        pipeline->consumer_slots &= ~slots;
        pipeline->free_slots |= slots;
        free_slots_begin(pipeline);
    }
    pthread_mutex_unlock(&pipeline->lock);
    return owned ? 0 : -EPROTO;
}

int pipeline_seek(struct pipeline *pipeline, const struct proto_seek *seek) {
    if (seek->epoch > INT64_MAX || seek->position > pipeline->supply->plan.epoch_samples)
        return -EPROTO;
    pthread_mutex_lock(&pipeline->lock);
    for (struct slot *slot; (slot = TAILQ_FIRST(&pipeline->queue));) {
        TAILQ_REMOVE(&pipeline->queue, slot, link);
        slot->queued = false;
        if (!slot->in_flight)
            pipeline->free_slots |= slot_bit(slot);
    }
    pipeline->first_failed = NULL;
    pipeline->generation = seek->generation;
    pipeline->next_epoch = pipeline->handed_epoch = seek->epoch;
    pipeline->next_position = pipeline->handed_position = seek->position;
    free_slots_begin(pipeline);
    pthread_mutex_unlock(&pipeline->lock);
    return 0;
}

void pipeline_status(struct pipeline *pipeline, struct pipeline_status *out) {
    pthread_mutex_lock(&pipeline->lock);
    uint64_t now = now_ns();
    /* Marks move only when batches do, so after a pause the newer one is old enough. */
    const struct rate_mark *since = &pipeline->marks[now - pipeline->marks[1].at_ns >= NS_PER_S];
    *out =
        (struct pipeline_status){.epoch = pipeline->handed_epoch,
                                 .position = pipeline->handed_position,
                                 .batches = pipeline->batches,
                                 .rows = pipeline->rows,
                                 .rows_per_s = (double)(pipeline->rows - since->rows) * NS_PER_S /
                                               (double)max_u64(now - since->at_ns, 1),
                                 .consumer_slots = (uint32_t)__builtin_popcountll(pipeline->consumer_slots)};
    if (pipeline->failed)
        out->failure = pipeline->failure;
    pthread_mutex_unlock(&pipeline->lock);
    out->stuck_ns = pool_stuck_ns(&pipeline->lane, out->stuck_path, sizeof out->stuck_path);
}
