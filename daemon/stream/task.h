/* One worker's turn: a run of rows of one slice, and the copies that take them to a GPU. */
#pragma once

#include "daemon/stream/supply.h"

struct task {
    struct step step;
    struct step_slice part; /* The slice's share of the step. */
    uint32_t slot, slice;
    uint64_t first_row, rows; /* Within the slice. */
};

/* How many rows a task takes, so that those of a slice are about equal. */
uint64_t task_rows_choose(const struct supply *supply);

/* Draws the rows' samples, records them for the consumer, and collates them into the slot. */
int task_fill(const struct supply *supply, const struct task *task, struct collate_scratch *scratch,
              struct error *err);

/* Lists what to copy to the shard once the task is filled: at most one copy a field. A field of which a task
 * holds little waits for the task that `ends_slice`, and then goes whole, together with its neighbours. */
size_t task_copies(const struct supply *supply, const struct task *task, uint64_t task_rows, bool ends_slice,
                   const struct shard *shard, struct copy *copies);
