/* The library's calls that concern no stream: the last error and the version. */
#include "client/last_error.h"

#include "client/loaderd.h"

static _Thread_local struct error thread_error;

struct error *last_error(void) {
    return &thread_error;
}

int last_error_keep(const struct error *err) {
    thread_error = *err;
    return err->code;
}

const char *loaderd_error(void) {
    return thread_error.text;
}

const char *loaderd_version(void) {
    return LOADERD_VERSION;
}
