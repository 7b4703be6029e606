/* One failure's code and message, written where the failure is found and passed up unchanged. */
#pragma once

#include <errno.h>

#define ERROR_TEXT_BYTES 2048

struct error {
    int code;                    /* A negative errno. */
    char text[ERROR_TEXT_BYTES]; /* One line of valid UTF-8 without control characters. */
};

void error_write(struct error *err, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Fills `err` and yields `code`. The message names the file or key, the cause and the remedy. It is
 * escaped as a whole, so users' text may be passed as it is, and so may `err->text`, to add to it. */
#define error_set(err, code, ...)                                                                            \
    __extension__({                                                                                          \
        int error_code_ = (code);                                                                            \
        error_write((err), error_code_, __VA_ARGS__);                                                        \
        error_code_;                                                                                         \
    })

#define error_no_memory(err) error_set(err, -ENOMEM, "out of memory; free some or raise the memory limit")
