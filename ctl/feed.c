#include "ctl/feed.h"

#include <stdlib.h>

#include "common/util.h"
#include "ctl/progress.h"
#include "ctl/report.h"

#define INTERRUPT_POLL_MS 100

int feed_result(int rc, struct error *err) {
    return rc < 0 ? error_set(err, rc, "%s", loaderd_error()) : 0;
}

int feed_open(struct feed *feed, const struct spec_input *spec, const struct arguments *arguments,
              struct error *err) {
    char *text = json_dumps(spec->root, JSON_COMPACT);
    if (!text)
        return error_no_memory(err);
    loaderd_options options = progress_options(arguments, spec->directory);
    int rc = feed_result(loaderd_open(text, &options, &feed->stream), err);
    free(text);
    if (rc < 0)
        return rc;
    feed->info = loaderd_stream_describe(feed->stream);
    if (feed->info->warning)
        report_note("warning: %s", feed->info->warning);
    return 0;
}

static int feed_release(struct feed *feed) {
    loaderd_batch *batch = feed->batch;
    if (!batch)
        return 0;
    CUstream cu_streams[PROTO_MAX_SHARDS] = {0};
    for (uint32_t shard = 0; shard < feed->info->shard_count; shard++) {
        int device = loaderd_batch_shard(batch, shard)->device;
        if (device != LOADERD_DEVICE_CPU)
            cu_streams[shard] = feed->gpus[device].cu_stream;
    }
    feed->batch = NULL;
    return loaderd_release(batch, cu_streams);
}

void feed_close(struct feed *feed) {
    feed_release(feed);
    loaderd_close(feed->stream);
    feed->stream = NULL;
    for (size_t i = 0; i < ARRAY_COUNT(feed->gpus); i++)
        gpu_close(&feed->gpus[i]);
}

static int shard_await(struct feed *feed, uint32_t shard, struct error *err) {
    int device = loaderd_batch_shard(feed->batch, shard)->device;
    if (device == LOADERD_DEVICE_CPU)
        return 0;
    struct gpu *gpu = &feed->gpus[device];
    int rc = gpu->context ? 0 : gpu_open(gpu, device, err);
    return rc < 0 ? rc : gpu_await(gpu, loaderd_batch_event(feed->batch, shard), err);
}

int feed_next(struct feed *feed, struct error *err) {
    int rc = feed_result(feed_release(feed), err);
    if (rc < 0)
        return rc;
    loaderd_batch *batch = NULL;
    do {
        if (interrupt_signal())
            return error_set(err, -ECANCELED, "interrupted");
        rc = loaderd_acquire(feed->stream, INTERRUPT_POLL_MS, &batch);
    } while (rc == -ETIMEDOUT);
    if (rc < 0)
        return rc == -ENODATA ? 0 : feed_result(rc, err);
    feed->batch = batch;
    for (uint32_t shard = 0; rc == 0 && shard < feed->info->shard_count; shard++)
        rc = shard_await(feed, shard, err);
    return rc;
}

int feed_read(const struct feed *feed, uint32_t shard, uint32_t field, void *buffer, const uint8_t **out,
              struct error *err) {
    const loaderd_shard *place = loaderd_batch_shard(feed->batch, shard);
    const void *data = loaderd_batch_data(feed->batch, shard, field);
    if (place->device == LOADERD_DEVICE_CPU) {
        *out = data;
        return 0;
    }
    *out = buffer;
    size_t bytes = place->rows * loaderd_stream_field(feed->stream, field)->row_bytes;
    return bytes ? gpu_read(&feed->gpus[place->device], buffer, data, bytes, err) : 0;
}
