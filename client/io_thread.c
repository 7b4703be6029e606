#include "client/io_thread.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "client/connect/process.h"
#include "client/gpu.h"
#include "common/util.h"

/* Between looks at the fences. */
#define FIRST_PAUSE_NS UINT64_C(20000)
#define LONGEST_PAUSE_NS NS_PER_MS
#define TIMER_SLACK_NS 5000UL

#define MAX_FAILED_RECONNECTS 3

/* Past so many losses without a batch taken, back-offs double: prefetching may be what kills the daemon. */
#define PROMPT_LOSSES 4
#define FIRST_BACKOFF_NS (100 * NS_PER_MS)
#define MAX_DOUBLINGS 9

/* What the end of a connection means. */
enum loss {
    LOSS_FINAL,
    LOSS_DAEMON_GONE,
    LOSS_DAEMON_HUNG,
    LOSS_BAD_BATCH, /* It has a bad sample or needs too large a ring, and a seek may yet avoid it. */
};

/* All but `id` is the thread's alone. */
struct io_thread {
    pthread_t id;
    struct queue *queue;
    struct connector *connector;
    struct connection *connection; /* The connector's. */
    uint64_t *stream_id;
    struct warnings *warnings;
    struct decoding *decoding;

    /* Of the current ring. */
    loaderd_ring *ring;
    struct proto_seek start; /* Where the daemon was told to begin. */
    struct queue_work work;
    uint64_t pause_ns;
    uint32_t delivered_generation;

    /* Of the current connection. */
    struct heartbeat heartbeat;
    enum loss loss;
    bool reconnected; /* It is not the first. */
    bool delivered;   /* It has announced a batch. */

    unsigned failed_reconnects; /* In a row, that delivered nothing although the consumer waited. */
    unsigned losses;            /* Since the consumer last took a batch. */
    uint64_t batches_taken;     /* At the last loss. */
};

static int cancel_once_ended(void *thread, const char *what, uint64_t done, uint64_t total) {
    (void)what, (void)done, (void)total;
    return !queue_status(((struct io_thread *)thread)->queue).running;
}

static struct wait wait_make(struct io_thread *thread) {
    return (struct wait){.progress = cancel_once_ended,
                         .user = thread,
                         .silence_s = thread->heartbeat.silence_s,
                         .environment = connector_environment(thread->connector)};
}

static struct proto_seek start_choose(void *argument) {
    struct io_thread *thread = argument;
    return thread->start = queue_status(thread->queue).next;
}

/* Maps a new ring and moves the stream to it. `wait` is NULL unless the daemon awaits a START. What was
 * prefetched is dropped only now, so the consumer has lived on it meanwhile. */
static int ring_replace(struct io_thread *thread, const struct layout *layout, struct wait *wait,
                        struct error *err) {
    if (!gpu_background_begin())
        return gpu_background_refused(err);
    loaderd_ring *ring = NULL;
    int rc = ring_create(layout, ring_view(thread->ring)->number + 1, thread->queue, &ring, err);
    if (rc == 0 && wait) {
        struct proto_seek start = start_choose(thread);
        rc = connection_send(thread->connection, wait, PROTO_START, &start, sizeof start, err);
    }
    if (rc == 0) {
        __atomic_store_n(thread->stream_id, layout->opened.stream_id, __ATOMIC_RELAXED);
        queue_attach(thread->queue, ring, thread->connection, thread->start, thread->work.fenced_slots);
        thread->ring = ring;
        thread->work = (struct queue_work){0};
        thread->delivered_generation = 0;
    } else if (ring) {
        ring_drop(ring, false);
    }
    gpu_background_end();
    return rc;
}

static int ring_receive(struct io_thread *thread, struct wire_message *first, struct error *err) {
    decoding_drain(thread->decoding);
    queue_detach(thread->queue); /* Nothing about the old ring may follow the START. */
    struct wait wait = wait_make(thread);
    struct layout layout;
    int rc = handshake_grow(thread->connection, &wait, first, &ring_view(thread->ring)->layout, &layout, err);
    if (rc == -ETIMEDOUT)
        thread->loss = LOSS_DAEMON_HUNG;
    if (rc == 0)
        rc = ring_replace(thread, &layout, &wait, err);
    layout_close_descriptors(&layout);
    return rc;
}

static int loss_note(struct io_thread *thread, int code) {
    bool is_table = ring_view(thread->ring)->layout.opened.flags & PROTO_OPENED_TABLE;
    if (code == -ECONNRESET)
        thread->loss = LOSS_DAEMON_GONE;
    else if ((code == -EBADMSG || code == -ERANGE || code == -ENOMEM) && !is_table)
        thread->loss = LOSS_BAD_BATCH;
    return code;
}

static int message_receive(struct io_thread *thread, struct error *err) {
    struct wire_message message;
    int rc = wire_receive(thread->connection->fd, &message);
    if (rc < 0)
        return rc == -EAGAIN ? 0 : loss_note(thread, connection_failed(rc, err));
    heartbeat_reset(&thread->heartbeat);
    switch (message.header.type) {
    case PROTO_READY: {
        size_t count = message.header.body_bytes / sizeof message.ready[0];
        thread->delivered = true;
        thread->delivered_generation = message.ready[count - 1].generation;
        if (thread->decoding)
            return decoding_add(thread->decoding, ring_view(thread->ring), message.ready, count, err);
        return queue_add(thread->queue, message.ready, count, err);
    }
    case PROTO_MEMORY:
        return loss_note(thread, ring_receive(thread, &message, err));
    case PROTO_DEPTH:
        return queue_set_depth(thread->queue, message.depth.slots, err);
    case PROTO_ERROR:
        return loss_note(thread, connection_refused(&message.error, err));
    case PROTO_WARNING:
        return warnings_add(thread->warnings, message.error.code, message.error.text, err);
    case PROTO_NEED_ACCESS: {
        struct wait wait = wait_make(thread);
        rc = connection_send_access(thread->connection, &wait, message.need_access.flags, err);
        heartbeat_reset(&thread->heartbeat);
        return loss_note(thread, rc);
    }
    case PROTO_PONG:
        return 0;
    default:
        return connection_unexpected(&message, err);
    }
}

/* Gives the fenced slots that the GPU has finished with. */
static int fences_check(struct io_thread *thread, uint64_t *finished, struct error *err) {
    if (!thread->work.fenced_slots)
        return 0;
    if (!gpu_background_begin())
        return gpu_background_refused(err);
    int rc = 0;
    FOR_EACH_BIT(slot, thread->work.fenced_slots) {
        rc = batch_busy(queue_slot_batch(thread->queue, slot), err);
        if (rc < 0)
            break;
        if (rc == 0)
            *finished |= BIT(slot);
    }
    queue_drop_inherited(thread->queue, *finished);
    gpu_background_end();
    thread->work.fenced_slots &= ~*finished;
    return rc < 0 ? rc : 0;
}

/* Pauses run to their longest before the thread sleeps for good, and it watches for a tick after each
 * message, so a busy consumer never has to wake it. */
static int work_collect(struct io_thread *thread, uint64_t finished, struct error *err) {
    struct queue_work *work = &thread->work;
    uint64_t fenced_before = work->fenced_slots;
    bool watched = work->watching;
    thread->pause_ns = finished ? FIRST_PAUSE_NS : min_u64(2 * thread->pause_ns, LONGEST_PAUSE_NS);
    work->asleep = thread->pause_ns == LONGEST_PAUSE_NS;
    work->watching = now_ns() < thread->heartbeat.due_ns;
    /* A stream that has failed keeps its own error. */
    if (!queue_collect(thread->queue, finished, work))
        return error_set(err, -ESHUTDOWN, "the stream is closed; open it again");
    if (work->fenced_slots != fenced_before)
        thread->pause_ns = FIRST_PAUSE_NS;
    if (work->owed && !watched)
        heartbeat_reset(&thread->heartbeat);
    return 0;
}

/* The seek goes first, lest the daemon fill the released slots with batches that nobody wants. */
static int work_send(struct queue_work *work, int socket, struct error *err) {
    int rc = work->gathers_rc;
    if (work->seek_unsent) {
        rc = wire_send(socket, PROTO_SEEK, &work->seek, sizeof work->seek, -1);
        work->seek_unsent = rc < 0;
    }
    if (rc == 0 && work->release.slots) {
        rc = wire_send(socket, PROTO_RELEASE, &work->release, sizeof work->release, -1);
        if (rc == 0)
            work->release.slots = 0;
    }
    /* After a hang-up there may still be batches and an error to read. */
    return rc == 0 || rc == -EAGAIN || rc == -EPIPE || rc == -ECONNRESET ? 0 : connection_failed(rc, err);
}

static int event_await(struct io_thread *thread, struct error *err) {
    const struct queue_work *work = &thread->work;
    bool unsent = work->seek_unsent || work->release.slots || work->gathers_rc;
    struct pollfd watched[] = {{.fd = thread->connection->fd, .events = unsent ? POLLIN | POLLOUT : POLLIN},
                               {.fd = work->wake_fd, .events = POLLIN}};
    uint64_t tick_ns = thread->heartbeat.due_ns - min_u64(thread->heartbeat.due_ns, now_ns());
    struct timespec pause = timespec_from_ns(work->asleep ? tick_ns : thread->pause_ns);
    if (ppoll(watched, ARRAY_COUNT(watched), work->asleep && !work->watching ? NULL : &pause, NULL) < 0)
        return errno == EINTR ? 0 : connection_failed(-errno, err);
    eventfd_t count;
    if (watched[1].revents && eventfd_read(watched[1].fd, &count) < 0)
        return connection_failed(-errno, err);
    if (watched[0].revents & ~POLLOUT)
        return message_receive(thread, err);
    int rc = work->owed ? heartbeat_tick(&thread->heartbeat, thread->connection, err) : 0;
    if (rc == -ETIMEDOUT)
        thread->loss = LOSS_DAEMON_HUNG;
    return loss_note(thread, rc);
}

/* Runs until the connection ends, and leaves the cause in `err` and its meaning in `thread->loss`. */
static void connection_serve(struct io_thread *thread, struct error *err) {
    thread->heartbeat = (struct heartbeat){.silence_s = connector_silence_s(thread->connector)};
    thread->pause_ns = LONGEST_PAUSE_NS;
    thread->loss = LOSS_FINAL;
    thread->delivered = false;
    for (int rc = 0; rc == 0;) {
        uint64_t finished = 0;
        rc = fences_check(thread, &finished, err);
        if (rc == 0)
            rc = work_collect(thread, finished, err);
        if (rc == 0)
            rc = work_send(&thread->work, thread->connection->fd, err);
        if (rc == 0)
            rc = event_await(thread, err);
    }
    /* The daemon can free its side now, though a failed stream may stay open for long. */
    queue_detach(thread->queue);
    connection_close(thread->connection);
    decoding_drain(thread->decoding);
}

/* Only a daemon that leaves a waiting consumer with nothing counts against the stream. */
static void loss_back_off(struct io_thread *thread, struct error *cause) {
    struct queue_status status = queue_status(thread->queue);
    thread->losses = thread->batches_taken == status.batches_taken ? thread->losses + 1 : 1;
    thread->batches_taken = status.batches_taken;
    if (thread->delivered)
        thread->failed_reconnects = 0;
    else if (thread->reconnected && status.starved)
        thread->failed_reconnects++;
    if (thread->failed_reconnects == MAX_FAILED_RECONNECTS) {
        error_write(
            cause, -ECONNRESET,
            "%d reconnects in a row brought no batch, so this stream may be what ends the daemon; see its "
            "log and try loaderctl check. The last ended with: %s",
            MAX_FAILED_RECONNECTS, cause->text);
        queue_fail(thread->queue, cause);
    } else if (thread->losses > PROMPT_LOSSES) {
        uint64_t doublings = min_u64(thread->losses - PROMPT_LOSSES - 1, MAX_DOUBLINGS);
        queue_await_demand(thread->queue, now_ns() + (FIRST_BACKOFF_NS << doublings));
    }
}

static int reconnect(struct io_thread *thread, struct error *err) {
    struct wait wait = wait_make(thread);
    const struct ring_view *view = ring_view(thread->ring);
    const struct layout *ring = view->driver && thread->loss != LOSS_BAD_BATCH ? &view->layout : NULL;
    struct handshake handshake = {0};
    int rc = connector_reconnect(thread->connector, thread->loss == LOSS_DAEMON_HUNG, ring, &wait,
                                 start_choose, &handshake, err);
    if (rc == 0)
        rc = ring_replace(thread, &handshake.layout, NULL, err);
    if (rc < 0)
        connection_close(thread->connection);
    handshake_clear(&handshake);
    return rc;
}

/* Returns whether the stream has a new connection in place of the one that ended with `err`. */
static bool recover(struct io_thread *thread, struct error *err) {
    if (thread->loss == LOSS_FINAL)
        queue_fail(thread->queue, err);
    else if (thread->loss == LOSS_BAD_BATCH)
        queue_fail_unless_seek(thread->queue, thread->delivered_generation, err);
    else
        loss_back_off(thread, err);
    thread->reconnected = true;
    while (queue_status(thread->queue).running) {
        int rc = reconnect(thread, err);
        if (rc == 0)
            return true;
        /* A consumer that is busy elsewhere can outlast any absence: the wait starts again when it needs a
         * batch. */
        if (rc == CONNECTOR_GAVE_UP && !queue_status(thread->queue).starved)
            queue_await_demand(thread->queue, WAIT_FOREVER);
        else
            queue_fail(thread->queue, err);
    }
    return false;
}

static void *io_thread_run(void *argument) {
    struct io_thread *thread = argument;
    /* Both are niceties. The default slack is longer than the first pauses. */
    (void)prctl(PR_SET_NAME, "loaderd-io");
    (void)prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    if (ring_view(thread->ring)->driver && gpu_background_begin()) {
        gpu_capture_relax(ring_view(thread->ring)->driver);
        gpu_background_end();
    }
    struct error err;
    do
        connection_serve(thread, &err);
    while (recover(thread, &err));
    return NULL;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the thread writes the id. */
int io_thread_start(struct queue *queue, struct connector *connector, uint64_t *stream_id,
                    struct warnings *warnings, struct decoding *decoding, struct io_thread **out,
                    struct error *err) {
    struct io_thread *thread = malloc(sizeof *thread);
    if (!thread)
        return error_no_memory(err);
    *thread = (struct io_thread){.queue = queue,
                                 .connector = connector,
                                 .connection = connector_connection(connector),
                                 .stream_id = stream_id,
                                 .warnings = warnings,
                                 .decoding = decoding,
                                 .ring = queue_status(queue).ring};
    int rc = process_thread_start(&thread->id, io_thread_run, thread, err);
    if (rc == 0)
        *out = thread;
    else
        free(thread);
    return rc;
}

void io_thread_stop(struct io_thread *thread) {
    if (!thread)
        return;
    queue_stop(thread->queue);
    pthread_join(thread->id, NULL);
    free(thread);
}
