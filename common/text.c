#include "common/text.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static bool is_printable(uint32_t point) {
    bool control = point < 0x20 || (point >= 0x7f && point < 0xa0);
    bool layout = (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
    bool surrogate = point >= 0xd800 && point <= 0xdfff;
    return !control && !layout && !surrogate && point <= 0x10ffff;
}

/* The length of the printable character at `in`, or 0. */
static size_t printable_bytes(const unsigned char *in) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (in[0] < 0x80)
        return is_printable(in[0]);
    if (in[0] < 0xc0 || in[0] >= 0xf8)
        return 0;
    size_t length = in[0] < 0xe0 ? 2 : in[0] < 0xf0 ? 3 : 4;
    uint32_t point = in[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((in[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (in[i] & 0x3f);
    }
    return point >= least[length] && is_printable(point) ? length : 0;
}

char *text_escape(char *out, size_t out_bytes, const char *in) {
    const unsigned char *next = (const unsigned char *)in;
    size_t used = 0;
    while (*next) {
        size_t length = printable_bytes(next);
        if (used + (length ? length : 4) >= out_bytes)
            break;
        if (length) {
            memcpy(out + used, next, length);
            used += length;
            next += length;
        } else {
            used += (size_t)snprintf(out + used, 5, "\\x%02x", *next++);
        }
    }
    out[used] = '\0';
    return out;
}

struct size_text text_size(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    struct size_text out;
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return out;
}
