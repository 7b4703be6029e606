/* The control loop: accepts peers, and decides when the daemon ends. It never touches a dataset's file. */
#pragma once

#include "daemon/config.h"
#include "daemon/control/listener.h"
#include "daemon/control/peer.h"

struct server_options {
    struct config config;    /* Already in force. */
    const char *config_path; /* As for config_load. */
    bool embedded;
};

/* Control thread only, but for `stop` and `abandoned`. */
struct server {
    uv_loop_t loop;
    struct listener *listener;
    struct config config;
    const char *config_path;
    bool embedded, stopping;
    uint64_t started_ns, last_stream_id;
    int spare_fd; /* Given up for a moment to tell a newcomer that descriptors have run out. */
    LIST_HEAD(, peer) peers;
    uv_poll_t accepting;
    uv_signal_t signals[3];
    uv_timer_t linger, retry, deadline, watchdog;
    uv_async_t stop;
    atomic_bool abandoned; /* Set before `stop` is sent. */
};

/* Serves until it is told to stop or, if embedded, until it has had no peer for a while. */
int server_run(struct listener *listener, const struct server_options *options, struct error *err);

/* Puts the settings into force: all of them, or none. */
int server_configure(struct server *server, const struct config *config, struct error *err);

/* Fails if max_streams streams are open already. */
int server_admit_stream(const struct server *server, struct error *err);

/* Stops once the current request is answered. */
void server_stop_soon(struct server *server);

/* Any thread: after this error the process is of no more use. Consumers go on with its successor. */
void server_abandon(struct server *server, const struct error *err);

void server_peers_changed(struct server *server);

/* Two refusals that several places give. */
int server_refuse_user(struct error *err);
int server_out_of_descriptors(struct error *err);
