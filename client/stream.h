/* A stream's insides, shared by the callers' threads and the stream's own, the pump.
 *
 * A slot goes round: the daemon's, queued, held, fenced if the GPU still works on it, idle, the daemon's.
 * A table's slots stay idle until a gather takes one. */
#pragma once

#include <pthread.h>

#include "client/attachment.h"

struct loaderd_stream {
    /* Fixed once open. */
    unsigned process_generation;
    struct request request;
    struct offer offer;
    loaderd_stream_info info;
    loaderd_field *fields;
    bool is_table;
    struct connection connection;
    int wake_fd; /* Ends the pump's sleep. */
    pthread_t pump;
    bool pump_started;

    pthread_mutex_t lock;
    pthread_cond_t changed;    /* Acquire may have something to return. */
    pthread_cond_t slot_freed; /* A gather may have a slot, or an error to return. */

    /* All the rest is under `lock`. */
    unsigned references;           /* One for each held batch and kept ring, and one until close. */
    struct attachment *attachment; /* NULL after close. */

    uint64_t epoch, position; /* Of the next batch to return. */
    bool epoch_ended;         /* The next acquire says so. */
    uint32_t generation;
    bool seek_unsent;
    struct proto_seek seek;

    loaderd_batch *queue[PROTO_MAX_SLOTS];
    uint32_t queue_first, queue_count;
    uint64_t our_slots; /* All that are not the daemon's. */
    uint64_t fenced_slots, idle_slots;
    uint32_t held_count, depth;

    struct proto_gather gathers[PROTO_MAX_SLOTS]; /* Asked for and not yet acquired, as a ring. */
    uint32_t gather_first, gather_count, gathers_sent;

    unsigned waiter_count;
    int poll_fd; /* -1 until it is asked for. */
    bool poll_readable;
    bool pump_asleep; /* With no timeout, so that only wake_fd brings it back. */
    bool closing;
    struct error failure; /* Its code is 0 while the stream runs. */
};

/* Fails in a forked child, where the stream's lock, socket and GPU memory are all unusable. */
int stream_check_process(const loaderd_stream *stream);

int stream_lock(loaderd_stream *stream); /* Checks the process first. */

/* Drops a reference to the stream and to `attachment`, which may be NULL, and unlocks the stream. */
void stream_unlock_and_drop(loaderd_stream *stream, struct attachment *attachment);

/* These three need the lock. */
void stream_announce(loaderd_stream *stream); /* After any change in what acquire would return. */
void stream_fail(loaderd_stream *stream, const struct error *err);
void pump_wake(loaderd_stream *stream);

/* So do these. The first sends the gathers that have not left, and returns as wire_send does. The second
 * ends the oldest, whose result `batch` must be. */
int table_send(loaderd_stream *stream);
int table_take(loaderd_stream *stream, const loaderd_batch *batch, struct error *err);

int pump_start(loaderd_stream *stream, struct error *err);
void pump_stop(loaderd_stream *stream);
