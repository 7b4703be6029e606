/* The few functions of NVRTC that are used, as CUDA 12 and 13 have them. Each returns 0 for success. */
#pragma once

#include <stddef.h>

#define NVRTC_FUNCTIONS(X)                                                                                   \
    X(nvrtcCreateProgram, void **program, const char *source, const char *name, int header_count,            \
      const char *const *headers, const char *const *header_names)                                           \
    X(nvrtcDestroyProgram, void **program)                                                                   \
    X(nvrtcCompileProgram, void *program, int option_count, const char *const *options)                      \
    X(nvrtcGetProgramLogSize, void *program, size_t *bytes)                                                  \
    X(nvrtcGetProgramLog, void *program, char *log)                                                          \
    X(nvrtcGetCUBINSize, void *program, size_t *bytes)                                                       \
    X(nvrtcGetCUBIN, void *program, char *cubin)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator. */
#define NVRTC_POINTER(name, ...) int (*name)(__VA_ARGS__);

/* Written once, by loaderd_decoder_use_nvrtc. */
extern struct nvrtc { NVRTC_FUNCTIONS(NVRTC_POINTER) } nvrtc;
