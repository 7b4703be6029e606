/* Versions, symbol look-up and the names of errors. */
#include <string.h>

#include "tests/driver/internal.h"

#include "common/gpu/driver.h"

#if CUDA_VERSION >= 12080
#define SIM_BATCH_SYMBOLS(X) X(cuMemcpyBatchAsync, 12080)
#else
#define SIM_BATCH_SYMBOLS(X)
#endif

/* Like a real driver, it never loses a function: releases ask for some that today's code may not. */
#define SIM_SYMBOLS(X)                                                                                       \
    X(cuInit, 2000)                                                                                          \
    X(cuDriverGetVersion, 2020)                                                                              \
    X(cuGetErrorName, 6000)                                                                                  \
    X(cuDeviceGet, 2000)                                                                                     \
    X(cuDeviceGetCount, 2000)                                                                                \
    X(cuDeviceGetName, 2000)                                                                                 \
    X(cuDeviceGetPCIBusId, 4010)                                                                             \
    X(cuDeviceGetUuid, 11040)                                                                                \
    X(cuDeviceGetAttribute, 2000)                                                                            \
    X(cuDeviceTotalMem, 3020)                                                                                \
    X(cuDevicePrimaryCtxRetain, 7000)                                                                        \
    X(cuDevicePrimaryCtxRelease, 11000)                                                                      \
    X(cuCtxPushCurrent, 4000)                                                                                \
    X(cuCtxPopCurrent, 4000)                                                                                 \
    X(cuCtxGetCurrent, 4000)                                                                                 \
    X(cuCtxSetCurrent, 4000)                                                                                 \
    X(cuCtxSynchronize, 2000)                                                                                \
    X(cuMemGetInfo, 3020)                                                                                    \
    X(cuMemAlloc, 3020)                                                                                      \
    X(cuMemFree, 3020)                                                                                       \
    X(cuMemHostAlloc, 2020)                                                                                  \
    X(cuMemFreeHost, 2000)                                                                                   \
    X(cuMemHostRegister, 6050)                                                                               \
    X(cuMemHostUnregister, 4000)                                                                             \
    X(cuMemGetAllocationGranularity, 10020)                                                                  \
    X(cuMemCreate, 10020)                                                                                    \
    X(cuMemRelease, 10020)                                                                                   \
    X(cuMemExportToShareableHandle, 10020)                                                                   \
    X(cuMemImportFromShareableHandle, 10020)                                                                 \
    X(cuMemAddressReserve, 10020)                                                                            \
    X(cuMemAddressFree, 10020)                                                                               \
    X(cuMemMap, 10020)                                                                                       \
    X(cuMemUnmap, 10020)                                                                                     \
    X(cuMemSetAccess, 10020)                                                                                 \
    X(cuMemcpyHtoDAsync, 3020)                                                                               \
    X(cuMemcpyDtoHAsync, 3020)                                                                               \
    X(cuMemcpyDtoDAsync, 3020)                                                                               \
    X(cuStreamCreate, 2000)                                                                                  \
    X(cuStreamCreateWithPriority, 5050)                                                                      \
    X(cuLibraryLoadData, 12000)                                                                              \
    X(cuKernelGetFunction, 12000)                                                                            \
    X(cuLibraryGetKernel, 12000)                                                                             \
    X(cuLaunchKernel, 4000)                                                                                  \
    X(cuStreamDestroy, 4000)                                                                                 \
    X(cuStreamSynchronize, 2000)                                                                             \
    X(cuStreamWaitEvent, 3020)                                                                               \
    X(cuStreamIsCapturing, 10000)                                                                            \
    X(cuStreamBeginCapture, 10010)                                                                           \
    X(cuStreamEndCapture, 10000)                                                                             \
    X(cuLaunchHostFunc, 10000)                                                                               \
    X(cuEventCreate, 2000)                                                                                   \
    X(cuEventDestroy, 4000)                                                                                  \
    X(cuEventRecord, 2000)                                                                                   \
    X(cuEventQuery, 2000)                                                                                    \
    X(cuEventSynchronize, 2000)                                                                              \
    X(cuThreadExchangeStreamCaptureMode, 10010)                                                              \
    SIM_BATCH_SYMBOLS(X)

/* The compound literal makes the compiler check each function against the typedef that callers use. */
#define SYMBOL_ROW(name, version) {#name, version, (void *)(PFN_##name##_v##version){name}},

static int driver_version(void) {
    return (int)setting("LOADERD_SIM_VERSION", 13000);
}

CUresult cuDriverGetVersion(int *version) {
    *version = driver_version();
    return CUDA_SUCCESS;
}

#undef cuGetProcAddress
EXPORTED CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags);

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    const struct {
        const char *name;
        int version;
        void *function;
    } symbols[] = {SIM_SYMBOLS(SYMBOL_ROW)};

    if (version > driver_version() || flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
        return CUDA_ERROR_INVALID_VALUE;
    *function = NULL;
    for (size_t i = 0; i < ARRAY_COUNT(symbols); i++)
        if (strcmp(symbols[i].name, name) == 0 && version >= symbols[i].version)
            *function = symbols[i].function;
    return CUDA_SUCCESS;
}

#define NAME_ROW(result)                                                                                     \
    { result, #result }

CUresult cuGetErrorName(CUresult result, const char **name) {
    static const struct {
        CUresult result;
        const char *name;
    } names[] = {
        NAME_ROW(CUDA_SUCCESS),
        NAME_ROW(CUDA_ERROR_INVALID_VALUE),
        NAME_ROW(CUDA_ERROR_OUT_OF_MEMORY),
        NAME_ROW(CUDA_ERROR_NOT_INITIALIZED),
        NAME_ROW(CUDA_ERROR_DEVICE_UNAVAILABLE),
        NAME_ROW(CUDA_ERROR_NO_DEVICE),
        NAME_ROW(CUDA_ERROR_INVALID_DEVICE),
        NAME_ROW(CUDA_ERROR_INVALID_CONTEXT),
        NAME_ROW(CUDA_ERROR_OPERATING_SYSTEM),
        NAME_ROW(CUDA_ERROR_NOT_READY),
        NAME_ROW(CUDA_ERROR_ILLEGAL_ADDRESS),
        NAME_ROW(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED),
        NAME_ROW(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED),
        NAME_ROW(CUDA_ERROR_NOT_SUPPORTED),
        NAME_ROW(CUDA_ERROR_UNKNOWN),
    };
    *name = NULL;
    for (size_t i = 0; i < ARRAY_COUNT(names); i++)
        if (names[i].result == result)
            *name = names[i].name;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
