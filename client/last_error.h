/* The error that loaderd_error() reports, one for each thread. */
#pragma once

#include "common/error.h"

/* Makes `err` this thread's last error, and returns its code. */
int last_error_keep(const struct error *err);

struct error *last_error(void);

#define last_error_set(...) error_set(last_error(), __VA_ARGS__)
#define last_error_null() last_error_set(-EINVAL, "%s: a required argument is NULL", __func__)
