/* A scenario's own daemon, on $LOADERD_SOCKET, and what loaderctl says of it. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "tests/system/process.h"

/* Returns once it listens. `config` is more members for its configuration, or NULL. */
struct process daemon_start(const char *config);

/* Likewise for a program in the build folder. If daemon_try_start gives false, the process has ended. */
struct process daemon_start_program(const char *program, const char *config);
bool daemon_try_start(const char *program, const char *config, struct process *daemon);

/* It must exit with 0, which the sanitizers and the simulated driver prevent if they found a fault. */
void daemon_stop(struct process *daemon);

/* Runs loaderctl with these words, which spaces divide, and gives its wait status. It writes to ctl.log. */
int daemon_control(const char *words);

/* The only daemon's entry in `loaderctl status --json`, which the caller frees. */
json_t *daemon_status(void);

struct daemon_load {
    size_t streams;
    uint64_t host_bytes, device_bytes;
    size_t gpus; /* That have a context. */
};

struct daemon_load daemon_load(void);

/* Waits until it has this many streams and this much memory in use again. */
void daemon_await_load(struct daemon_load load);
void daemon_await_idle(void);

bool daemon_stream_has_note(uint64_t stream_id, const char *part);

/* Whether the stream's first field has settled on this route. */
bool daemon_stream_goes(uint64_t stream_id, const char *wanted);
