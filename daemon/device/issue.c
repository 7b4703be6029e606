/* Cuts copies where pinned pieces end, and hands them to the driver singly or in lists. */
#include "daemon/device/issue.h"

#include <assert.h>

#define LIST_MIN_COPIES 8 /* Below this, single calls cost no more. */
#define LIST_MAX_COPIES 512

struct copy_list {
    size_t count;
    CUdeviceptr to[LIST_MAX_COPIES], from[LIST_MAX_COPIES];
    size_t bytes[LIST_MAX_COPIES];
};

static CUresult list_issue(struct copy_list *list, const struct driver *driver, CUstream cu_stream) {
    size_t count = list->count;
    list->count = 0;
#if CUDA_VERSION >= 12080
    if (count >= LIST_MIN_COPIES && driver->cuMemcpyBatchAsync) {
        CUmemcpyAttributes attributes = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                         .flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
        size_t first = 0;
        size_t failed;
        return driver->cuMemcpyBatchAsync(list->to, list->from, list->bytes, count, &attributes, &first, 1,
                                          &failed, cu_stream);
    }
#endif
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < count && result == CUDA_SUCCESS; i++) {
        const void *from = (const void *)(uintptr_t)list->from[i]; /* NOLINT(performance-no-int-to-ptr) */
        result = driver->cuMemcpyHtoDAsync(list->to[i], from, list->bytes[i], cu_stream);
    }
    return result;
}

CUresult transfer_issue(const struct transfer *transfer, CUstream cu_stream, uint64_t *bytes) {
    const struct device_ring *ring = transfer->ring;
    const struct driver *driver = gpu_of(ring->device)->driver;
    struct copy_list list; /* Too large to clear for every transfer. */
    list.count = 0;
    for (size_t i = 0; i < transfer->copy_count; i++) {
        const struct copy *copy = &transfer->copies[i];
        assert(copy->bytes <= ring->export.bytes && copy->to_bytes <= ring->export.bytes - copy->bytes);
        for (uint64_t done_bytes = 0; done_bytes < copy->bytes;) {
            CUresult result =
                list.count < LIST_MAX_COPIES ? CUDA_SUCCESS : list_issue(&list, driver, cu_stream);
            if (result != CUDA_SUCCESS)
                return result;
            uintptr_t from = (uintptr_t)copy->from + done_bytes;
            list.from[list.count] = from;
            list.to[list.count] = ring->address + copy->to_bytes + done_bytes;
            list.bytes[list.count] = pin_piece_bytes(from, copy->bytes - done_bytes);
            done_bytes += list.bytes[list.count++];
        }
        *bytes += copy->bytes;
    }
    return list_issue(&list, driver, cu_stream);
}
