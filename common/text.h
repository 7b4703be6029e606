/* Keeps users' text harmless wherever it is shown. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Copies `in`, writing control characters, direction overrides and invalid UTF-8 as \xNN. Cuts between
 * characters where `out` is too small. Escaping twice changes nothing more. Returns `out`. */
char *text_escape(char *out, size_t out_bytes, const char *in);

/* A size for people, such as "1.5 GiB". The result lives until the end of the full expression. */
struct size_text {
    char text[24];
};
struct size_text text_size(uint64_t bytes);
