#include "common/dtype.h"

#include <string.h>

#define DTYPE_ROW(id, name, bytes, kind) {name, bytes, kind},
static const struct {
    const char *name;
    uint32_t bytes;
    char kind;
} table[] = {DTYPES(DTYPE_ROW)};

const char *dtype_name(enum dtype dtype) {
    return table[dtype].name;
}

uint32_t dtype_bytes(enum dtype dtype) {
    return table[dtype].bytes;
}

char dtype_kind(enum dtype dtype) {
    return table[dtype].kind;
}

bool dtype_parse(const char *name, enum dtype *out) {
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        if (strcmp(table[dtype].name, name) == 0) {
            *out = (enum dtype)dtype;
            return true;
        }
    }
    return false;
}
