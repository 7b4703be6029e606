/* Starts, questions and stops the real daemon. */
#include "tests/system/daemon.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/system/scenario.h"

static bool daemon_listens(void) {
    char *log = file_read("daemon.log");
    bool listens = strstr(log, "listening on");
    free(log);
    return listens;
}

bool daemon_try_start(const char *program, const char *config, struct process *daemon) {
    FILE *file = fopen("config.json", "we");
    REQUIRE(file);
    REQUIRE(fprintf(file, "{\"workers\": 3%s%s}", config ? ", " : "", config ?: "") > 0);
    REQUIRE_OK(fclose(file));
    const char *argv[] = {TEXT("%s/%s", getenv("LOADERD_BUILD"), program),
                          "--socket",
                          getenv("LOADERD_SOCKET"),
                          "--config",
                          "config.json",
                          NULL};
    *daemon = process_start(argv, "daemon.log");
    AWAIT(process_has_ended(daemon->pid) || daemon_listens());
    return daemon_listens();
}

struct process daemon_start_program(const char *program, const char *config) {
    struct process daemon;
    REQUIRE(daemon_try_start(program, config, &daemon));
    return daemon;
}

struct process daemon_start(const char *config) {
    return daemon_start_program("loaderd", config);
}

void daemon_stop(struct process *daemon) {
    REQUIRE_OK(kill(daemon->pid, SIGTERM));
    process_finish(daemon);
}

int daemon_control(const char *words) {
    const char *argv[16] = {TEXT("%s/loaderctl", getenv("LOADERD_BUILD"))};
    char *rest = TEXT("%s", words);
    for (size_t i = 1; rest; i++) {
        REQUIRE(i + 1 < ARRAY_COUNT(argv));
        argv[i] = strsep(&rest, " ");
    }
    struct process ctl = process_start(argv, "ctl.log");
    return process_wait(&ctl);
}

json_t *daemon_status(void) {
    REQUIRE_OK(daemon_control("status --json"));
    json_t *all = json_load_file("ctl.log", 0, NULL), *status;
    REQUIRE_OK(json_unpack(all, "{s:[O!]}", "daemons", &status));
    json_decref(all);
    return status;
}

struct daemon_load daemon_load(void) {
    json_t *status = daemon_status(), *streams, *devices;
    json_int_t bytes;
    REQUIRE_OK(json_unpack(status, "{s:o, s:o, s:{s:{s:I}}}", "streams", &streams, "devices", &devices,
                           "budgets", "host", "used_bytes", &bytes));
    struct daemon_load load = {
        .streams = json_array_size(streams), .host_bytes = (uint64_t)bytes, .gpus = json_array_size(devices)};
    for (size_t i = 0; i < load.gpus; i++) {
        REQUIRE_OK(json_unpack(json_array_get(devices, i), "{s:I}", "used_bytes", &bytes));
        load.device_bytes += (uint64_t)bytes;
    }
    json_decref(status);
    return load;
}

static bool daemon_has_load(struct daemon_load want) {
    struct daemon_load now = daemon_load();
    return now.streams == want.streams && now.host_bytes == want.host_bytes &&
           now.device_bytes == want.device_bytes;
}

void daemon_await_load(struct daemon_load load) {
    AWAIT(daemon_has_load(load));
}

void daemon_await_idle(void) {
    daemon_await_load((struct daemon_load){0});
}

bool daemon_stream_has_note(uint64_t stream_id, const char *part) {
    json_t *status = daemon_status(), *stream, *note;
    bool found = false;
    size_t i, j;
    json_array_foreach (json_object_get(status, "streams"), i, stream) {
        if ((uint64_t)json_integer_value(json_object_get(stream, "id")) != stream_id)
            continue;
        json_array_foreach (json_object_get(stream, "notes"), j, note)
            found |= strstr(json_string_value(note), part) != NULL;
    }
    json_decref(status);
    return found;
}

bool daemon_stream_goes(uint64_t stream_id, const char *wanted) {
    json_t *status = daemon_status(), *entry;
    bool goes = false;
    size_t i;
    json_array_foreach (json_object_get(status, "streams"), i, entry) {
        json_int_t id;
        const char *route, *reason;
        if (json_unpack(entry, "{s:I, s:[{s:s, s:s}]}", "id", &id, "fields", "route", &route, "reason",
                        &reason) == 0 &&
            (uint64_t)id == stream_id)
            goes = strcmp(route, wanted) == 0 && !strstr(reason, "being pinned");
    }
    json_decref(status);
    return goes;
}
