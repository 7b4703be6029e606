/* Cuts an epoch's positions into steps, and a step among ranks and their slices. */
#include "daemon/order/steps.h"

#include "common/util.h"

uint64_t steps_count(const struct step_plan *plan) {
    if (plan->tail == TAIL_DROP)
        return plan->epoch_samples / plan->global_rows;
    return div_up(plan->epoch_samples, plan->global_rows);
}

static bool step_starts_at(const struct step_plan *plan, uint64_t position) {
    uint64_t least = plan->tail == TAIL_DROP ? plan->global_rows : 1;
    return position <= plan->epoch_samples && plan->epoch_samples - position >= least;
}

struct step step_at(const struct step_plan *plan, uint64_t epoch, uint64_t position) {
    if (!step_starts_at(plan, position)) {
        epoch++;
        position = 0;
    }
    uint64_t samples = min_u64(plan->global_rows, plan->epoch_samples - position);
    return (struct step){
        .epoch = epoch,
        .number = div_up(position, plan->global_rows),
        .position = position,
        .samples = samples,
        .last = !step_starts_at(plan, position + samples),
    };
}

/* Part `part` of `whole`, where the lower parts take the odd samples. */
static struct step_slice share_out(struct step_slice whole, uint32_t parts, uint32_t part) {
    uint64_t each = whole.samples / parts, odd = whole.samples % parts;
    return (struct step_slice){
        .first = whole.first + part * each + min_u64(part, odd),
        .samples = each + (part < odd),
    };
}

struct step_slice step_slice(const struct step_plan *plan, const struct step *step, uint32_t slice) {
    struct step_slice of_rank =
        share_out((struct step_slice){.samples = step->samples}, plan->world, plan->rank);
    struct step_slice out = share_out(of_rank, plan->slices, slice);
    uint64_t all_slices = (uint64_t)plan->world * plan->slices;
    if (plan->tail == TAIL_UNEVEN)
        out.rows = out.samples;
    else
        out.rows = div_up(plan->tail == TAIL_PAD ? plan->global_rows : step->samples, all_slices);
    return out;
}
