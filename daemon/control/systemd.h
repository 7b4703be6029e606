/* The daemon's side of systemd's protocols, which are a few variables and one datagram socket. libsystemd is
 * not used, so that the daemon in a Python wheel runs on machines that lack it. */
#pragma once

#include <stdint.h>

#define SYSTEMD_FIRST_SOCKET 3

/* How many sockets were passed to this very process. */
uint64_t systemd_socket_count(void);

/* The longest silence that the manager allows, or 0 if it does not watch this process. */
uint64_t systemd_watchdog_ns(void);

/* Tells the manager, if there is one. Never waits. */
void systemd_notify(const char *state);

/* For a daemon that a service's process started: the variables were meant for that service. Call it before
 * any thread starts. */
void systemd_forget(void);
