/* Compiles the kernels for a GPU, once in a process, and launches them. */
#pragma once

#include "common/gpu/context.h"
#include "decoder/arguments.h"

/* After loaderd_decoder_prepare, with the context current. The driver would otherwise take a kernel's memory
 * at its first launch, when the trainer may have left none. */
CUresult stages_load(const struct context *context, CUfunction stages[STAGES]);

/* `jobs` is the device address of so many of image_job. Each gets about so many threads, and any number gives
 * the same result. */
CUresult stage_launch(const struct context *context, CUfunction stage, uint64_t jobs, uint32_t count,
                      uint64_t threads, CUstream cu_stream);
