/* What a stream will deliver, and in which order. A plan takes no batch memory and no GPU, so it also answers
 * questions about a spec for which no stream is opened. It is fixed once made, so any thread may read it. */
#pragma once

#include "daemon/order/order.h"
#include "daemon/produce/producer.h"
#include "daemon/spec/state.h"
#include "daemon/store/manifest.h"
#include "daemon/stream/bad_runs.h"
#include "daemon/stream/bad_samples.h"

struct plan {
    struct spec spec;
    struct manifest *manifest; /* NULL unless the consumer keeps one. */
    struct remote *remote;     /* The open's, borrowed. May be NULL. */
    struct producer *producer;
    struct order *order;

    /* Set by plan_steps. */
    struct bad_samples *bad_samples; /* NULL unless they are replaced. */
    struct bad_runs *bad_runs;       /* Likewise. */
    struct fingerprint fingerprint;
    struct step_plan steps;
    uint64_t epoch, position; /* Where the stream starts. */
};

/* Given a plan that is all zeros but for its spec and manifest, opens the data. Whatever the result,
 * plan_clear frees it.
 */
int plan_open(struct plan *plan, const struct open_context *context, struct error *err);

/* Before plan_open, for a stream: lets the consumer's GPU decode, if it `decodes` and the spec suits that. */
void plan_allow_offload(struct plan *plan, bool decodes);

/* After it: refuses a field that needs a GPU's decoder and has none. */
int plan_check_offload(const struct plan *plan, struct error *err);

/* Where a consumer that has lost its daemon goes on. */
struct resume {
    const char *fingerprint;
    uint64_t epoch, position;
};

/* Cuts the order into steps, and finds where to start: at `resume` if that is not NULL, else at the spec's
 * state. */
int plan_steps(struct plan *plan, const struct resume *resume, struct error *err);

/* No task may be in flight. */
void plan_clear(struct plan *plan);
