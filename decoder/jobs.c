/* Lays a shard's JPEG files out in the GPU's memory, and runs the kernels that make their rows. */
#include <stdlib.h>
#include <string.h>

#include "common/util.h"
#include "decoder/exports.h"
#include "decoder/launch.h"

/* What is decoded at once. The jobs and their files go to the GPU in one copy. */
#define ROUND_IMAGES 1024U
#define JOBS_BYTES (ROUND_IMAGES * sizeof(struct image_job)) /* A multiple of ALIGN_BYTES. */
#define STAGING_BYTES (32 * MIB)
#define WORK_BYTES (224 * MIB)
#define ALIGN_BYTES 128U

/* Colour is interpolated between neighbours, so a region has a margin, and starts where a group does. */
#define MARGIN_PIXELS 4U
#define REGION_ALIGN_PIXELS 16U

/* A value takes at most 2 bytes as a coefficient, 1 as a sample and a 32nd among the DC values. */
#define MOST_VALUES (3 * (PROTO_JPEG_MAX_PIXELS + UINT64_C(2) * REGION_ALIGN_PIXELS * PROTO_JPEG_MAX_SIDE))
static_assert(WORK_BYTES >= 3 * MOST_VALUES + MOST_VALUES / 32 + KIB &&
                  STAGING_BYTES >= JOBS_BYTES + PROTO_JPEG_MAX_BYTES,
              "any one image fits");

/* Where an item is little work, a thread takes several, and loads its job once for them. */
#define THREAD_ITEMS 8U

/* The driver takes the highest that it has, so that a batch need not wait for the trainer's kernels. */
#define STREAM_PRIORITY (-100)

/* The images that are decoded together. */
struct round {
    uint32_t count;
    uint64_t staged_bytes, work_bytes;
    uint64_t threads[STAGES]; /* Over all of them. */
};

struct decoder {
    struct context context;
    CUstream cu_stream;
    CUevent finished;
    CUfunction stages[STAGES];
    uint8_t *staging;   /* Pinned. */
    CUdeviceptr staged; /* Its copy, and then WORK_BYTES. */
};

static int objects_create(struct decoder *decoder, struct error *err) {
    const struct driver *driver = decoder->context.driver;
    CUresult result =
        driver->cuStreamCreateWithPriority(&decoder->cu_stream, CU_STREAM_NON_BLOCKING, STREAM_PRIORITY)
            ?: driver->cuEventCreate(&decoder->finished, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC)
            ?: stages_load(&decoder->context, decoder->stages)
            ?: driver->cuMemAlloc(&decoder->staged, STAGING_BYTES + WORK_BYTES)
            ?: driver->cuMemHostAlloc((void **)&decoder->staging, STAGING_BYTES, 0);
    if (result != CUDA_SUCCESS)
        return driver_error(err, result,
                            "cuda:%d: cannot make room for decoded images; free memory on that GPU",
                            decoder->context.ordinal);
    return 0;
}

static int context_refuse(int ordinal, CUresult result, struct error *err) {
    return driver_error(err, result, "cuda:%d: cannot decode images; look for an earlier fault on that GPU",
                        ordinal);
}

static int decoder_create(int ordinal, void **out, struct error *err) {
    struct decoder *decoder = *out = calloc(1, sizeof *decoder);
    if (!decoder)
        return error_no_memory(err);
    const struct driver *driver;
    if (driver_load(&driver, err) || loaderd_decoder_prepare(ordinal, err))
        return err->code;
    CUresult result = context_retain(&decoder->context, driver, ordinal) ?: context_enter(&decoder->context);
    if (result != CUDA_SUCCESS)
        return context_refuse(ordinal, result, err);
    int rc = objects_create(decoder, err);
    context_leave(&decoder->context, CUDA_SUCCESS);
    return rc;
}

static void objects_destroy(struct decoder *decoder) {
    const struct driver *driver = decoder->context.driver;
    if (decoder->staging)
        driver->cuMemFreeHost(decoder->staging);
    if (decoder->staged)
        driver->cuMemFree(decoder->staged);
    if (decoder->finished)
        driver->cuEventDestroy(decoder->finished);
    if (decoder->cu_stream)
        driver->cuStreamDestroy(decoder->cu_stream);
}

static void decoder_destroy(void *object) {
    struct decoder *decoder = object;
    if (!decoder)
        return;
    if (decoder->context.handle && context_enter(&decoder->context) == CUDA_SUCCESS) {
        objects_destroy(decoder);
        context_leave(&decoder->context, CUDA_SUCCESS);
    }
    context_release(&decoder->context);
    free(decoder);
}

/* Chooses the pixels to decode in one direction. */
static struct region_axis axis_plan(const struct proto_axis *axis, uint32_t side, uint32_t luma_blocks,
                                    bool bicubic, struct resize_axis *out) {
    uint64_t reach = (div_up(axis->length, axis->scaled) << bicubic) + MARGIN_PIXELS;
    uint64_t first = axis->start + (uint64_t)axis->skip * axis->length / axis->scaled;
    uint64_t end = axis->start + div_up(((uint64_t)axis->skip + axis->count) * axis->length, axis->scaled);
    first = (first - min_u64(first, reach)) / REGION_ALIGN_PIXELS * REGION_ALIGN_PIXELS;
    end = min_u64(round_up(end + reach, REGION_ALIGN_PIXELS), side);
    *out = (struct resize_axis){.start = (int)axis->start - (int)first,
                                .length = (int)axis->length,
                                .skip = (int)axis->skip,
                                .count = (int)axis->count,
                                .pad = (int)axis->pad,
                                .reversed = axis->reversed != 0,
                                .decoded = (int)(end - first),
                                .step = (float)((double)axis->length / axis->scaled)};
    uint64_t group_pixels = UINT64_C(8) * luma_blocks;
    return (struct region_axis){(unsigned)(first / group_pixels), (unsigned)div_up(end - first, group_pixels),
                                luma_blocks - 1};
}

static struct image_job job_plan(const struct decoder_job *job) {
    const struct proto_jpeg *jpeg = &job->jpeg;
    const struct proto_scan *scan = &jpeg->scan;
    struct image_job image = {.row = job->row_address,
                              .file_bytes = jpeg->bytes,
                              .marks = scan->marks,
                              .row_groups = (unsigned)div_up(scan->width, UINT64_C(8) * scan->luma_across),
                              .interval = scan->interval ?: UINT32_MAX,
                              .blocks = scan->luma_across * scan->luma_down + scan->components - 1,
                              .height = job->height,
                              .width = job->width,
                              .channels = job->channels,
                              .bicubic = jpeg->bicubic != 0};
    image.across = axis_plan(&jpeg->x, scan->width, scan->luma_across, image.bicubic, &image.x);
    image.down = axis_plan(&jpeg->y, scan->height, scan->luma_down, image.bicubic, &image.y);
    return image;
}

static uint64_t room_take(uint64_t *used_bytes, uint64_t bytes) {
    uint64_t offset_bytes = *used_bytes;
    *used_bytes += round_up(bytes, ALIGN_BYTES);
    return offset_bytes;
}

/* False if the round has no room for it. */
static bool round_add(const struct decoder *decoder, struct round *round, const struct decoder_job *job) {
    struct image_job image = job_plan(job);
    uint64_t rows = image.down.first + image.down.count, pixels = (uint64_t)image.x.decoded * image.y.decoded;
    uint64_t blocks = (uint64_t)image.across.count * image.down.count * image.blocks;
    uint64_t staged_bytes = round->staged_bytes, work_bytes = round->work_bytes,
             work = decoder->staged + STAGING_BYTES;
    image.file = decoder->staged + room_take(&staged_bytes, image.file_bytes);
    image.dcs = work + room_take(&work_bytes, sizeof(int16_t) * rows * image.row_groups * image.blocks);
    image.pixels = work + room_take(&work_bytes, max_u64(sizeof(int16_t) * blocks * PROTO_BLOCK_VALUES,
                                                         sizeof(uint32_t) * pixels));
    image.samples = work + room_take(&work_bytes, blocks * PROTO_BLOCK_VALUES);
    if (round->count == ROUND_IMAGES || staged_bytes > STAGING_BYTES || work_bytes > WORK_BYTES)
        return false;
    memcpy(decoder->staging + round->staged_bytes, job->file, image.file_bytes);
    ((struct image_job *)decoder->staging)[round->count++] = image;
    round->staged_bytes = staged_bytes;
    round->work_bytes = work_bytes;
    round->threads[STAGE_CLEAR] += blocks;
    round->threads[STAGE_CODES] +=
        UINT64_C(2) * image.marks; /* So that few threads have a second long turn. */
    round->threads[STAGE_DCS] += rows * job->jpeg.scan.components;
    round->threads[STAGE_BLOCKS] += blocks;
    round->threads[STAGE_COLOUR] += div_up(pixels, THREAD_ITEMS);
    round->threads[STAGE_RESIZE] += div_up((uint64_t)image.height * image.width, THREAD_ITEMS);
    return true;
}

static CUresult round_run(const struct decoder *decoder, const struct round *round) {
    const struct driver *driver = decoder->context.driver;
    CUstream cu_stream = decoder->cu_stream;
    CUresult result =
        driver->cuMemcpyHtoDAsync(decoder->staged, decoder->staging, round->staged_bytes, cu_stream);
    for (enum stage stage = 0; result == CUDA_SUCCESS && stage < STAGES; stage++)
        result = stage_launch(&decoder->context, decoder->stages[stage], decoder->staged, round->count,
                              div_up(round->threads[stage], round->count), cu_stream);
    CUresult waited =
        driver->cuEventRecord(decoder->finished, cu_stream) ?: driver->cuEventSynchronize(decoder->finished);
    if (waited != CUDA_SUCCESS)
        driver->cuStreamSynchronize(cu_stream);
    return result ?: waited;
}

static int decoder_run(void *object, const struct decoder_job *jobs, size_t count, struct error *err) {
    struct decoder *decoder = object;
    CUresult result = context_enter(&decoder->context);
    if (result != CUDA_SUCCESS)
        return context_refuse(decoder->context.ordinal, result, err);
    for (size_t done = 0; result == CUDA_SUCCESS && done < count;) {
        struct round round = {.staged_bytes = JOBS_BYTES};
        while (done < count && round_add(decoder, &round, &jobs[done]))
            done++;
        assert(round.count);
        result = round_run(decoder, &round);
    }
    result = context_leave(&decoder->context, result);
    return result == CUDA_SUCCESS ? 0 : context_refuse(decoder->context.ordinal, result, err);
}

const struct decoder_ops loaderd_decoder_ops = {
    .create = decoder_create, .destroy = decoder_destroy, .run = decoder_run};
