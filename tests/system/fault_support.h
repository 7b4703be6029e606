/* Steers the faulty builds, and talks to the daemon without the library. */
#pragma once

#include "proto/wire.h"
#include "tests/faults/inject.h"
#include "tests/system/fault_workloads.h"

/* Makes the controls for the faulty programs that start from now on, or maps those of the parent. Skips the
 * test on a real GPU. */
struct faults *faults_open(void);

#define FAULTY_DAEMON "tests/faulty-loaderd"

/* A socket to the daemon on which nothing has been said. */
int raw_connect(void);

/* These wait for the socket, and give what wire_send and wire_receive do. A descriptor that comes is left
 * open. */
int raw_send(int socket, enum proto_type type, const void *body, size_t body_bytes);
int raw_receive(int socket, struct wire_message *message);

/* Gives 0, the code of an ERROR, or -ECONNRESET. It skips other messages and closes their descriptors. */
int raw_await(int socket, enum proto_type type, struct wire_message *message);

int raw_greet(int socket, struct wire_message *answer);

/* Asks for a stream on the host. `members` is as for stream_open. */
void raw_open(int socket, const char *members);

/* Writes the daemon's status, or why there is none, to `text`, of TEXT_BYTES. Gives 0 or the error. */
int raw_status(char *text);

/* What the daemon holds once it has no stream and has stopped letting things go. */
struct usage daemon_usage_at_rest(pid_t daemon);
