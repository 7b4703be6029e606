/* loaderctl status: the user's daemons, with their devices, budgets and streams. */
#include <inttypes.h>
#include <stdio.h>

#include "common/text.h"
#include "ctl/report.h"
#include "ctl/request.h"

static void budget_print(const char *name, const json_t *budget) {
    report_line("  %s memory: %s of %s", name, text_size(member_count(budget, "used_bytes")).text,
                text_size(member_count(budget, "limit_bytes")).text);
}

static void device_print(const json_t *device) {
    report_line("  %s (%s): %s of %s, %s copied", member_text(device, "uuid"), member_text(device, "name"),
                text_size(member_count(device, "used_bytes")).text,
                text_size(member_count(device, "limit_bytes")).text,
                text_size(member_count(device, "copied_bytes")).text);
}

static void stream_print_work(const json_t *stream) {
    report_line("    rank %" PRIu64 " of %" PRIu64 ", epoch %" PRIu64 ", position %" PRIu64 ", on %s",
                member_count(stream, "rank"), member_count(stream, "world"), member_count(stream, "epoch"),
                member_count(stream, "position"), report_list(json_object_get(stream, "devices")).text);
    report_line("    %.0f rows/s, %.2f GB/s; %" PRIu64 " batches, for which the consumer waited %.1f s",
                member_number(stream, "rows_per_s"), member_number(stream, "bytes_per_s") / 1e9,
                member_count(stream, "batches"), member_number(stream, "wait_s"));
    report_line("    %" PRIu64 " of %" PRIu64 " slots ready, %s of host memory",
                member_count(stream, "ready_slots"), member_count(stream, "slots"),
                text_size(member_count(stream, "host_bytes")).text);
}

static void stream_print(const json_t *stream) {
    const char *name = member_text(stream, "name");
    report_line("  stream %" PRIu64 "%s%s: %s, pid %" PRIu64 ", %.0f s old", member_count(stream, "id"),
                name[0] ? " " : "", name, member_text(stream, "state"), member_count(stream, "pid"),
                member_number(stream, "age_s"));
    if (json_object_get(stream, "slots"))
        stream_print_work(stream);
    size_t i;
    const json_t *item;
    json_array_foreach (json_object_get(stream, "fields"), i, item) {
        const char *reason = member_text(item, "reason");
        report_line("    field %s: %s%s%s", member_text(item, "name"), member_text(item, "route"),
                    reason[0] ? "; " : "", reason);
    }
    json_array_foreach (json_object_get(stream, "notes"), i, item) {
        if (json_is_string(item))
            report_line("    note: %s", json_string_value(item));
    }
    if (member_text(stream, "error")[0])
        report_line("    error: %s", member_text(stream, "error"));
}

static void daemon_print(const json_t *daemon) {
    uint64_t workers = member_count(daemon, "workers");
    report_line("loaderd %s on %s%s: pid %" PRIu64 ", up %.0f s, %" PRIu64 " worker%s",
                member_text(daemon, "version"), member_text(daemon, "socket"),
                json_is_true(json_object_get(daemon, "embedded")) ? " (embedded)" : "",
                member_count(daemon, "pid"), member_number(daemon, "uptime_s"), workers, plural(workers));
    size_t i;
    const char *name;
    json_t *item;
    json_object_foreach (json_object_get(daemon, "budgets"), name, item)
        budget_print(name, item);
    json_array_foreach (json_object_get(daemon, "devices"), i, item)
        device_print(item);
    json_array_foreach (json_object_get(daemon, "streams"), i, item)
        stream_print(item);
    if (i == 0)
        report_line("  no streams");
}

static int status_run(const struct arguments *arguments, struct error *err) {
    json_t *daemons = NULL;
    int rc = request_statuses(arguments, &daemons, NULL, err);
    if (rc < 0)
        return rc;
    if (arguments_text(arguments, "json")) {
        json_t *all = json_pack("{sO}", "daemons", daemons);
        rc = all ? report_json(all, err) : error_no_memory(err);
        json_decref(all);
    } else if (json_array_size(daemons) == 0) {
        report_line("No daemon is running. One starts when a stream is opened.");
    } else {
        for (size_t i = 0; i < json_array_size(daemons); i++)
            daemon_print(json_array_get(daemons, i));
    }
    json_decref(daemons);
    return rc;
}

const struct command status_command = {
    .name = "status",
    .usage = "[--json]",
    .summary = "Show daemons, devices, budgets and streams",
    .details = "Covers all your daemons unless a socket is named, and starts none.",
    .flags = {{"json", NULL, "print {\"daemons\": [...]}"}},
    .run = status_run,
};
