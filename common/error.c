#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/text.h"

void error_write(struct error *err, int code, const char *format, ...) {
    char raw[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    err->code = code;
    text_escape(err->text, sizeof err->text, raw);
}
