#include "client/decoding.h"

#include <stdlib.h>
#include <sys/prctl.h>

#include "client/connect/process.h"
#include "client/gpu.h"
#include "client/ring.h"
#include "common/util.h"

struct pending {
    const struct ring_view *view;
    struct proto_ready ready;
    uint32_t shards_left;
};

/* One shard's. It is its thread's alone, once that has started. */
struct lane {
    struct decoding *decoding;
    uint32_t shard;
    const struct driver *driver;
    void *decoder;
    struct decoder_job *jobs;
    pthread_t thread;
    bool started;
};

struct decoding {
    const struct decoder_ops *ops;
    struct queue *queue;
    uint64_t most_jobs; /* In one shard. */
    uint32_t lane_count;

    pthread_mutex_t lock; /* Covers the rest, but for the lanes. It is taken before the queue's. */
    pthread_cond_t changed;
    struct pending pending[PROTO_MAX_SLOTS]; /* Circular. */
    uint64_t added, delivered;
    bool stopping;

    struct lane lanes[];
};

static bool axis_is_valid(const struct proto_axis *axis, uint64_t side, uint64_t row_side) {
    return side <= PROTO_JPEG_MAX_SIDE && axis->length && (uint64_t)axis->start + axis->length <= side &&
           axis->count && (uint64_t)axis->skip + axis->count <= axis->scaled &&
           (uint64_t)axis->pad + axis->count <= row_side;
}

static bool scan_is_valid(const struct proto_scan *scan, uint64_t bytes) {
    uint32_t most_blocks = scan->components == 3 ? 2 : 1;
    return (scan->components == 1 || scan->components == 3) && scan->luma_across - 1 < most_blocks &&
           scan->luma_down - 1 < most_blocks &&
           (uint64_t)scan->width * scan->height <= PROTO_JPEG_MAX_PIXELS && scan->marks >= 2 &&
           sizeof(struct proto_tables) + scan->marks * sizeof(struct proto_mark) <= bytes;
}

static bool jpeg_is_valid(const struct proto_jpeg *jpeg, const struct layout *layout) {
    if (jpeg->field >= layout->field_count || jpeg->offset_bytes > layout->ring.jpeg_bytes ||
        jpeg->bytes > PROTO_JPEG_MAX_BYTES || jpeg->bytes > layout->ring.jpeg_bytes - jpeg->offset_bytes)
        return false;
    const struct proto_field *field = &layout->fields[jpeg->field];
    return field->form == PROTO_FORM_FIXED && field->item_bytes == 1 && field->ndim == 3 &&
           field->row_bytes <= INT32_MAX && (field->shape[2] == 1 || field->shape[2] == 3) &&
           scan_is_valid(&jpeg->scan, jpeg->bytes) &&
           axis_is_valid(&jpeg->x, jpeg->scan.width, field->shape[1]) &&
           axis_is_valid(&jpeg->y, jpeg->scan.height, field->shape[0]);
}

/* Copies and checks what the daemon has left to the lane's shard. */
static int jobs_load(struct lane *lane, const struct pending *pending, size_t *count, struct error *err) {
    const struct ring_view *view = pending->view;
    const struct layout *layout = &view->layout;
    const struct proto_shard *shard = &layout->shards[lane->shard];
    struct proto_counts counts = layout_counts(layout);
    uint32_t slot = pending->ready.slot;
    const struct proto_slot *header = (void *)(view->bases[0] + proto_slot_offset(counts.slot_rows, slot));
    const uint8_t *area = view->bases[0] + proto_jpegs_offset(&counts, &layout->ring, slot, shard->slice);
    uint64_t part = (uintptr_t)view->bases[shard->memory] + shard->offset_bytes + slot * shard->stride_bytes;
    uint64_t rows = __atomic_load_n(&header->slices[shard->slice].rows, __ATOMIC_RELAXED);
    uint64_t entries = min_u64(rows, layout->opened.slice_rows) * layout->ring.jpeg_fields;
    for (uint64_t i = 0; i < entries; i++) {
        struct decoder_job *job = &lane->jobs[*count];
        memcpy(&job->jpeg, area + i * sizeof job->jpeg, sizeof job->jpeg);
        if (!job->jpeg.bytes)
            continue;
        if (!jpeg_is_valid(&job->jpeg, layout))
            return connection_invalid(err, "a JPEG file that does not fit its row or its slot");
        const struct proto_field *field = &layout->fields[job->jpeg.field];
        job->file = area + job->jpeg.offset_bytes;
        job->row_address = part + field->offset_bytes + i / layout->ring.jpeg_fields * field->row_bytes;
        job->height = (uint32_t)field->shape[0];
        job->width = (uint32_t)field->shape[1];
        job->channels = (uint32_t)field->shape[2];
        ++*count;
    }
    return 0;
}

static int shard_decode(struct lane *lane, const struct pending *pending, struct error *err) {
    if (!queue_wants(lane->decoding->queue, pending->ready.generation))
        return 0;
    size_t count = 0;
    int rc = jobs_load(lane, pending, &count, err);
    if (rc < 0 || !count)
        return rc;
    if (!gpu_background_begin())
        return gpu_background_refused(err);
    rc = lane->decoding->ops->run(lane->decoder, lane->jobs, count, err);
    gpu_background_end();
    return rc;
}

/* Every lane takes the batches in order, so they finish in order too. Of a batch that was skipped or has
 * failed, the queue only frees the slot. */
static void shard_finish(struct decoding *decoding, struct pending *pending) {
    if (--pending->shards_left)
        return;
    struct error err;
    if (queue_add(decoding->queue, &pending->ready, 1, &err) < 0)
        queue_fail(decoding->queue, &err);
    decoding->delivered++;
    pthread_cond_broadcast(&decoding->changed);
}

static void *lane_run(void *argument) {
    struct lane *lane = argument;
    struct decoding *decoding = lane->decoding;
    (void)prctl(PR_SET_NAME, "loaderd-jpeg");
    if (gpu_background_begin()) {
        gpu_capture_relax(lane->driver);
        gpu_background_end();
    }
    pthread_mutex_lock(&decoding->lock);
    for (uint64_t next = 0; !decoding->stopping;) {
        if (next == decoding->added) {
            pthread_cond_wait(&decoding->changed, &decoding->lock);
            continue;
        }
        struct pending *pending = &decoding->pending[next++ % PROTO_MAX_SLOTS];
        pthread_mutex_unlock(&decoding->lock);
        struct error err;
        if (shard_decode(lane, pending, &err) < 0)
            queue_fail(decoding->queue, &err);
        pthread_mutex_lock(&decoding->lock);
        shard_finish(decoding, pending);
    }
    pthread_mutex_unlock(&decoding->lock);
    return NULL;
}

static int lane_start(struct lane *lane, const struct context *context, struct error *err) {
    if (!context)
        return connection_invalid(err, "JPEG files for a shard on the host");
    lane->driver = context->driver;
    lane->jobs = calloc(lane->decoding->most_jobs, sizeof *lane->jobs);
    if (!lane->jobs)
        return error_no_memory(err);
    CUstreamCaptureMode mode = gpu_capture_relax(lane->driver);
    int rc = lane->decoding->ops->create(context->ordinal, &lane->decoder, err);
    gpu_capture_restore(lane->driver, mode);
    rc = rc ? (err->code = -ENOEXEC) : process_thread_start(&lane->thread, lane_run, lane, err);
    lane->started = rc == 0;
    return rc;
}

int decoding_create(const struct decoder_ops *ops, const struct ring_view *view, struct decoding **out,
                    struct error *err) {
    const struct layout *layout = &view->layout;
    struct decoding *decoding = *out =
        calloc(1, sizeof *decoding + layout->shard_count * sizeof *decoding->lanes);
    if (!decoding)
        return error_no_memory(err);
    *decoding = (struct decoding){.ops = ops,
                                  .queue = view->queue,
                                  .most_jobs = layout->opened.slice_rows * layout->ring.jpeg_fields,
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .changed = PTHREAD_COND_INITIALIZER};
    int rc = 0;
    while (rc == 0 && decoding->lane_count < layout->shard_count) {
        struct lane *lane = &decoding->lanes[decoding->lane_count];
        *lane = (struct lane){.decoding = decoding, .shard = decoding->lane_count++};
        rc = lane_start(lane, view->contexts[lane->shard], err);
    }
    return rc;
}

void decoding_destroy(struct decoding *decoding) {
    if (!decoding)
        return;
    pthread_mutex_lock(&decoding->lock);
    decoding->stopping = true;
    pthread_cond_broadcast(&decoding->changed);
    pthread_mutex_unlock(&decoding->lock);
    for (struct lane *lane = decoding->lanes; lane < decoding->lanes + decoding->lane_count; lane++) {
        if (lane->started)
            pthread_join(lane->thread, NULL);
        if (lane->decoder && gpu_background_begin()) {
            CUstreamCaptureMode mode = gpu_capture_relax(lane->driver);
            decoding->ops->destroy(lane->decoder);
            gpu_capture_restore(lane->driver, mode);
            gpu_background_end();
        }
        free(lane->jobs);
    }
    pthread_cond_destroy(&decoding->changed);
    pthread_mutex_destroy(&decoding->lock);
    free(decoding);
}

int decoding_add(struct decoding *decoding, const struct ring_view *view, const struct proto_ready *ready,
                 size_t count, struct error *err) {
    pthread_mutex_lock(&decoding->lock);
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < count; i++) {
        if (ready[i].slot >= view->layout.ring.slot_count ||
            decoding->added - decoding->delivered == PROTO_MAX_SLOTS)
            rc = connection_invalid(err, "a batch in a slot that it does not own");
        else
            decoding->pending[decoding->added++ % PROTO_MAX_SLOTS] =
                (struct pending){.view = view, .ready = ready[i], .shards_left = view->layout.shard_count};
    }
    pthread_cond_broadcast(&decoding->changed);
    pthread_mutex_unlock(&decoding->lock);
    return rc;
}

void decoding_drain(struct decoding *decoding) {
    if (!decoding)
        return;
    pthread_mutex_lock(&decoding->lock);
    while (decoding->delivered < decoding->added)
        pthread_cond_wait(&decoding->changed, &decoding->lock);
    pthread_mutex_unlock(&decoding->lock);
}
