/* Finds and runs the daemon's program. */
#pragma once

#include <limits.h>

#include "client/waiter.h"

int program_find(char path[PATH_MAX], struct error *err);

/* Returns 0 once a daemon listens on `socket`, be it the new one or a rival. */
int program_start(const char *path, const char *socket, struct waiter *waiter, struct error *err);
