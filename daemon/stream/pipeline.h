/* Keeps a stream's slots moving: gives each free one the next step, has it filled and copied, and hands the
 * batches over in order. It has no thread of its own, and allocates nothing after create. */
#pragma once

#include "daemon/stream/supply.h"

/* Called by one thread at a time, which holds no lock. Neither may block. */
struct pipeline_events {
    void (*ready)(void *user, const struct proto_ready *ready, size_t count);
    void (*failed)(void *user, const struct error *err); /* Once, after every batch before the bad one. */
    void *user;
};

struct pipeline;

int pipeline_create(const struct supply *supply, const struct pipeline_events *events, struct pipeline **out,
                    struct error *err);
void pipeline_start(struct pipeline *pipeline);

/* Stops the producers and waits for reads and copies in flight. Takes NULL. */
void pipeline_destroy(struct pipeline *pipeline);

/* The consumer's messages. -EPROTO for one that breaks the protocol. */
int pipeline_release(struct pipeline *pipeline, uint64_t slots);
int pipeline_seek(struct pipeline *pipeline, const struct proto_seek *seek);

struct pipeline_status {
    uint64_t epoch, position; /* After the last batch that was handed over. */
    uint64_t batches, rows;
    double rows_per_s; /* Over the last second or two. */
    uint32_t consumer_slots;
    uint64_t stuck_ns; /* As pool_stuck_ns, with its file. */
    char stuck_path[1024];
    struct error failure; /* Its code is 0 if there is none. */
};

void pipeline_status(struct pipeline *pipeline, struct pipeline_status *out);
