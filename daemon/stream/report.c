#include "daemon/stream/report.h"

#include "common/util.h"
#include "daemon/json_list.h"
#include "daemon/keys.h"

static json_t *devices_report(const struct rings *rings, const struct proto_gpus *gpus) {
    json_t *list = json_array();
    for (uint32_t i = 0; i < rings->shard_count; i++) {
        int gpu = rings->shards[i].gpu;
        json_list_add(&list, json_string(gpu == SPEC_CPU ? "cpu" : uuid_format(&gpus->uuids[gpu]).text));
    }
    return list;
}

static json_t *fields_report(const struct supply *supply) {
    bool gpu = supply->rings.first_gpu;
    json_t *list = json_array();
    for (uint32_t i = 0; i < supply->layout.field_count; i++)
        json_list_add(&list,
                      json_pack("{so ss ss}", "name", keys_text(supply->layout.fields[i].name), "route",
                                gpu ? "staged" : "host", "reason", gpu ? "" : "no shard is on a GPU"));
    return list;
}

static json_t *notes_report(const struct rings *rings, const struct pipeline_status *status) {
    json_t *list = json_array();
    struct error note;
    if (rings->first_gpu && !rings->pinned) {
        error_write(&note, 0, "copies are slower because the ring is not pinned: %s",
                    rings->pin_failure.text);
        json_list_add(&list, json_string(note.text));
    }
    if (status->stuck_ns) {
        error_write(&note, 0, "%s: a read has been waiting for %.0f s; check its storage",
                    *status->stuck_path ? status->stuck_path : "the data",
                    (double)status->stuck_ns / NS_PER_S);
        json_list_add(&list, json_string(note.text));
    }
    return list;
}

/* The consumer writes these numbers, so they may be anything. */
static double wait_s(const struct rings *rings) {
    struct proto_shared *shared = (struct proto_shared *)rings->shared.base;
    uint64_t since_ns = atomic_load_explicit(&shared->waiting_since_ns, memory_order_relaxed);
    uint64_t wait_ns = atomic_load_explicit(&shared->wait_ns, memory_order_relaxed);
    uint64_t now = now_ns();
    return (double)(wait_ns + (since_ns && since_ns < now ? now - since_ns : 0)) / NS_PER_S;
}

json_t *report_stream(const struct supply *supply, const struct proto_gpus *gpus, struct pipeline *pipeline) {
    const struct rings *rings = &supply->rings;
    struct pipeline_status status;
    pipeline_status(pipeline, &status);
    uint64_t bytes = status.rows * supply->layout.row_bytes;
    // clang-format off
    return json_pack("{ss si si sI sI so si si sI sI sI sI sf sf sf so so ss*}",
        "state", status.failure.code ? "failed" : "running",
        "rank", (int)supply->spec.rank,
        "world", (int)supply->spec.world,
        "epoch", (json_int_t)status.epoch,
        "position", (json_int_t)status.position,
        "devices", devices_report(rings, gpus),
        "slots", (int)rings->slot_count,
        "ready_slots", (int)status.consumer_slots,
        "host_bytes", (json_int_t)rings->reserved_bytes,
        "batches", (json_int_t)status.batches,
        "rows", (json_int_t)status.rows,
        "bytes", (json_int_t)bytes,
        "rows_per_s", status.rows_per_s,
        "bytes_per_s", status.rows_per_s * (double)supply->layout.row_bytes,
        "wait_s", wait_s(rings),
        "fields", fields_report(supply),
        "notes", notes_report(rings, &status),
        "error", status.failure.code ? status.failure.text : NULL);
    // clang-format on
}
