/* Where a stream's callers meet its I/O thread: the ready batches, the position, and who owns each slot. It
 * has the stream's only lock, and holds that across no driver call and no wait.
 *
 * A slot goes round: the daemon's, ready, held, fenced if the GPU still works on it, idle, the daemon's.
 * A table's slots stay idle until a gather takes one. */
#pragma once

#include "client/connect/connection.h"
#include "client/table.h"

/* Maps the stream's first ring. After a failure too, `*out` needs queue_close, which takes NULL. */
int queue_create(const struct layout *layout, const struct connection *connection, struct queue **out,
                 struct error *err);

/* The I/O thread must have ended. The queue itself lives until the last of its rings is dropped. */
void queue_close(struct queue *queue);

/* Fails in a forked child, where the stream's lock, socket and GPU memory are all unusable. */
int queue_check_process(const struct queue *queue);

/* These do the work of the public calls of the same names, and set the last error. */
int queue_acquire(struct queue *queue, int timeout_ms, loaderd_batch **batch);
int queue_gather(struct queue *queue, struct ids ids);
int queue_seek(struct queue *queue, uint64_t epoch, uint64_t position);
int queue_refill(struct queue *queue);
loaderd_batch *queue_upcoming(struct queue *queue, loaderd_ring **ring);
int queue_set_waiting(struct queue *queue, bool waiting);
int queue_poll_fd(struct queue *queue, int *fd);
int queue_socket(struct queue *queue, char *name, size_t name_bytes);

struct queue_status {
    loaderd_ring *ring;     /* For the I/O thread, which alone replaces it. */
    struct proto_seek next; /* Of the next batch to return. */
    uint64_t batches_taken;
    bool running; /* Neither stopped nor failed. */
    bool starved; /* The consumer waits for something that the daemon owes it. */
};

struct queue_status queue_status(struct queue *queue);

/* Ends all the I/O thread's waits for good. */
void queue_stop(struct queue *queue);

/* Whether a batch of this generation would be returned. Once it would not, it never will. */
bool queue_wants(struct queue *queue, uint32_t generation);

/* The rest is for the I/O thread. Until it has drained them, the threads of decoding.h may add and fail. */

/* What it has taken over from the callers, and how it will wait. All zeros for each new ring. */
struct queue_work {
    uint64_t fenced_slots;
    struct proto_release release; /* Not yet in the socket, as is the seek. */
    struct proto_seek seek;
    bool seek_unsent;
    int gathers_rc; /* Of the last try to send them. */
    bool owed;      /* The daemon owes acquire a batch. */
    bool watching;  /* The thread will look again by itself to see whether it does. */
    bool asleep;    /* It will not look at slots or seeks until `wake_fd` polls readable. */
    int wake_fd;
};

/* Frees the `finished` slots, whose fences have fired, and adds to `work`. The thread comes with `watching`
 * and `asleep` as it would like them, and leaves with them as they must be. Returns whether the stream runs.
 */
bool queue_collect(struct queue *queue, uint64_t finished, struct queue_work *work);

/* These two take the daemon's READY and DEPTH. */
int queue_add(struct queue *queue, const struct proto_ready *ready, size_t count, struct error *err);
int queue_set_depth(struct queue *queue, uint32_t depth, struct error *err);

/* Callers send nothing from the first until the second, which takes over a new ring, starts afresh on its
 * slots, and seeks unless the stream still is at `start`. Ready batches can be acquired until then. An
 * adopted ring inherits the batches that are held or fenced; `fenced_slots` are those that the thread
 * watches. */
void queue_detach(struct queue *queue);
void queue_attach(struct queue *queue, loaderd_ring *ring, const struct connection *connection,
                  struct proto_seek start, uint64_t fenced_slots);

/* The batch that is in a slot, which may be an inherited one until the second call lets go of that. */
loaderd_batch *queue_slot_batch(const struct queue *queue, uint32_t slot);
void queue_drop_inherited(struct queue *queue, uint64_t slots);

/* Acquire returns the first failure, once the ready batches are gone. */
void queue_fail(struct queue *queue, const struct error *err);

/* Fails, unless a seek since `generation` has avoided the cause, or one does before acquire reports it. Waits
 * until that is decided. */
void queue_fail_unless_seek(struct queue *queue, uint32_t generation, const struct error *err);

/* Waits while the stream runs and is not starved. The deadline may be WAIT_FOREVER. */
void queue_await_demand(struct queue *queue, uint64_t deadline_ns);
