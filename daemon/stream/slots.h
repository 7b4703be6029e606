/* The bookkeeping of a stream's slots: which step each holds, which tasks are left, and whose turn it is to
 * be handed over. It starts nothing and locks nothing. */
#pragma once

#include <sys/queue.h>

#include "daemon/stream/meter.h"
#include "daemon/stream/task.h"

struct slot {
    struct slots *all;
    struct task model; /* What its tasks have in common. */
    uint64_t sequence, rows;
    uint64_t slice_tasks, tasks_issued;
    uint64_t slice_tasks_left[PROTO_MAX_SHARDS];
    uint64_t tasks_running, transfers;
    bool queued;     /* If not, one in flight belongs to an old generation, and is free once that ends. */
    bool unverified; /* It has direct fields, whose files are checked by a last task once the copies land. */
    bool failed;
    TAILQ_ENTRY(slot) link;
};

struct slots {
    const struct supply *supply;
    struct slot each[PROTO_MAX_SLOTS];
    TAILQ_HEAD(, slot) queue;          /* Those being made, in the order of their steps. */
    uint64_t free_mask, consumer_mask; /* One bit a slot. */
    uint32_t most_in_use;
    uint64_t next_sequence;
    struct trays trays;
};

/* A table's slots start as the consumer's, and others' as free. */
void slots_init(struct slots *slots, const struct supply *supply);

/* A free one, unless the most are in use. */
struct slot *slots_take_free(struct slots *slots);
void slot_free(struct slot *slot);

/* Describes the step to the consumer, queues the slot, and returns the number of its tasks. */
uint64_t slot_begin(struct slot *slot, const struct step *step);

/* Takes the earliest step's next task, with a tray if it needs one. There may be none: a seek or a failure
 * drops tasks, and if `starved` is set there is one that must wait for a tray. */
struct slot *slots_take_task(struct slots *slots, struct task *task, bool *verifies, bool *starved);

/* Whether only the check of its direct fields' files is left to start. */
bool slot_awaits_check(const struct slot *slot);

/* The first in the queue, if nothing is left to do for it. */
struct slot *slots_finished_head(const struct slots *slots);
void slot_hand_over(struct slot *slot);

/* Empties the queue. What is in flight goes on, and is not handed over. */
void slots_abandon(struct slots *slots);

/* Whether a slot that was begun under other routes may yet touch their staging memory. */
bool slots_use_older_routes(const struct slots *slots, bool tasks_may_start);

enum stage slots_stage(const struct slots *slots);

static inline bool slot_in_flight(const struct slot *slot) {
    return slot->tasks_running || slot->transfers;
}
