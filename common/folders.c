#include "common/folders.h"

#include <stdio.h>
#include <stdlib.h>

bool user_folder(const char *variable, const char *fallback, char folder[PATH_MAX]) {
    const char *named = getenv(variable);
    const char *home = getenv("HOME");
    int length = PATH_MAX;
    if (named && *named == '/')
        length = snprintf(folder, PATH_MAX, "%s/loaderd", named);
    else if (home && *home == '/')
        length = snprintf(folder, PATH_MAX, "%s/%s/loaderd", home, fallback);
    if (length >= PATH_MAX)
        folder[0] = '\0';
    return length < PATH_MAX;
}
