/* How long the library waits for a daemon that is absent or silent. */
#pragma once

#include <stdint.h>

#include "client/connection.h"

#define PATIENCE_SILENCE_S 20

struct patience {
    unsigned open_s, reconnect_s; /* For a daemon to appear. */
    unsigned silence_s;           /* For one that is there to answer. */
};

/* The defaults, or $LOADERD_TIMEOUT. */
int patience_read(struct patience *out, struct error *err);

/* Tells a hung daemon from a slow one, whose control loop still answers PING. */
struct watch {
    unsigned silence_s;
    unsigned silent_ticks;
    uint64_t due_ns; /* When watch_tick next has something to do. */
};

/* The daemon was heard, or is awaited from now on. */
void watch_reset(struct watch *watch);

/* Returns -ETIMEDOUT once the daemon has been silent for too long. */
int watch_tick(struct watch *watch, const struct connection *connection, struct error *err);

int patience_exhausted(const char *socket, unsigned silence_s, struct error *err);
