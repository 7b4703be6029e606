/* What libloaderd-decoder.so offers the Python package, which loads it on demand and finds NVRTC for it.
 * It is private to that package. Calls give 0 or a negative errno, and any thread may make them. */
#pragma once

#include "client/decoder.h"
#include "decoder/arguments.h"

struct CUstream_st;

/* Takes a handle from dlopen, which must stay open. It comes before all other calls. */
int loaderd_decoder_use_nvrtc(void *library, struct error *err);

extern const struct decoder_ops loaderd_decoder_ops;

/* The first compiles the kernels for a GPU, unless that has been done. The second queues one on a stream of
 * that GPU's primary context. */
int loaderd_decoder_prepare(int ordinal, struct error *err);
int loaderd_decoder_convert(int ordinal, const struct convert_job *job, struct CUstream_st *cu_stream,
                            struct error *err);
