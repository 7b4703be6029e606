#include "ctl/gpu.h"

#include <stdint.h>

int gpu_check(const struct gpu *gpu, CUresult result, const char *what, struct error *err) {
    return result == CUDA_SUCCESS ? 0 : driver_error(err, result, "cuda:%d: cannot %s", gpu->ordinal, what);
}

int gpu_use(const struct gpu *gpu, struct error *err) {
    return gpu_check(gpu, gpu->driver->cuCtxSetCurrent(gpu->context), "use its context", err);
}

int gpu_open(struct gpu *gpu, int ordinal, struct error *err) {
    gpu->ordinal = ordinal;
    CUcontext context = NULL;
    CUstream cu_stream = NULL;
    int rc = driver_load(&gpu->driver, err);
    if (rc == 0)
        rc = gpu_check(gpu, gpu->driver->cuDeviceGet(&gpu->device, ordinal), "be found", err);
    if (rc == 0)
        rc = gpu_check(gpu, gpu->driver->cuDevicePrimaryCtxRetain(&context, gpu->device), "make a context",
                       err);
    if (rc < 0)
        return rc;
    gpu->context = context;
    rc = gpu_use(gpu, err);
    if (rc == 0)
        rc = gpu_check(gpu, gpu->driver->cuStreamCreate(&cu_stream, CU_STREAM_NON_BLOCKING),
                       "make a CUDA stream", err);
    if (rc == 0)
        gpu->cu_stream = cu_stream;
    return rc;
}

void gpu_close(struct gpu *gpu) {
    if (!gpu->context)
        return;
    if (gpu->cu_stream && gpu->driver->cuCtxSetCurrent(gpu->context) == CUDA_SUCCESS) {
        gpu->driver->cuStreamSynchronize(gpu->cu_stream);
        gpu->driver->cuStreamDestroy(gpu->cu_stream);
    }
    gpu->driver->cuCtxSetCurrent(NULL);
    gpu->driver->cuDevicePrimaryCtxRelease(gpu->device);
    *gpu = (struct gpu){0};
}

int gpu_await(const struct gpu *gpu, CUevent event, struct error *err) {
    int rc = gpu_use(gpu, err);
    if (rc < 0)
        return rc;
    return gpu_check(gpu, gpu->driver->cuStreamWaitEvent(gpu->cu_stream, event, 0), "wait for a batch", err);
}

int gpu_read(const struct gpu *gpu, void *to, const void *from, size_t bytes, struct error *err) {
    int rc = gpu_use(gpu, err);
    if (rc < 0)
        return rc;
    CUresult result = gpu->driver->cuMemcpyDtoHAsync(to, (uintptr_t)from, bytes, gpu->cu_stream);
    if (result == CUDA_SUCCESS)
        result = gpu->driver->cuStreamSynchronize(gpu->cu_stream);
    return gpu_check(gpu, result, "read a batch back", err);
}
