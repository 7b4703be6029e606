/* The work of making one slot's batch: drawing its samples, measuring them, and having their rows filled.
 * The scheduler says when, and on which thread. */
#pragma once

#include "daemon/produce/offload.h"
#include "daemon/ring/descriptor.h"
#include "daemon/stream/plan.h"

struct batch {
    /* Fixed at init. */
    const struct plan *plan;
    const struct ring *ring;
    uint32_t slot;
    struct descriptor *descriptor;
    /* NULL unless the batch is measured: then each row's sample, key and skips, kept from then to its fill.
     */
    uint64_t *indices, *keys, *skips;
    proto_cut *cuts; /* For each row; NULL unless the producer cuts any. */

    /* Set by batch_begin. */
    struct step step;
    const struct route_map *routes;
    uint64_t rows;
    struct step_slice slices[PROTO_MAX_SHARDS];
    uint64_t slice_rows[PROTO_MAX_SHARDS];
    uint64_t first_rows[PROTO_MAX_SHARDS]; /* Each slice's, among the batch's. */
    struct offload_area areas[PROTO_MAX_SHARDS];
};

/* One worker's turn: a run of rows of one slice. A bad sample gives way to the next in the epoch's order, so
 * that a replacement never comes from outside the subset; a row's `skips` count how often that has happened.
 */
struct task {
    struct batch *batch;
    struct row_range range;
    struct fill_done done;
    uint64_t next_row, skips; /* Within the range: the rows before this one are filled. */
    bool changed_lengths;     /* It replaced a measured sample, so the batch must be measured again. */
    bool overflows;           /* Set by the scheduler: the workers are not keeping up. */
    bool overflowed_lately;   /* Likewise, of any task of the last few batches. */
};

/* Given all zeros. False for lack of memory. batch_clear follows whatever the result. */
bool batch_init(struct batch *batch, const struct plan *plan, const struct ring *ring, uint32_t slot);
void batch_clear(struct batch *batch);

/* Describes the step to the consumer, and says whether the batch must be measured before it is filled. It
 * does no I/O. */
bool batch_begin(struct batch *batch, const struct step *step);

/* How many images it has left to the consumer's GPU. */
uint64_t batch_gpu_images(const struct batch *batch);

#define BATCH_TOO_LARGE (FILL_PENDING + 1)

/* Draws all the samples, and places their rows. With BATCH_TOO_LARGE, `needed` is the arena that they need.
 */
int batch_measure(struct batch *batch, struct scratch *scratch, struct arena *needed, struct error *err);

/* Fills the staged fields from `next_row` on, and writes the rows' samples to `indices`. With FILL_PENDING
 * the task belongs to the producer until `done` is called. */
int task_fill(struct task *task, struct scratch *scratch, uint64_t *indices, struct error *err);

/* After a fill gave -EBADMSG for `sample`, `bad_row` rows on. Gives 0 if task_fill may go on. It does no I/O.
 */
int task_skip(struct task *task, uint64_t bad_row, uint64_t sample, struct error *err);
