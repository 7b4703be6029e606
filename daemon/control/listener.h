/* The socket that the daemon listens on. */
#pragma once

#include <stdbool.h>

#include "common/error.h"

struct listener {
    int fd; /* -1 when closed. */
    const char *name;
    bool owns_path;
};

/* Replaces a socket that nothing listens on any more. -EADDRINUSE means that a daemon is there. */
int listener_open(struct listener *listener, const char *name, struct error *err);
void listener_close(struct listener *listener); /* Takes a closed one. */
