#include "daemon/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "daemon/budget.h"
#include "daemon/collate/pool.h"
#include "daemon/device/device.h"
#include "daemon/keys.h"
#include "daemon/machine.h"

#define CONFIG_MAX_BYTES MIB

static int config_read(const json_t *root, struct config *config, struct error *err) {
    static const char *const known[] = {"workers", "host_budget_bytes", "device_budget_bytes", "log_level",
                                        NULL};
    static const char *const level_names[] = {"error", "warning", "info", "debug", NULL};
    static const enum log_level levels[] = {LOG_LEVEL_ERROR, LOG_LEVEL_WARNING, LOG_LEVEL_INFO,
                                            LOG_LEVEL_DEBUG};
    int level = -1;
    if (keys_check(root, "", known, err) ||
        keys_integer(root, "", "workers", 1, POOL_MAX_WORKERS, &config->workers, err) ||
        keys_integer(root, "", "host_budget_bytes", 1, INT64_MAX, &config->host_budget_bytes, err) ||
        keys_integer(root, "", "device_budget_bytes", 1, INT64_MAX, &config->device_budget_bytes, err) ||
        keys_choice(root, "", "log_level", level_names, &level, err))
        return err->code;
    if (level >= 0)
        config->log_level = levels[level];
    return 0;
}

static int file_parse(FILE *file, json_t **root, struct error *err) {
    char *text = malloc(CONFIG_MAX_BYTES + 1);
    if (!text)
        return error_no_memory(err);
    size_t bytes = fread(text, 1, CONFIG_MAX_BYTES + 1, file);
    int rc;
    if (ferror(file))
        rc = error_set(err, -EIO, "cannot be read: %s; name a JSON file", strerror(errno));
    else if (bytes > CONFIG_MAX_BYTES)
        rc = error_set(err, -EFBIG, "over 1 MiB, which no configuration needs; name a JSON file");
    else
        rc = keys_parse(text, bytes, "the configuration", root, err);
    free(text);
    return rc;
}

int config_load(const char *path, struct config *out, struct error *err) {
    *out = (struct config){.workers = min_u64(machine_cpu_count(), POOL_MAX_WORKERS),
                           .host_budget_bytes = machine_memory_bytes() / 2,
                           .log_level = LOG_LEVEL_INFO};
    if (!path)
        return 0;
    FILE *file = fopen(path, "re");
    if (!file)
        return error_set(err, -errno, "%s: %s; check the path after --config", path, strerror(errno));
    json_t *root = NULL;
    int rc = file_parse(file, &root, err);
    fclose(file);
    if (rc == 0)
        rc = config_read(root, out, err);
    json_decref(root);
    return rc ? error_set(err, rc, "%s: %s", path, err->text) : 0;
}

int config_apply(const struct config *config, struct error *err) {
    int rc = pool_resize((uint32_t)config->workers, err);
    if (rc)
        return rc;
    log_set_level(config->log_level);
    budget_set_limit(&host_budget, config->host_budget_bytes);
    devices_set_budget(config->device_budget_bytes);
    return 0;
}
