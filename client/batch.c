/* One batch: its description, its pointers, and the fences behind the consumer's work on it. */
#include <string.h>

#include "client/attachment.h"
#include "client/exchange.h"

static uint64_t valid_count(const uint8_t *valid, uint64_t rows) {
    if (!memchr(valid, 0, rows))
        return rows;
    uint64_t count = 0;
    for (uint64_t row = 0; row < rows; row++)
        count += valid[row] != 0;
    return count;
}

static bool slot_is_valid(const struct attachment *attachment, const struct proto_slot *slot) {
    const struct proto_opened *opened = &attachment->opened;
    for (uint32_t i = 0; i < opened->slice_count; i++)
        if (slot->slices[i].rows > opened->slice_rows ||
            slot->slices[i].first_row > attachment->slot_rows - slot->slices[i].rows)
            return false;
    if (opened->flags & PROTO_OPENED_TABLE)
        return true;
    return slot->epoch < UINT64_MAX && slot->position < opened->epoch_samples &&
           slot->global_valid_rows <= opened->epoch_samples - slot->position;
}

int batch_load(loaderd_batch *batch, struct error *err) {
    const struct attachment *attachment = batch->attachment;
    uint32_t slice_count = attachment->opened.slice_count;
    struct proto_slot *shared = attachment_slot(attachment, batch->slot);
    struct proto_slot slot;
    memcpy(&slot, shared, offsetof(struct proto_slot, slices) + slice_count * sizeof slot.slices[0]);
    if (!slot_is_valid(attachment, &slot))
        return exchange_invalid(err, "a batch that lies outside its slot or its epoch");

    batch->info = (loaderd_batch_info){.epoch = slot.epoch,
                                       .step = slot.step,
                                       .position = slot.position,
                                       .global_valid_rows = slot.global_valid_rows,
                                       .last = (slot.flags & PROTO_SLOT_LAST) != 0,
                                       .slot = batch->slot,
                                       .ring = attachment->number};
    const uint8_t *valid = proto_slot_valid(shared, attachment->slot_rows);
    uint64_t valid_rows[PROTO_MAX_SHARDS] = {0};
    for (uint32_t i = 0; i < slice_count; i++) {
        valid_rows[i] = valid_count(valid + slot.slices[i].first_row, slot.slices[i].rows);
        batch->info.valid_rows += valid_rows[i];
    }
    for (uint32_t i = 0; i < attachment->shard_count; i++) {
        loaderd_shard *shard = &batch->shards[i];
        const struct proto_slice *slice = &slot.slices[shard->slice];
        shard->rows = slice->rows;
        shard->valid_rows = valid_rows[shard->slice];
        shard->indices = proto_slot_indices(shared) + slice->first_row;
        shard->valid = valid + slice->first_row;
    }
    return 0;
}

static CUresult fence_record(const struct gpu_memory *gpu, CUevent fence, CUstream cu_stream) {
    CUresult result = gpu->driver->cuCtxPushCurrent(gpu->context);
    if (result != CUDA_SUCCESS)
        return result;
    /* A captured event would say nothing of when the graph runs, and querying it would end the capture. */
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    result = gpu->driver->cuStreamIsCapturing(cu_stream, &capture);
    if (result == CUDA_SUCCESS)
        result = capture == CU_STREAM_CAPTURE_STATUS_NONE ? gpu->driver->cuEventRecord(fence, cu_stream)
                                                          : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    return gpu_leave(gpu, result);
}

int batch_fence(loaderd_batch *batch, const CUstream *cu_streams, struct error *err) {
    int rc = 0;
    for (uint32_t i = 0; i < batch->attachment->shard_count; i++) {
        const struct attachment_shard *shard = &batch->attachment->shards[i];
        if (!shard->gpu)
            continue;
        CUresult result = fence_record(shard->gpu, shard->fences[batch->slot], cu_streams[i]);
        if (result == CUDA_SUCCESS) {
            batch->fenced_shards |= BIT(i);
            continue;
        }
        batch->unsure_shards |= BIT(i);
        rc = driver_error(err, result,
                          "cuda:%d: cannot order the release of shard %u behind its CUDA stream; give one of "
                          "that GPU's primary context that is not being captured, and open the stream again",
                          batch->shards[i].device, i);
    }
    return rc;
}

int batch_busy(loaderd_batch *batch, struct error *err) {
    FOR_EACH_BIT(i, batch->fenced_shards) {
        const struct attachment_shard *shard = &batch->attachment->shards[i];
        CUresult result = GPU_CALL(shard->gpu, cuEventQuery, shard->fences[batch->slot]);
        if (result == CUDA_ERROR_NOT_READY)
            return 1;
        batch->fenced_shards &= ~BIT(i);
        if (result != CUDA_SUCCESS) {
            batch->unsure_shards |= BIT(i);
            return driver_error(err, result,
                                "cuda:%d: this process's work on a released batch failed; look for the "
                                "faulty kernel with compute-sanitizer",
                                batch->shards[i].device);
        }
    }
    return 0;
}

const loaderd_batch_info *loaderd_batch_describe(const loaderd_batch *batch) {
    return batch ? &batch->info : NULL;
}

const loaderd_shard *loaderd_batch_shard(const loaderd_batch *batch, uint32_t shard) {
    return batch && shard < batch->attachment->shard_count ? &batch->shards[shard] : NULL;
}

void *loaderd_batch_data(const loaderd_batch *batch, uint32_t shard, uint32_t field) {
    if (!loaderd_batch_shard(batch, shard) || field >= batch->attachment->field_count)
        return NULL;
    const struct attachment *attachment = batch->attachment;
    const struct proto_shard *place = &attachment->shards[shard].place;
    return attachment->memories[place->memory].base + place->offset_bytes +
           batch->slot * place->stride_bytes + attachment->field_offsets_bytes[field];
}

struct CUevent_st *loaderd_batch_event(const loaderd_batch *batch, uint32_t shard) {
    return loaderd_batch_shard(batch, shard) ? batch->attachment->shards[shard].ready : NULL;
}
