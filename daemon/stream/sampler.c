/* Says which sample stands at each position of each epoch: the shuffle over the spec's subset. */
#include "daemon/stream/sampler.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/order/random.h"
#include "daemon/order/shuffle.h"
#include "daemon/stream/subset.h"

/* Fixed at create. */
struct sampler {
    struct subset *subset;
    uint64_t seed;
    bool shuffle;
};

int sampler_create(const struct spec *spec, const struct dataset *dataset, const struct open_context *context,
                   struct sampler **out, struct error *err) {
    struct sampler *sampler = malloc(sizeof(*sampler));
    if (!sampler)
        return error_no_memory(err);
    *sampler = (struct sampler){.seed = spec->seed, .shuffle = spec->shuffle};
    int rc = subset_create(spec->subset, "subset", dataset_samples(dataset), context, &sampler->subset, err);
    if (rc < 0) {
        sampler_destroy(sampler);
        return rc;
    }
    *out = sampler;
    return 0;
}

void sampler_destroy(struct sampler *sampler) {
    if (!sampler)
        return;
    subset_destroy(sampler->subset);
    free(sampler);
}

uint64_t sampler_epoch_samples(const struct sampler *sampler) {
    return subset_size(sampler->subset);
}

uint64_t sampler_fingerprint(const struct sampler *sampler) {
    return subset_fingerprint(sampler->subset);
}

int sampler_draw(struct sampler *sampler, struct collate_scratch *scratch, uint64_t epoch,
                 const uint64_t *positions, uint64_t count, uint64_t *indices, uint64_t *keys,
                 struct error *err) {
    assert(count <= COLLATE_MAX_ROWS);
    uint64_t places[COLLATE_MAX_ROWS];
    if (sampler->shuffle) {
        struct shuffle shuffle = shuffle_make(subset_size(sampler->subset),
                                              random_epoch_key(sampler->seed, RANDOM_SHUFFLE, epoch));
        shuffle_apply(&shuffle, positions, count, places);
    } else {
        memcpy(places, positions, count * sizeof(*places));
    }
    uint64_t rows_key = random_epoch_key(sampler->seed, RANDOM_ROWS, epoch);
    for (uint64_t i = 0; i < count; i++)
        keys[i] = random_at(rows_key, positions[i]);
    return subset_read(sampler->subset, scratch, places, count, indices, err);
}
