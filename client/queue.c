#include "client/queue.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "client/connect/process.h"
#include "client/last_error.h"
#include "common/condition.h"
#include "common/util.h"

/* Small slots go back in groups, which share a message and its wake-ups in both processes. */
#define GROUP_BYTES (4 * MIB)
#define GROUPS_A_RING 4U
#define LEAST_GROUPED_DEPTH 16U

struct queue {
    /* Fixed at create. */
    unsigned process_generation;
    bool is_table;
    uint32_t most_held; /* As the caller was told. A later ring may have more slots. */
    int wake_fd;

    atomic_uint references; /* One a ring, and one until close. The last decrement pairs with the others. */
    pthread_mutex_t lock;
    pthread_cond_t can_acquire;
    pthread_cond_t changed; /* Anything has. For gathers, and the I/O thread between connections. */

    /* All the rest is under `lock`. */
    loaderd_ring *ring;           /* NULL after close. The I/O thread reads it without the lock. */
    struct connection connection; /* A copy, without a descriptor while detached. */

    /* Where the next batch to return is. Its generation counts the seeks that this ring has been sent. */
    struct proto_seek next;
    bool seek_unsent;
    bool epoch_ended; /* The next acquire says so. */
    struct table table;

    loaderd_batch *ready[PROTO_MAX_SLOTS]; /* Circular. */
    uint32_t ready_first, ready_count;
    uint64_t our_slots; /* All that are not the daemon's. */
    uint64_t held_slots, fenced_slots, idle_slots;
    /* Batches of earlier rings over the same GPU memory, each with a reference to its ring. The I/O thread
     * alone changes these, and reads them without the lock. */
    loaderd_batch *inherited[PROTO_MAX_SLOTS];
    uint32_t held_count; /* Over all rings. */
    uint32_t depth;
    uint64_t batches_taken;

    unsigned blocked_acquires, blocked_gathers;
    bool timed_out; /* The last acquire did. */
    int poll_fd;    /* -1 until it is asked for. */
    bool poll_readable;
    bool thread_asleep, thread_watching; /* As in queue_work. */
    bool stopped;
    struct error failure;   /* Its code is 0 while the stream runs. */
    bool failure_avoidable; /* By a seek, until acquire has returned it. */
};

int queue_check_process(const struct queue *queue) {
    if (queue->process_generation == process_generation())
        return 0;
    return last_error_set(-ECHILD, "this stream belongs to the process that this one was forked from; open a "
                                   "new stream after the fork");
}

/* For callers' threads, which may be in a forked child. Static functions below need the lock. */
static int queue_lock(struct queue *queue) {
    int rc = queue_check_process(queue);
    if (rc == 0)
        pthread_mutex_lock(&queue->lock);
    return rc;
}

static bool has_batch(const struct queue *queue) {
    return queue->ready_count && queue->held_count < queue->most_held;
}

static bool has_result(const struct queue *queue) {
    return queue->epoch_ended || has_batch(queue) || (queue->failure.code && !queue->ready_count);
}

/* The daemon owes acquire a batch. */
static bool would_block(const struct queue *queue) {
    return !has_result(queue) &&
           (queue->is_table ? queue->table.count > 0 : queue->held_count < queue->depth);
}

static bool is_running(const struct queue *queue) {
    return !queue->stopped && !queue->failure.code;
}

static bool is_starved(const struct queue *queue) {
    return queue->blocked_gathers ||
           (would_block(queue) && (queue->blocked_acquires || queue->timed_out || queue->poll_fd >= 0));
}

static void thread_wake(struct queue *queue) {
    if (queue->thread_asleep && eventfd_write(queue->wake_fd, 1) == 0)
        queue->thread_asleep = false;
}

/* How many released slots may wait for others: fewer as the ready batches run out, and none without those. */
static uint64_t returns_allowed_to_wait(const struct queue *queue) {
    if (queue->is_table || queue->depth < LEAST_GROUPED_DEPTH || !queue->ring)
        return 0;
    const struct layout *layout = &ring_view(queue->ring)->layout;
    uint64_t slot_bytes = (layout->ring.shard_bytes + layout->ring.host_bytes + layout->ring.jpeg_bytes) *
                          layout->opened.slice_count;
    uint64_t group = min_u64(queue->depth / GROUPS_A_RING, GROUP_BYTES / max_u64(slot_bytes, 1));
    return min_u64(group - (group > 0), queue->ready_count / 2);
}

static bool returns_are_due(const struct queue *queue) {
    uint64_t slots = queue->fenced_slots | (queue->is_table ? 0 : queue->idle_slots);
    return slots && (uint64_t)__builtin_popcountll(slots) > returns_allowed_to_wait(queue);
}

/* Sending from here spares the I/O thread a wake-up. If that fails, the thread tries again and reports. */
static void returns_send(struct queue *queue) {
    if (!queue->ring || !is_running(queue) || !returns_are_due(queue))
        return;
    struct proto_release release = {.slots = queue->idle_slots};
    if (queue->fenced_slots || queue->seek_unsent ||
        wire_send(queue->connection.fd, PROTO_RELEASE, &release, sizeof release, -1) < 0) {
        thread_wake(queue);
        return;
    }
    queue->our_slots &= ~release.slots;
    queue->idle_slots = 0;
}

/* Follows any change in what acquire would return. */
static void notify(struct queue *queue) {
    if (queue->blocked_acquires && !would_block(queue))
        pthread_cond_broadcast(&queue->can_acquire);
    pthread_cond_broadcast(&queue->changed);
    if (!queue->thread_watching && would_block(queue))
        thread_wake(queue);
    if (queue->poll_fd < 0 || queue->poll_readable == has_result(queue))
        return;
    eventfd_t count;
    if ((queue->poll_readable ? eventfd_read(queue->poll_fd, &count) : eventfd_write(queue->poll_fd, 1)) == 0)
        queue->poll_readable = !queue->poll_readable;
}

static void notify_and_unlock(struct queue *queue) {
    notify(queue);
    pthread_mutex_unlock(&queue->lock);
}

/* Returns false once the deadline has passed. */
static bool condition_await(struct queue *queue, pthread_cond_t *condition, uint64_t deadline_ns) {
    return deadline_ns == WAIT_FOREVER ? pthread_cond_wait(condition, &queue->lock) == 0
                                       : condition_wait_until(condition, &queue->lock, deadline_ns);
}

static void failure_set(struct queue *queue, const struct error *err) {
    queue->failure_avoidable = false;
    if (queue->failure.code)
        return;
    queue->failure = *err;
    /* Callers would take these for passing states, and try again for ever. */
    if (err->code == -ENODATA || err->code == -ETIMEDOUT || err->code == -ENOBUFS ||
        (queue->is_table && (err->code == -EINVAL || err->code == -E2BIG)))
        queue->failure.code = -EIO;
    if (queue->is_table && err->code == -ERANGE)
        queue->failure.code = -EBADMSG;
    notify(queue);
    thread_wake(queue);
}

static struct proto_shared *shared_of(const loaderd_ring *ring) {
    return (struct proto_shared *)ring_view(ring)->bases[0];
}

/* Tells the daemon how long the consumer has had nothing to do. Waits of several threads count once. */
static void wait_account(struct queue *queue, uint64_t start_ns) {
    struct proto_shared *shared = shared_of(queue->ring);
    uint64_t since_ns = atomic_exchange_explicit(&shared->waiting_since_ns, start_ns, memory_order_relaxed);
    if (since_ns)
        atomic_fetch_add_explicit(&shared->wait_ns, now_ns() - since_ns, memory_order_relaxed);
}

static void result_await(struct queue *queue, int timeout_ms) {
    uint64_t start_ns = now_ns();
    uint64_t deadline_ns = timeout_ms < 0 ? WAIT_FOREVER : start_ns + timeout_ms * NS_PER_MS;
    if (queue->blocked_acquires++ == 0)
        wait_account(queue, start_ns);
    notify(queue);
    while (would_block(queue) && condition_await(queue, &queue->can_acquire, deadline_ns))
        continue;
    if (--queue->blocked_acquires == 0)
        wait_account(queue, 0);
}

static loaderd_batch *ready_pop(struct queue *queue) {
    loaderd_batch *batch = queue->ready[queue->ready_first];
    queue->ready_first = (queue->ready_first + 1) % PROTO_MAX_SLOTS;
    queue->ready_count--;
    return batch;
}

static int epoch_over(struct queue *queue) {
    queue->epoch_ended = false;
    return last_error_set(-ENODATA, "the epoch is over; acquire again to start the next");
}

static int position_advance(struct queue *queue, const loaderd_batch_info *batch, struct error *err) {
    if (batch->epoch != queue->next.epoch || batch->position != queue->next.position)
        return connection_invalid(err, "a batch out of order");
    queue->epoch_ended = batch->last;
    queue->next.epoch += queue->epoch_ended;
    queue->next.position = batch->last ? 0 : batch->position + batch->global_valid_rows;
    return 0;
}

static int batch_take(struct queue *queue, loaderd_batch **out) {
    const loaderd_batch_info *batch = loaderd_batch_describe(queue->ready[queue->ready_first]);
    /* What was left of the epoch was a dropped tail. */
    if (!queue->is_table && batch->epoch == queue->next.epoch + 1 && batch->position == 0) {
        queue->next.epoch++;
        queue->next.position = 0;
        return epoch_over(queue);
    }
    int rc = queue->is_table ? table_take(&queue->table, batch, last_error())
                             : position_advance(queue, batch, last_error());
    if (rc < 0) {
        queue->ready_count = 0;
        failure_set(queue, last_error());
        return rc;
    }
    queue->held_count++;
    queue->held_slots |= BIT(batch->slot);
    queue->batches_taken++;
    atomic_fetch_or_explicit(&shared_of(queue->ring)->taken_slots, BIT(batch->slot), memory_order_relaxed);
    ring_keep(queue->ring);
    *out = ready_pop(queue);
    return 0;
}

static int result_take(struct queue *queue, loaderd_batch **out) {
    if (queue->epoch_ended)
        return epoch_over(queue);
    if (has_batch(queue))
        return batch_take(queue, out);
    if (queue->failure.code && !queue->ready_count) {
        queue->failure_avoidable = false;
        return last_error_keep(&queue->failure);
    }
    if (queue->is_table && !queue->table.count)
        return last_error_set(-EINVAL, "this table has no gather to return; ask for one first");
    if (!queue->is_table && queue->held_count >= queue->depth)
        return last_error_set(-ENOBUFS, "all %u slots are held; release a batch first, or raise \"prefetch\"",
                              queue->depth);
    return last_error_set(-ETIMEDOUT, "no batch is ready yet; acquire again");
}

/* The last ready batch is taken. A consumer that holds so many may have sent no RELEASE since it had enough
 * in hand. If the send fails, the daemon is gone or has messages yet to read. */
static void shortage_send(struct queue *queue) {
    struct proto_release none = {0};
    if (!queue->is_table && !queue->ready_count && queue->held_count >= PROTO_ENOUGH_IN_HAND)
        (void)wire_send(queue->connection.fd, PROTO_RELEASE, &none, sizeof none, -1);
}

int queue_acquire(struct queue *queue, int timeout_ms, loaderd_batch **batch) {
    int rc = queue_lock(queue);
    if (rc < 0)
        return rc;
    if (timeout_ms && would_block(queue))
        result_await(queue, timeout_ms);
    rc = result_take(queue, batch);
    queue->timed_out = rc == -ETIMEDOUT;
    returns_send(queue);
    if (rc == 0)
        shortage_send(queue);
    notify_and_unlock(queue);
    return rc;
}

static void slot_return(struct queue *queue, uint32_t slot, bool fenced) {
    queue->held_slots &= ~BIT(slot);
    *(fenced || queue->inherited[slot] ? &queue->fenced_slots : &queue->idle_slots) |= BIT(slot);
    returns_send(queue);
}

int loaderd_release(loaderd_batch *batch, struct CUstream_st *const *cu_streams) {
    if (!batch)
        return last_error_null();
    loaderd_ring *ring = batch_view(batch)->ring;
    struct queue *queue = ring_view(ring)->queue;
    int rc = queue_check_process(queue);
    if (rc < 0)
        return rc;
    if (cu_streams)
        rc = batch_fence(batch, cu_streams, last_error());
    uint32_t slot = loaderd_batch_describe(batch)->slot;
    pthread_mutex_lock(&queue->lock);
    queue->held_count--;
    if (rc < 0)
        failure_set(queue, last_error());
    else if ((ring == queue->ring || batch == queue->inherited[slot]) && !queue->failure.code)
        slot_return(queue, slot, rc);
    notify_and_unlock(queue);
    loaderd_ring_drop(ring, false);
    return rc < 0 ? rc : 0;
}

static int idle_slot_await(struct queue *queue) {
    for (bool first = true;; first = false) {
        if (queue->failure.code)
            return last_error_keep(&queue->failure);
        if (queue->held_count + queue->table.count >= queue->depth)
            return last_error_set(
                -ENOBUFS,
                "all %u slots are held or being gathered into; acquire and release a result "
                "first, or raise \"prefetch\"",
                queue->depth);
        if (queue->idle_slots)
            return 0;
        /* Tells an I/O thread that has no connection. Only once, lest two callers wake each other for ever.
         */
        if (first)
            notify(queue);
        pthread_cond_wait(&queue->changed, &queue->lock);
    }
}

static int gather_add(struct queue *queue, struct ids ids) {
    uint32_t slot = (uint32_t)__builtin_ctzll(queue->idle_slots);
    int rc = table_add(&queue->table, queue->ring, slot, ids, last_error());
    if (rc < 0)
        return rc;
    queue->idle_slots &= ~BIT(slot);
    /* If that fails, the I/O thread tries again and reports. */
    if (table_send(&queue->table, queue->connection.fd, &queue->our_slots) < 0)
        thread_wake(queue);
    return 0;
}

int queue_gather(struct queue *queue, struct ids ids) {
    int rc = queue_lock(queue);
    if (rc < 0)
        return rc;
    queue->blocked_gathers++;
    rc = idle_slot_await(queue);
    queue->blocked_gathers--;
    if (rc == 0)
        rc = gather_add(queue, ids);
    notify_and_unlock(queue);
    return rc;
}

static bool is_at(const struct queue *queue, uint64_t epoch, uint64_t position) {
    return queue->next.epoch == epoch && queue->next.position == position;
}

/* A seek that has not left yet is simply replaced. No batch can move `next` before it leaves. */
static void seek_post(struct queue *queue) {
    queue->next.generation += !queue->seek_unsent;
    queue->seek_unsent = true;
    thread_wake(queue);
}

/* A stream that has failed moves too, or it would still give the batches that it has from the old place. */
static int position_move(struct queue *queue, uint64_t epoch, uint64_t position) {
    while (queue->ready_count)
        queue->idle_slots |= BIT(loaderd_batch_describe(ready_pop(queue))->slot);
    queue->next.epoch = epoch;
    queue->next.position = position;
    if (queue->failure.code && !queue->failure_avoidable)
        return last_error_keep(&queue->failure);
    queue->failure.code = 0;
    queue->failure_avoidable = false;
    seek_post(queue);
    return 0;
}

int queue_seek(struct queue *queue, uint64_t epoch, uint64_t position) {
    int rc = queue_lock(queue);
    if (rc < 0)
        return rc;
    if (!is_at(queue, epoch, position))
        rc = position_move(queue, epoch, position);
    queue->epoch_ended = false;
    notify_and_unlock(queue);
    return rc;
}

int queue_refill(struct queue *queue) {
    int rc = queue_lock(queue);
    if (rc < 0)
        return rc;
    rc = position_move(queue, queue->next.epoch, queue->next.position);
    notify_and_unlock(queue);
    return rc;
}

loaderd_batch *queue_upcoming(struct queue *queue, loaderd_ring **ring) {
    if (queue_lock(queue) < 0)
        return NULL;
    loaderd_batch *batch = queue->ready_count ? queue->ready[queue->ready_first] : NULL;
    *ring = loaderd_ring_keep(batch);
    pthread_mutex_unlock(&queue->lock);
    return batch;
}

static bool is_wanted(const struct queue *queue, uint32_t generation) {
    return generation == queue->next.generation && is_running(queue);
}

bool queue_wants(struct queue *queue, uint32_t generation) {
    pthread_mutex_lock(&queue->lock);
    bool wanted = is_wanted(queue, generation);
    pthread_mutex_unlock(&queue->lock);
    return wanted;
}

int queue_set_waiting(struct queue *queue, bool waiting) {
    int rc = queue_lock(queue);
    if (rc < 0)
        return rc;
    if (queue->ring && !queue->blocked_acquires)
        wait_account(queue, waiting ? now_ns() : 0);
    pthread_mutex_unlock(&queue->lock);
    return 0;
}

int queue_poll_fd(struct queue *queue, int *fd) {
    int rc = queue_lock(queue);
    if (rc < 0)
        return rc;
    if (queue->poll_fd < 0)
        queue->poll_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (queue->poll_fd < 0)
        rc = last_error_set(-errno, "cannot make a descriptor to poll: %m; raise ulimit -n");
    *fd = queue->poll_fd;
    notify_and_unlock(queue);
    return rc;
}

int queue_socket(struct queue *queue, char *name, size_t name_bytes) {
    int rc = queue_lock(queue);
    if (rc < 0)
        return rc;
    if ((size_t)snprintf(name, name_bytes, "%s", queue->connection.socket) >= name_bytes)
        rc = last_error_set(-ERANGE, "the socket's name does not fit in %zu bytes; use LOADERD_SOCKET_BYTES",
                            name_bytes);
    pthread_mutex_unlock(&queue->lock);
    return rc;
}

struct queue_status queue_status(struct queue *queue) {
    bool locked = queue_lock(queue) == 0;
    struct queue_status status = {.ring = queue->ring,
                                  .next = {.epoch = queue->next.epoch, .position = queue->next.position},
                                  .batches_taken = queue->batches_taken,
                                  .running = is_running(queue),
                                  .starved = is_starved(queue)};
    if (locked)
        pthread_mutex_unlock(&queue->lock);
    return status;
}

bool queue_collect(struct queue *queue, uint64_t finished, struct queue_work *work) {
    pthread_mutex_lock(&queue->lock);
    queue->idle_slots |= finished;
    bool due = returns_are_due(queue);
    if (due) {
        work->fenced_slots |= queue->fenced_slots;
        queue->fenced_slots = 0;
    }
    if (queue->is_table) {
        work->gathers_rc = table_send(&queue->table, queue->connection.fd, &queue->our_slots);
        notify(queue);
    } else if (due) {
        work->release.slots |= queue->idle_slots;
        queue->our_slots &= ~queue->idle_slots;
        queue->idle_slots = 0;
    }
    if (queue->seek_unsent && !work->seek_unsent) {
        work->seek = queue->next;
        work->seek_unsent = true;
        queue->seek_unsent = false;
    }
    work->owed = would_block(queue);
    work->wake_fd = queue->wake_fd;
    queue->thread_watching = work->watching = work->watching || work->owed;
    work->asleep |= returns_allowed_to_wait(queue) > 0; /* One wake-up a group costs less than the pauses. */
    queue->thread_asleep = work->asleep = work->asleep && !work->fenced_slots && !queue->seek_unsent;
    bool running = is_running(queue);
    pthread_mutex_unlock(&queue->lock);
    return running;
}

static uint32_t slot_count(const struct queue *queue) {
    return ring_view(queue->ring)->layout.ring.slot_count;
}

/* Claims the announced slots, and gives the set of those that no seek has overtaken. */
static int slots_claim(struct queue *queue, const struct proto_ready *ready, size_t count, uint64_t *current,
                       struct error *err) {
    /* The daemon cannot know of a seek that has not left. */
    uint32_t sent_generation = queue->next.generation - queue->seek_unsent;
    for (size_t i = 0; i < count; i++) {
        if (ready[i].slot >= slot_count(queue) || queue->our_slots & BIT(ready[i].slot))
            return connection_invalid(err, "a batch in a slot that it does not own");
        if ((int32_t)(ready[i].generation - sent_generation) > 0)
            return connection_invalid(err, "a batch for a seek that was not made");
        queue->our_slots |= BIT(ready[i].slot);
        if (ready[i].generation == queue->next.generation)
            *current |= BIT(ready[i].slot);
    }
    return 0;
}

int queue_add(struct queue *queue, const struct proto_ready *ready, size_t count, struct error *err) {
    uint64_t current = 0;
    pthread_mutex_lock(&queue->lock);
    int rc = slots_claim(queue, ready, count, &current, err);
    pthread_mutex_unlock(&queue->lock);
    FOR_EACH_BIT(slot, current) {
        if (rc == 0)
            rc = batch_load(ring_view(queue->ring)->batches[slot], err);
    }
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&queue->lock);
    for (size_t i = 0; i < count; i++) {
        if (current & BIT(ready[i].slot) && is_wanted(queue, ready[i].generation))
            queue->ready[(queue->ready_first + queue->ready_count++) % PROTO_MAX_SLOTS] =
                ring_view(queue->ring)->batches[ready[i].slot];
        else
            queue->idle_slots |= BIT(ready[i].slot);
    }
    if (returns_are_due(queue))
        thread_wake(queue);
    notify_and_unlock(queue);
    return 0;
}

int queue_set_depth(struct queue *queue, uint32_t depth, struct error *err) {
    if (depth == 0 || depth > slot_count(queue))
        return connection_invalid(err, "an impossible depth");
    pthread_mutex_lock(&queue->lock);
    queue->depth = (uint32_t)min_u64(depth, queue->most_held);
    notify_and_unlock(queue);
    return 0;
}

void queue_detach(struct queue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->connection.fd = -1;
    pthread_mutex_unlock(&queue->lock);
}

loaderd_batch *queue_slot_batch(const struct queue *queue, uint32_t slot) {
    return queue->inherited[slot] ?: ring_view(queue->ring)->batches[slot];
}

void queue_drop_inherited(struct queue *queue, uint64_t slots) {
    FOR_EACH_BIT(slot, slots) {
        const loaderd_batch *batch = queue->inherited[slot];
        if (!batch)
            continue;
        pthread_mutex_lock(&queue->lock);
        queue->inherited[slot] = NULL;
        pthread_mutex_unlock(&queue->lock);
        loaderd_ring_drop(batch_view(batch)->ring, false);
    }
}

/* Leaves the slots that are in use in the current ring to their batches, and returns them. */
static uint64_t slots_inherit(struct queue *queue) {
    uint64_t slots = queue->held_slots | queue->fenced_slots;
    FOR_EACH_BIT(slot, slots) {
        if (queue->inherited[slot])
            continue;
        queue->inherited[slot] = ring_view(queue->ring)->batches[slot];
        ring_keep(queue->ring);
    }
    return slots;
}

void queue_attach(struct queue *queue, loaderd_ring *ring, const struct connection *connection,
                  struct proto_seek start, uint64_t fenced_slots) {
    bool adopted = ring_view(ring)->layout.ring.flags & PROTO_RING_ADOPTED;
    if (!adopted)
        queue_drop_inherited(queue, UINT64_MAX);
    atomic_fetch_add(&queue->references, 1);
    pthread_mutex_lock(&queue->lock);
    queue->held_slots = adopted ? queue->held_slots : 0;
    queue->fenced_slots = adopted ? queue->fenced_slots | fenced_slots : 0;
    uint64_t busy_slots = slots_inherit(queue);
    loaderd_ring *old = queue->ring;
    if (old)
        atomic_store(&shared_of(ring)->waiting_since_ns, atomic_load(&shared_of(old)->waiting_since_ns));
    queue->ring = ring;
    queue->connection = *connection;
    queue->depth = (uint32_t)min_u64(slot_count(queue), queue->most_held);
    queue->our_slots = queue->is_table || adopted ? UINT64_MAX >> (PROTO_MAX_SLOTS - slot_count(queue)) : 0;
    queue->idle_slots = queue->our_slots & ~busy_slots & ~table_move(&queue->table, old, ring);
    queue->ready_count = 0;
    queue->next.generation = 0;
    queue->seek_unsent = false;
    if (!is_at(queue, start.epoch, start.position))
        seek_post(queue);
    notify_and_unlock(queue);
    loaderd_ring_drop(old, false);
}

void queue_fail(struct queue *queue, const struct error *err) {
    pthread_mutex_lock(&queue->lock);
    failure_set(queue, err);
    pthread_mutex_unlock(&queue->lock);
}

void queue_fail_unless_seek(struct queue *queue, uint32_t generation, const struct error *err) {
    pthread_mutex_lock(&queue->lock);
    if (is_running(queue) && generation == queue->next.generation) {
        failure_set(queue, err);
        queue->failure_avoidable = true;
        while (queue->failure_avoidable && !queue->stopped)
            pthread_cond_wait(&queue->changed, &queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
}

void queue_await_demand(struct queue *queue, uint64_t deadline_ns) {
    pthread_mutex_lock(&queue->lock);
    while (is_running(queue) && !is_starved(queue) && condition_await(queue, &queue->changed, deadline_ns))
        continue;
    pthread_mutex_unlock(&queue->lock);
}

void queue_stop(struct queue *queue) {
    pthread_mutex_lock(&queue->lock);
    queue->stopped = true;
    thread_wake(queue);
    notify_and_unlock(queue);
}

int queue_create(const struct layout *layout, const struct connection *connection, struct queue **out,
                 struct error *err) {
    struct queue *queue = *out = malloc(sizeof *queue);
    if (!queue)
        return error_no_memory(err);
    const struct proto_opened *opened = &layout->opened;
    bool is_table = opened->flags & PROTO_OPENED_TABLE;
    bool finished = !is_table && opened->position == opened->epoch_samples;
    /* The lock is held for so short a time that spinning beats a system call. */
    *queue = (struct queue){
        .process_generation = process_generation(),
        .is_table = is_table,
        .most_held = opened->slot_count,
        .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .references = 1,
        .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
        .next = {.epoch = opened->epoch + finished, .position = finished ? 0 : opened->position},
        .poll_fd = -1};
    condition_init(&queue->can_acquire);
    condition_init(&queue->changed);
    if (queue->wake_fd < 0)
        return error_set(err, -errno, "cannot make an event descriptor: %m; raise ulimit -n");
    loaderd_ring *ring;
    int rc = ring_create(layout, 0, queue, &ring, err);
    if (rc == 0)
        queue_attach(queue, ring, connection, queue->next, 0);
    return rc;
}

static void queue_drop(struct queue *queue) {
    if (atomic_fetch_sub(&queue->references, 1) > 1)
        return;
    pthread_cond_destroy(&queue->changed);
    pthread_cond_destroy(&queue->can_acquire);
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

void queue_close(struct queue *queue) {
    if (!queue)
        return;
    pthread_mutex_lock(&queue->lock);
    if (queue->wake_fd >= 0)
        close(queue->wake_fd);
    if (queue->poll_fd >= 0)
        close(queue->poll_fd);
    /* Releases may still come, and must find nothing to signal. */
    queue->poll_fd = -1;
    queue->thread_asleep = false;
    loaderd_ring *ring = queue->ring;
    queue->ring = NULL;
    pthread_mutex_unlock(&queue->lock);
    queue_drop_inherited(queue, UINT64_MAX);
    loaderd_ring_drop(ring, false);
    queue_drop(queue);
}

loaderd_ring *loaderd_ring_keep(const loaderd_batch *batch) {
    if (!batch || queue_check_process(batch_view(batch)->queue) < 0)
        return NULL;
    ring_keep(batch_view(batch)->ring);
    return batch_view(batch)->ring;
}

void loaderd_ring_drop(loaderd_ring *ring, int gpu_busy) {
    struct queue *queue = ring ? ring_view(ring)->queue : NULL;
    if (queue && queue_check_process(queue) == 0 && ring_drop(ring, gpu_busy))
        queue_drop(queue);
}
