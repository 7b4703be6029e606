/* Each gather that this processor can run, against memcpy. */
#include "daemon/collate/gather.h"

#include <criterion/criterion.h>
#include <string.h>

#include "daemon/order/random.h"

#define SPANS 24U
#define MAX_SPAN_BYTES 5000U

Test(gather, any_alignment_and_size_equals_memcpy_and_spares_the_gaps) {
    static uint8_t source[4 * MAX_SPAN_BYTES], got[SPANS * (MAX_SPAN_BYTES + 3)], wanted[sizeof(got)];
    for (size_t i = 0; i < sizeof(source); i++)
        source[i] = (uint8_t)random_at(0, i);
    for (gather_fn *const *gather = gather_supported(); *gather; gather++) {
        for (uint64_t seed = 1; seed <= 150; seed++) {
            static const uint64_t limits[] = {10, 400, MAX_SPAN_BYTES};
            struct span spans[SPANS];
            size_t count = seed % (SPANS + 1), at = 0;
            memset(got, 0xa5, sizeof(got));
            memset(wanted, 0xa5, sizeof(wanted));
            for (size_t i = 0; i < count; i++) {
                uint64_t key = random_at(seed, i), bytes = random_at(key, 0) % limits[random_at(key, 1) % 3];
                at += random_at(key, 2) % 3;
                spans[i] = (struct span){source + random_at(key, 3) % (sizeof(source) - bytes), got + at,
                                         bytes, NULL};
                memcpy(wanted + at, spans[i].from, bytes);
                at += bytes;
            }
            const struct file *_Atomic reading;
            (*gather)(spans, count, &reading);
            cr_assert_eq(memcmp(got, wanted, sizeof(got)), 0, "gather %td, seed %u",
                         gather - gather_supported(), (unsigned)seed);
        }
    }
}
