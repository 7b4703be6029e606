/* Everything that a stream's batches are made from and in. It is fixed once open, so any thread may read it.
 */
#pragma once

#include "daemon/stream/rings.h"
#include "daemon/stream/sampler.h"
#include "daemon/stream/state.h"

/* All zeros is empty. */
struct supply {
    struct spec spec;
    struct dataset *dataset;
    struct collator *collator;
    struct sampler *sampler;
    struct fingerprint fingerprint;
    struct step_plan plan;
    uint64_t epoch, position; /* Where the stream starts. */
    struct layout layout;
    struct rings rings;
};

/* What the consumer sent. */
struct open_request {
    struct proto_open open;
    const char *directory, *fingerprint, *spec;
    size_t spec_bytes;
    const struct proto_gpus *gpus; /* NULL until the consumer has listed them. */
};

/* May give SPEC_NEEDS_GPUS. Whatever the result, supply_close frees it. */
int supply_open(struct supply *supply, const struct open_request *request, struct open_context *context,
                struct error *err);

/* No task or transfer may be in flight. */
void supply_close(struct supply *supply);
