/* The daemon's settings. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "daemon/log.h"

struct config {
    uint64_t workers;
    uint64_t host_budget_bytes;
    uint64_t device_budget_bytes; /* For each GPU; 0 leaves it to the device. */
    enum log_level log_level;
};

/* The defaults for this machine, changed by the JSON file at `path` unless that is NULL. */
int config_load(const char *path, struct config *out, struct error *err);

/* Puts the settings into force. */
int config_apply(const struct config *config, struct error *err);
