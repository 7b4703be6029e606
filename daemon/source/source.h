/* One source of a spec, opened: its files in order, each a part, all with the same fields. */
#pragma once

#include "daemon/source/format.h"

#define WHERE_BYTES 512U /* For a place in the spec, such as "data.image". */

struct source {
    struct part *parts; /* At least one, once open. */
    size_t part_count, capacity;
    uint64_t samples;
};

/* `source` starts as zeros, and source_close follows whatever the result. */
int source_open(struct source *source, const json_t *spec, const char *where,
                const struct open_context *context, struct error *err);
void source_close(struct source *source);
