/* The user's folders, by the XDG rules. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Gives "$VARIABLE/loaderd", or "$HOME/FALLBACK/loaderd" unless the variable is an absolute path. Without
 * either, it gives "" and false. */
bool user_folder(const char *variable, const char *fallback, char folder[PATH_MAX]);
