/* Finds and runs the daemon's program. */
#pragma once

#include <limits.h>

#include "client/waiter.h"

int program_find(char path[PATH_MAX], struct error *err);

/* Returns 0 once a daemon listens on `socket`, be it the new one or a rival. Where the application takes the
 * exit status from us, only connecting can tell: this returns 0, and any complaint is left in `err`. */
int program_start(const char *path, const char *socket, struct waiter *waiter, struct error *err);
