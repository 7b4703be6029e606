/* Element types, under NumPy's names. Only the names cross the socket, so the numbers may change. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Identifier, name, bytes, and NumPy's kind letter (0 where .npy has none). */
#define DTYPES(X)                                                                                            \
    X(BOOL, "bool", 1, 'b')                                                                                  \
    X(UINT8, "uint8", 1, 'u')                                                                                \
    X(INT8, "int8", 1, 'i')                                                                                  \
    X(UINT16, "uint16", 2, 'u')                                                                              \
    X(INT16, "int16", 2, 'i')                                                                                \
    X(UINT32, "uint32", 4, 'u')                                                                              \
    X(INT32, "int32", 4, 'i')                                                                                \
    X(UINT64, "uint64", 8, 'u')                                                                              \
    X(INT64, "int64", 8, 'i')                                                                                \
    X(FLOAT16, "float16", 2, 'f')                                                                            \
    X(FLOAT32, "float32", 4, 'f')                                                                            \
    X(FLOAT64, "float64", 8, 'f')                                                                            \
    X(FLOAT128, "float128", 16, 'f')                                                                         \
    X(COMPLEX64, "complex64", 8, 'c')                                                                        \
    X(COMPLEX128, "complex128", 16, 'c')                                                                     \
    X(COMPLEX256, "complex256", 32, 'c')                                                                     \
    X(BFLOAT16, "bfloat16", 2, 0)                                                                            \
    X(FLOAT8_E4M3FN, "float8_e4m3fn", 1, 0)                                                                  \
    X(FLOAT8_E5M2, "float8_e5m2", 1, 0)

#define DTYPE_ENUM(id, name, bytes, kind) DTYPE_##id,
enum dtype {
    DTYPES(DTYPE_ENUM) DTYPE_COUNT
};
#undef DTYPE_ENUM

const char *dtype_name(enum dtype dtype);
uint32_t dtype_bytes(enum dtype dtype);
char dtype_kind(enum dtype dtype);
bool dtype_parse(const char *name, enum dtype *out);
