/* The CUDA driver, loaded at run time so that one binary serves machines with and without a GPU. */
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "common/error.h"

/* CUDA is lost to this process: every later call fails too. */
#define DRIVER_FATAL (-ENOTRECOVERABLE)

/* Newer drivers still serve 12.8's form of this call, so one signature covers them all. */
#if CUDA_VERSION >= 12080
#define DRIVER_BATCH_SYMBOLS(X) X(cuMemcpyBatchAsync, 12080, OPTIONAL)
#else
#define DRIVER_BATCH_SYMBOLS(X)
#endif

#define DRIVER_SYMBOLS(X)                                                                                    \
    X(cuInit, 2000, REQUIRED)                                                                                \
    X(cuDriverGetVersion, 2020, REQUIRED)                                                                    \
    X(cuGetErrorName, 6000, REQUIRED)                                                                        \
    X(cuDeviceGet, 2000, REQUIRED)                                                                           \
    X(cuDeviceGetCount, 2000, REQUIRED)                                                                      \
    X(cuDeviceGetName, 2000, REQUIRED)                                                                       \
    X(cuDeviceGetPCIBusId, 4010, REQUIRED)                                                                   \
    X(cuDeviceGetUuid, 11040, REQUIRED)                                                                      \
    X(cuDeviceGetAttribute, 2000, REQUIRED)                                                                  \
    X(cuDeviceTotalMem, 3020, REQUIRED)                                                                      \
    X(cuDevicePrimaryCtxRetain, 7000, REQUIRED)                                                              \
    X(cuDevicePrimaryCtxRelease, 11000, REQUIRED)                                                            \
    X(cuCtxPushCurrent, 4000, REQUIRED)                                                                      \
    X(cuCtxPopCurrent, 4000, REQUIRED)                                                                       \
    X(cuCtxSetCurrent, 4000, REQUIRED)                                                                       \
    X(cuCtxSynchronize, 2000, REQUIRED)                                                                      \
    X(cuMemGetInfo, 3020, REQUIRED)                                                                          \
    X(cuMemAlloc, 3020, REQUIRED)                                                                            \
    X(cuMemFree, 3020, REQUIRED)                                                                             \
    X(cuMemHostAlloc, 2020, REQUIRED)                                                                        \
    X(cuMemFreeHost, 2000, REQUIRED)                                                                         \
    X(cuMemHostRegister, 6050, REQUIRED)                                                                     \
    X(cuMemHostUnregister, 4000, REQUIRED)                                                                   \
    X(cuMemGetAllocationGranularity, 10020, REQUIRED)                                                        \
    X(cuMemCreate, 10020, REQUIRED)                                                                          \
    X(cuMemRelease, 10020, REQUIRED)                                                                         \
    X(cuMemExportToShareableHandle, 10020, REQUIRED)                                                         \
    X(cuMemImportFromShareableHandle, 10020, REQUIRED)                                                       \
    X(cuMemAddressReserve, 10020, REQUIRED)                                                                  \
    X(cuMemAddressFree, 10020, REQUIRED)                                                                     \
    X(cuMemMap, 10020, REQUIRED)                                                                             \
    X(cuMemUnmap, 10020, REQUIRED)                                                                           \
    X(cuMemSetAccess, 10020, REQUIRED)                                                                       \
    X(cuMemcpyHtoDAsync, 3020, REQUIRED)                                                                     \
    X(cuMemcpyDtoHAsync, 3020, REQUIRED)                                                                     \
    X(cuStreamCreate, 2000, REQUIRED)                                                                        \
    X(cuStreamDestroy, 4000, REQUIRED)                                                                       \
    X(cuStreamSynchronize, 2000, REQUIRED)                                                                   \
    X(cuStreamIsCapturing, 10000, REQUIRED)                                                                  \
    X(cuStreamCreateWithPriority, 5050, OPTIONAL)                                                            \
    X(cuLibraryLoadData, 12000, OPTIONAL)                                                                    \
    X(cuKernelGetFunction, 12000, OPTIONAL)                                                                  \
    X(cuLibraryGetKernel, 12000, OPTIONAL)                                                                   \
    X(cuLaunchKernel, 4000, OPTIONAL)                                                                        \
    X(cuEventCreate, 2000, REQUIRED)                                                                         \
    X(cuEventDestroy, 4000, REQUIRED)                                                                        \
    X(cuEventRecord, 2000, REQUIRED)                                                                         \
    X(cuEventQuery, 2000, REQUIRED)                                                                          \
    X(cuEventSynchronize, 2000, REQUIRED)                                                                    \
    X(cuThreadExchangeStreamCaptureMode, 10010, REQUIRED)                                                    \
    DRIVER_BATCH_SYMBOLS(X)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator. */
#define DRIVER_POINTER(name, version, need) PFN_##name##_v##version name;

struct driver {
    DRIVER_SYMBOLS(DRIVER_POINTER) /* Written once at load, then only read. Optional ones may be NULL. */
};

/* Opens and initialises the driver, which makes no context. Any thread. After a failure, -ENODEV as a
 * rule, the next call tries again. */
int driver_load(const struct driver **out, struct error *err);

/* Writes "MESSAGE (CUDA_ERROR_NAME)" and returns the nearest errno: -ENOMEM, -ENODEV, -EBUSY, -ENOTSUP,
 * -EPERM, -EINVAL, DRIVER_FATAL for a sticky error, else -EIO. */
int driver_error(struct error *err, CUresult result, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
