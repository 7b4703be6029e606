#include "decoder/nvrtc.h"

#include <dlfcn.h>

#include "decoder/exports.h"

struct nvrtc nvrtc;

#define FIND(name, ...)                                                                                      \
    if (!(nvrtc.name = dlsym(library, #name)))                                                               \
        missing = #name;

int loaderd_decoder_use_nvrtc(void *library, struct error *err) {
    const char *missing = NULL;
    NVRTC_FUNCTIONS(FIND)
    return missing ? error_set(err, -ENODEV, "NVRTC lacks %s; install that of CUDA 12 or 13", missing) : 0;
}
