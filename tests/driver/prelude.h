/* What decoder/prelude.cu takes from CUDA, for running the kernels as C. DEVICE_POINTER is the includer's. */
#pragma once

#include <math.h>
#include <string.h>

#include "decoder/arguments.h"
#include "proto/jpeg.h"

#define KERNEL static
#define HELPER static inline
#define UNROLLED

static _Thread_local struct { unsigned x, y; } gridDim, blockIdx, threadIdx;

#define FOR_EACH_THREAD(blocks_x, blocks_y)                                                                  \
    for (gridDim.x = (blocks_x), blockIdx.y = 0; blockIdx.y < (blocks_y); blockIdx.y++)                      \
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)                                           \
            for (threadIdx.x = 0; threadIdx.x < BLOCK_THREADS; threadIdx.x++)

static inline unsigned short float16_from(float value) {
    unsigned short sign = signbit(value) ? 0x8000 : 0;
    int exponent = value == 0 || ilogbf(value) < -14 ? -14 : ilogbf(value);
    int bits = (exponent + 14) * 1024 + (int)rintf(ldexpf(fabsf(value), 10 - exponent));
    return sign | (bits < 0x7c00 ? bits : 0x7c00);
}
