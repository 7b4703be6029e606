#include "daemon/stream/report.h"

#include <string.h>

#include "common/json_list.h"
#include "common/keys.h"
#include "common/util.h"
#include "daemon/produce/collator.h"
#include "daemon/store/remote/remote.h"

#define STUCK_PATH_BYTES 1024

static json_t *devices_report(const struct spec *spec, const struct proto_gpus *gpus) {
    json_t *list = json_array();
    for (uint32_t i = 0; i < spec->shard_count; i++) {
        int gpu = spec->shards[i].gpu;
        json_list_add(&list, json_string(gpu == SPEC_CPU ? "cpu" : uuid_format(&gpus->uuids[gpu]).text));
    }
    return list;
}

static json_t *fields_report(const struct producer *producer, struct ring *ring) {
    json_t *list = json_array();
    for (uint32_t i = 0; i < producer->field_count; i++) {
        struct error reason;
        const char *route = ring_route(ring, i, &reason);
        json_list_add(&list,
                      json_pack("{so ss ss ss}", "name", keys_text(producer->fields[i].name), "route", route,
                                "reason", reason.text, "read", producer->ops->read_method(producer, i)));
    }
    return list;
}

static void stuck_path_read(const struct scratch *scratch, void *path) {
    if (collator_reader(scratch))
        reader_reading(collator_reader(scratch), path, STUCK_PATH_BYTES);
}

/* A task has run for `stuck_ns`, unless that is 0. `path` is what it reads, or empty. */
static json_t *notes_report(const struct spec *spec, const struct ring_status *ring,
                            const struct remote_status *remote, uint64_t stuck_ns, const char *path) {
    json_t *list = json_array();
    struct error note;
    if (spec->consumer_copies) {
        error_write(&note, 0, "the consumer copies batches to %s", spec->consumer_copies);
        json_list_add(&list, json_string(note.text));
    }
    if (ring->pin_failure.code) {
        error_write(&note, 0, "copies are slower because the ring is not pinned: %s", ring->pin_failure.text);
        json_list_add(&list, json_string(note.text));
    }
    if (remote->failing) {
        json_list_add(&list, json_string(remote->note.text));
    } else if (stuck_ns) {
        error_write(&note, 0, "%s: a read has been waiting for %.0f s; check its storage",
                    *path ? path : "the data", (double)stuck_ns / NS_PER_S);
        json_list_add(&list, json_string(note.text));
    }
    return list;
}

static json_t *remote_report(const struct remote_status *remote) {
    // clang-format off
    return json_pack("{sf sI sI sI sI sI}",
        "download_bytes_per_s", remote->traffic.bytes_per_s,
        "downloaded_bytes", (json_int_t)remote->traffic.fetched_bytes,
        "requests", (json_int_t)remote->traffic.requests,
        "retries", (json_int_t)remote->traffic.retries,
        "hits", (json_int_t)remote->hits,
        "misses", (json_int_t)remote->misses);
    // clang-format on
}

/* With a transform, the source is to blame if it keeps a thread busy while the workers have time to spare. */
static enum workload workload_find(const struct producer *producer, const struct totals *window, bool stuck) {
    uint64_t pending_ns = window->running_ns - min_u64(window->task_ns, window->running_ns);
    bool starves = pending_ns < producer->processes * window->at_ns && window->task_ns > window->at_ns / 2;
    return producer->source && (stuck || starves) ? producer->source->workload : producer->workload;
}

static bool gpu_could_decode(const struct plan *plan, const struct ring *ring) {
    bool has_images = false;
    for (uint32_t i = 0; i < plan->producer->field_count; i++)
        has_images |= plan->producer->fields[i].suits_gpu;
    return has_images && ring->first_gpu && !plan->spec.max_rows && !ring->layout.jpeg_fields;
}

json_t *stream_report(const struct plan *plan, struct ring *ring, const struct proto_gpus *gpus,
                      struct scheduler *scheduler, uint32_t open_warnings) {
    struct scheduler_status status;
    struct ring_status memory;
    scheduler_status(scheduler, &status);
    ring_status(ring, &memory);
    char stuck_path[STUCK_PATH_BYTES] = "";
    uint64_t stuck_ns = pool_stuck_ns(scheduler_lane(scheduler), stuck_path_read, stuck_path);
    /* A table is idle between gathers, and that excuses none of the time that they take. */
    if (plan->spec.max_rows)
        status.window.stage_ns[STAGE_SLOT] = 0;
    enum workload workload = workload_find(plan->producer, &status.window, stuck_ns > 0);
    struct verdict verdict = meter_verdict(&status.window, workload, stuck_ns > 0);
    struct remote_status remote = {0};
    if (remote_is_used(plan->remote))
        remote_status(plan->remote, &remote);
    if (remote.waits && (remote.failing || strcmp(verdict.limit, "storage") == 0))
        verdict =
            (struct verdict){"network",
                             remote.failing ? "check the network and the server"
                             : plan->spec.shuffle == SHUFFLE_FULL
                                 ? "give \"shuffle\": \"blocks\", or raise cache_bytes until the data fits"
                                 : "raise cache_bytes until the data fits, or train nearer to the store",
                             verdict.wait_share};
    struct error advice;
    if (strcmp(verdict.limit, "python") == 0 && plan->producer->ops->advise &&
        plan->producer->ops->advise(plan->producer, &advice))
        verdict.advice = advice.text;
    if (strcmp(verdict.limit, "decoding") == 0 && gpu_could_decode(plan, ring))
        verdict.advice =
            "add cores and workers, or let the GPU help: in Python, give images \"decoder\": \"auto\"";
    /* A consumer that waits for batches which it has been sent is still decoding them. */
    if (strcmp(verdict.limit, "consumer") == 0 && status.taken.gpu_images && verdict.wait_share > 0.25 &&
        status.untaken_slots > status.prefetch / 2)
        verdict =
            (struct verdict){"decoding",
                             "the GPU's decoder is the limit: use \"decoder\": \"auto\" with more cores, "
                             "or store smaller images",
                             verdict.wait_share};
    double window_s = (double)status.window.at_ns / NS_PER_S;
    // clang-format off
    return json_pack("{ss si si sI sI so si si si si sI sI sI sI sI sI sI si sf sf sf sf ss ss so so so* ss*}",
        "state", status.failure.code ? "failed" : "running",
        "rank", (int)plan->spec.rank,
        "world", (int)plan->spec.world,
        "epoch", (json_int_t)status.taken.end.epoch,
        "position", (json_int_t)status.taken.end.position,
        "devices", devices_report(&plan->spec, gpus),
        "slots", (int)memory.slot_count,
        "ready_slots", (int)status.consumer_slots,
        "prefetch", (int)status.prefetch,
        "priority", (int)pool_weight(scheduler_lane(scheduler)),
        "host_bytes", (json_int_t)memory.host_bytes,
        "batches", (json_int_t)status.taken.batches,
        "rows", (json_int_t)status.taken.rows,
        "bytes", (json_int_t)status.taken.bytes,
        "bad_samples", (json_int_t)bad_samples_count(plan->bad_samples),
        "cut_rows", (json_int_t)status.taken.cut_rows,
        "gpu_images", (json_int_t)status.taken.gpu_images,
        "warnings", (int)(open_warnings + status.warnings),
        "rows_per_s", (double)status.window.rows / window_s,
        "bytes_per_s", (double)status.window.bytes / window_s,
        "wait_s", (double)status.totals.wait_ns / NS_PER_S,
        "wait_share", verdict.wait_share,
        "limit", verdict.limit,
        "advice", verdict.advice,
        "fields", fields_report(plan->producer, ring),
        "notes", notes_report(&plan->spec, &memory, &remote, stuck_ns, stuck_path),
        "remote", remote_is_used(plan->remote) ? remote_report(&remote) : NULL,
        "error", status.failure.code ? status.failure.text : NULL);
    // clang-format on
}
