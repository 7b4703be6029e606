#include "daemon/stream/stream.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "common/keys.h"
#include "common/util.h"
#include "daemon/os/log.h"
#include "daemon/ring/pending_frees.h"
#include "daemon/store/remote/remote.h"
#include "daemon/stream/origin.h"
#include "daemon/stream/prefetch.h"
#include "daemon/stream/ranks.h"
#include "daemon/stream/report.h"

struct stream {
    /* Fixed at create. */
    uint64_t id, created_ns;
    struct open_request request;
    struct stream_events events;

    /* stream_run's. The control thread may read them from `opened` until it sets `closing`. */
    struct plan plan;
    struct device *devices[PROTO_MAX_SHARDS];
    struct ring *ring;
    struct scheduler *scheduler;
    struct rank_entry rank;
    bool ranks_disagree;

    /* For stream_run: the stream is closing, its ring must grow, or a route may be worth another try. The
     * first two set their flag, then `interrupt`, which ends a long pinning, and then post. */
    sem_t wake;
    atomic_bool outgrown, interrupt;

    pthread_mutex_t lock; /* Covers the rest. */
    bool opened, ended;
    atomic_bool closing; /* May also be read without the lock. */
    char name[PROTO_NAME_BYTES];
    struct origin origin;
};

static void stream_wake(struct stream *stream) {
    stream->interrupt = true;
    sem_post(&stream->wake);
}

static void on_outgrown(void *owner) {
    struct stream *stream = owner;
    stream->outgrown = true;
    stream_wake(stream);
}

struct stream *stream_create(uint64_t id, const struct open_request *request,
                             const struct stream_events *events) {
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return NULL;
    stream->id = id;
    stream->created_ns = now_ns();
    stream->request = *request;
    stream->events = *events;
    stream->events.batches.outgrown = on_outgrown;
    stream->events.batches.owner = stream;
    pthread_mutex_init(&stream->lock, NULL);
    sem_init(&stream->wake, 0, 0);
    return stream;
}

void stream_destroy(struct stream *stream) {
    if (!stream)
        return;
    sem_destroy(&stream->wake);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}

static void stream_identify(struct stream *stream) {
    struct origin origin;
    origin_find(&stream->plan.spec, stream->request.pid, &origin);
    pthread_mutex_lock(&stream->lock);
    stream->origin = origin;
    pthread_mutex_unlock(&stream->lock);
}

static int stream_plan(struct stream *stream, const struct open_context *context, struct error *err) {
    const struct open_request *request = &stream->request;
    struct plan *plan = &stream->plan;
    struct resume resume = {request->fingerprint, request->open.epoch, request->open.position};
    int rc = spec_parse(request->spec, request->spec_bytes, request->gpus, &plan->spec, err);
    if (rc == 0 && request->version > 1)
        rc = manifest_create(request->manifest_fd, &plan->manifest, err);
    if (rc == 0)
        stream_identify(stream);
    plan_allow_offload(plan, request->open.flags & PROTO_OPEN_DECODES);
    if (rc == 0)
        rc = plan_open(plan, context, err) ?: plan_check_offload(plan, err);
    if (rc == 0 && request->version == 1 && plan->producer->length_sets)
        return error_set(
            err, -EPROTONOSUPPORT,
            "fields: this program's libloaderd is too old for fields whose size varies; upgrade it, or "
            "give each a number as its \"length\"");
    return rc ?: plan_steps(plan, request->open.flags & PROTO_OPEN_RESUME ? &resume : NULL, err);
}

static int stream_reserve(struct stream *stream, struct error *err) {
    const struct spec *spec = &stream->plan.spec;
    const struct proto_gpus *gpus = stream->request.gpus;
    for (uint32_t i = 0; i < spec->shard_count; i++) {
        int gpu = spec->shards[i].gpu;
        if (device_acquire(gpu == SPEC_CPU ? NULL : &gpus->uuids[gpu], &stream->devices[i], err))
            return err->code;
    }
    return ring_create(spec, gpus, stream->devices, stream->plan.producer,
                       prefetcher_most_slots(&stream->plan), stream->request.offer, &stream->closing,
                       &stream->ring, err)
               ?: scheduler_create(&stream->plan, stream->ring, &stream->events.batches, &stream->scheduler,
                                   err);
}

static void stream_announce(struct stream *stream) {
    const struct plan *plan = &stream->plan;
    struct error warning;
    stream->rank = (struct rank_entry){
        .job = stream->request.open.job, .spec = &plan->spec, .fingerprint = &plan->fingerprint};
    bool warn = stream->ranks_disagree = ranks_join(&stream->rank, &warning);
    if (warn)
        log_warning("stream %" PRIu64 ": %s", stream->id, warning.text);
    log_debug("stream %" PRIu64 " opened", stream->id);

    pthread_mutex_lock(&stream->lock);
    stream->opened = true;
    memcpy(stream->name, plan->spec.name, sizeof stream->name);
    pthread_mutex_unlock(&stream->lock);
    stream->events.opened(stream->events.batches.user, stream->id, plan, stream->ring,
                          warn ? &warning : NULL);
}

static void routes_await(void *scheduler) {
    scheduler_await_routes(scheduler);
}

/* Changes the ring's memory, which takes too long for any other thread. Batches flow by the staged route
 * while this one pins the data. */
static void stream_serve(struct stream *stream) {
    scheduler_start(stream->scheduler);
    bool has_memory = true;
    for (stream->interrupt = false; !stream->closing; stream->interrupt = false) {
        if (atomic_exchange(&stream->outgrown, false) && (has_memory = scheduler_grow(stream->scheduler)))
            stream->events.grown(stream->events.batches.user, stream->ring);
        if (has_memory && ring_pin_data(stream->ring, &stream->interrupt, routes_await, stream->scheduler))
            scheduler_wake_after_pass(stream->scheduler, &stream->wake);
        sem_wait(&stream->wake);
    }
    log_debug("stream %" PRIu64 " is closing", stream->id);
}

int stream_run(struct stream *stream, const struct open_context *context, struct error *err) {
    int rc = stream_plan(stream, context, err) ?: stream_reserve(stream, err);
    if (rc == 0) {
        ring_offer_clear(stream->request.offer); /* It would keep the memory after the ring has grown. */
        if (remote_is_used(context->remote))
            remote_start_stream(context->remote);
        stream_announce(stream);
        stream_serve(stream);
    }
    /* The one order: stop the producer and drain reads and copies; then unpin, unmap and let the GPUs go. */
    ranks_leave(&stream->rank);
    scheduler_destroy(stream->scheduler);
    ring_destroy(stream->ring);
    for (uint32_t i = 0; i < stream->plan.spec.shard_count; i++)
        device_release(stream->devices[i]);
    plan_clear(&stream->plan);
    pthread_mutex_lock(&stream->lock);
    stream->ended = true;
    if (stream->closing)
        pending_free_end();
    pthread_mutex_unlock(&stream->lock);
    return rc;
}

void stream_close(struct stream *stream) {
    pthread_mutex_lock(&stream->lock);
    if (!stream->ended)
        pending_free_begin();
    stream->closing = true;
    stream_wake(stream);
    pthread_mutex_unlock(&stream->lock);
}

struct scheduler *stream_scheduler(struct stream *stream) {
    pthread_mutex_lock(&stream->lock);
    struct scheduler *scheduler = stream->opened && !stream->closing ? stream->scheduler : NULL;
    pthread_mutex_unlock(&stream->lock);
    return scheduler;
}

bool stream_is_called(struct stream *stream, const char *word) {
    char id[24];
    snprintf(id, sizeof id, "%" PRIu64, stream->id);
    pthread_mutex_lock(&stream->lock);
    bool called = strcmp(word, id) == 0 || (*word && strcmp(word, stream->name) == 0);
    pthread_mutex_unlock(&stream->lock);
    return called;
}

json_t *stream_status(struct stream *stream) {
    struct scheduler *scheduler = stream_scheduler(stream);
    pthread_mutex_lock(&stream->lock);
    json_t *status = json_pack(
        "{sI so so so ss sf}", "id", (json_int_t)stream->id, "name", keys_text(stream->name), "data",
        keys_text(stream->origin.data), "program", keys_text(stream->origin.program), "state",
        stream->closing ? "closing" : "opening", "age_s", (double)(now_ns() - stream->created_ns) / NS_PER_S);
    pthread_mutex_unlock(&stream->lock);
    if (scheduler &&
        json_object_update_new(status, stream_report(&stream->plan, stream->ring, stream->request.gpus,
                                                     scheduler, stream->ranks_disagree))) {
        json_decref(status);
        return NULL;
    }
    return status;
}
