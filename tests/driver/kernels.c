/* Runs loaderd's own kernels, compiled as C, one thread after another. Any machine code stands for them. */
#include <stdlib.h>

#include "tests/driver/internal.h"
#include "tests/driver/prelude.h"

#define DEVICE_POINTER(address, bytes)                                                                       \
    ((void *)device_resolve(address, bytes, true, &(struct object *){NULL}))

#include "decoder/jpeg.cu"

#include "decoder/convert.cu"
#include "decoder/resize.cu"

#define STAGE_ROW(stage, kernel) {#kernel, kernel},
static const struct kernel {
    const char *name;
    void (*stage)(unsigned long long jobs);
} KERNELS[] = {STAGE_KERNELS(STAGE_ROW){"convert", NULL}};

struct launch {
    const struct kernel *kernel;
    unsigned blocks_x, blocks_y;
    CUcontext context;
    union {
        unsigned long long jobs;
        struct convert_job job;
    };
};

static void launch_run(void *argument) {
    struct launch *launch = argument;
    CUcontext popped;
    cuCtxPushCurrent(launch->context);
    pthread_mutex_lock(&sim.lock);
    FOR_EACH_THREAD (launch->blocks_x, launch->blocks_y)
        launch->kernel->stage ? launch->kernel->stage(launch->jobs) : convert(launch->job);
    pthread_mutex_unlock(&sim.lock);
    cuCtxPopCurrent(&popped);
    free(launch);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the signature is NVIDIA's. */
CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jit_options, void **jit_values,
                           unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    CALL(CALL_PLAIN);
    (void)jit_options, (void)jit_values, (void)jit_count, (void)options, (void)values, (void)count;
    *library = (CUlibrary)&sim;
    return memcmp(code, "\177ELF", 4) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    CALL(CALL_PLAIN);
    (void)library;
    for (const struct kernel *each = KERNELS; each <= KERNELS + STAGES; each++) {
        *kernel = (CUkernel)each;
        if (strcmp(name, each->name) == 0)
            return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    CALL(CALL_IN_CONTEXT);
    *function = (CUfunction)kernel;
    return CUDA_SUCCESS;
}

static CUresult launch_check(unsigned blocks_x, unsigned blocks_y, unsigned threads) {
    CALL(CALL_IN_CONTEXT);
    return blocks_x && blocks_y && blocks_y <= UINT16_MAX && threads == BLOCK_THREADS
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    (void)blocks_z, (void)threads_y, (void)threads_z, (void)shared_bytes, (void)extra;
    struct launch *launch = allocate(sizeof *launch);
    *launch =
        (struct launch){.kernel = (const struct kernel *)kernel, .blocks_x = blocks_x, .blocks_y = blocks_y};
    memcpy(&launch->job, arguments[0], launch->kernel->stage ? sizeof launch->jobs : sizeof launch->job);
    CUresult result = launch_check(blocks_x, blocks_y, threads_x) ?: cuCtxGetCurrent(&launch->context) ?: cuLaunchHostFunc(stream, launch_run, launch);
    if (result != CUDA_SUCCESS)
        free(launch);
    return result;
}

/* NVRTC asks for the driver's cache of compiled code, and does without. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    (void)id;
    *table = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}
