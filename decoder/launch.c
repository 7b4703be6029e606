#include "decoder/launch.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util.h"
#include "decoder/exports.h"
#include "decoder/nvrtc.h"

__asm__(".pushsection .rodata\n"
        "kernels_source:\n"
        ".incbin \"proto/jpeg.h\"\n"
        ".incbin \"decoder/arguments.h\"\n"
        ".incbin \"decoder/prelude.cu\"\n"
        ".incbin \"decoder/jpeg.cu\"\n"
        ".incbin \"decoder/resize.cu\"\n"
        ".incbin \"decoder/convert.cu\"\n"
        ".byte 0\n"
        ".popsection");
extern const char kernels_source[] __attribute__((visibility("hidden")));

/* They belong to no context, so they last as long as the process and keep no GPU in use. */
struct kernels {
    CUkernel stages[STAGES], convert;
};

#define STAGE_NAME(stage, kernel) #kernel,
static const char *const STAGE_NAMES[] = {STAGE_KERNELS(STAGE_NAME)};

static pthread_mutex_t prepare_lock = PTHREAD_MUTEX_INITIALIZER;
static struct kernels kernels[PROTO_MAX_GPUS]; /* By ordinal. Under prepare_lock until set, then only read. */

static int compile_refuse(void *program, const char *target, struct error *err) {
    size_t bytes = 0;
    char *log = nvrtc.nvrtcGetProgramLogSize(program, &bytes) == 0 ? calloc(bytes + 1, 1) : NULL;
    if (log)
        nvrtc.nvrtcGetProgramLog(program, log);
    error_write(err, -ENODEV, "NVRTC cannot compile with %s (%.500s); install one that knows this GPU",
                target, log ?: "");
    free(log);
    return -ENODEV;
}

/* To machine code, since a driver refuses PTX from a newer NVRTC. The caller frees it. */
static int kernels_compile(int major, int minor, char **cubin, struct error *err) {
    char target[48];
    (void)snprintf(target, sizeof target, "--gpu-architecture=sm_%d%d", major, minor);
    void *program;
    if (nvrtc.nvrtcCreateProgram(&program, kernels_source, "loaderd.cu", 0, NULL, NULL))
        return error_no_memory(err);
    size_t bytes = 0;
    int rc = 0;
    if (nvrtc.nvrtcCompileProgram(program, 1, (const char *[]){target}) ||
        nvrtc.nvrtcGetCUBINSize(program, &bytes))
        rc = compile_refuse(program, target, err);
    else if (!(*cubin = malloc(bytes)) || nvrtc.nvrtcGetCUBIN(program, *cubin))
        rc = error_no_memory(err);
    nvrtc.nvrtcDestroyProgram(&program);
    return rc;
}

static int kernels_load(const struct driver *driver, int ordinal, struct error *err) {
    CUdevice device;
    int major, minor;
    CUresult result =
        driver->cuDeviceGet(&device, ordinal)
            ?: driver->cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
            ?: driver->cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    if (result != CUDA_SUCCESS)
        return driver_error(err, result, "cuda:%d: cannot tell its kind; check that nvidia-smi works",
                            ordinal);
    char *cubin = NULL;
    int rc = kernels_compile(major, minor, &cubin, err);
    CUlibrary library;
    struct kernels loaded;
    if (rc == 0)
        result = driver->cuLibraryLoadData(&library, cubin, NULL, NULL, 0, NULL, NULL, 0)
                     ?: driver->cuLibraryGetKernel(&loaded.convert, library, "convert");
    for (unsigned i = 0; rc == 0 && result == CUDA_SUCCESS && i < STAGES; i++)
        result = driver->cuLibraryGetKernel(&loaded.stages[i], library, STAGE_NAMES[i]);
    free(cubin);
    if (result != CUDA_SUCCESS)
        return driver_error(
            err, result, "cuda:%d: cannot load kernels; use an NVRTC of the driver's CUDA version", ordinal);
    if (rc == 0)
        kernels[ordinal] = loaded;
    return rc;
}

int loaderd_decoder_prepare(int ordinal, struct error *err) {
    const struct driver *driver;
    int rc = driver_load(&driver, err);
    if (rc < 0)
        return rc;
    if (!driver->cuLibraryLoadData || !driver->cuLibraryGetKernel || !driver->cuKernelGetFunction)
        return error_set(err, -ENODEV,
                         "the NVIDIA driver is too old for loaderd's kernels; install 525 or later");
    assert(ordinal >= 0 && ordinal < (int)PROTO_MAX_GPUS);
    pthread_mutex_lock(&prepare_lock);
    if (!kernels[ordinal].convert)
        rc = kernels_load(driver, ordinal, err);
    pthread_mutex_unlock(&prepare_lock);
    return rc;
}

static CUresult launch(const struct context *context, CUfunction kernel, uint64_t threads, uint32_t rows,
                       const void *argument, CUstream cu_stream) {
    return context->driver->cuLaunchKernel(kernel, (unsigned)div_up(threads, BLOCK_THREADS), rows, 1,
                                           BLOCK_THREADS, 1, 1, 0, cu_stream, (void *[]){(void *)argument},
                                           NULL);
}

CUresult stages_load(const struct context *context, CUfunction stages[STAGES]) {
    CUresult result = CUDA_SUCCESS;
    for (unsigned i = 0; result == CUDA_SUCCESS && i < STAGES; i++)
        result = context->driver->cuKernelGetFunction(&stages[i], kernels[context->ordinal].stages[i]);
    return result;
}

CUresult stage_launch(const struct context *context, CUfunction stage, uint64_t jobs, uint32_t count,
                      uint64_t threads, CUstream cu_stream) {
    return launch(context, stage, threads, count, &jobs, cu_stream);
}

int loaderd_decoder_convert(int ordinal, const struct convert_job *job, CUstream cu_stream,
                            struct error *err) {
    const struct driver *driver;
    int rc = driver_load(&driver, err);
    if (rc < 0)
        return rc;
    struct context context = {0};
    uint64_t threads = div_up(job->elements, CONVERT_THREAD_ELEMENTS);
    CUresult result = context_retain(&context, driver, ordinal) ?: context_enter(&context);
    if (result == CUDA_SUCCESS)
        result = context_leave(
            &context, launch(&context, (CUfunction)kernels[ordinal].convert, threads, 1, job, cu_stream));
    context_release(&context);
    if (result != CUDA_SUCCESS)
        return driver_error(
            err, result, "cuda:%d: cannot convert a batch; look for an earlier fault on that GPU", ordinal);
    return 0;
}
