/* Arrays, ids and checks for the library's tests. */
#include "tests/system/client_support.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "proto/proto.h"

loaderd_array *array_from_images(uint64_t samples) {
    const int64_t shape[] = {(int64_t)samples, 5, 7, 3};
    loaderd_array *array;
    void *data;
    REQUIRE_OK(loaderd_array_create("uint8", ARRAY_COUNT(shape), shape, &array, &data));
    int fd = open("image.npy", O_RDONLY | O_CLOEXEC);
    off_t bytes = shape[0] * shape[1] * shape[2] * shape[3];
    REQUIRE_EQ(pread(fd, data, (size_t)bytes, lseek(fd, 0, SEEK_END) - bytes), bytes);
    REQUIRE_OK(close(fd));
    return array;
}

int array_try_open(const char *members, loaderd_array *array, loaderd_stream **stream) {
    loaderd_options options = {.size = sizeof options, .arrays = &array, .array_count = 1};
    return loaderd_open(TEXT("{\"data\": {\"image\": \"memory:0\"}, %s}", members), &options, stream);
}

void batch_require(const loaderd_stream *stream, const loaderd_batch *batch, const int64_t *samples,
                   size_t count) {
    REQUIRE_EQ(loaderd_batch_describe(batch)->valid_rows, count);
    int64_t *got = calloc(count + 1, sizeof *got);
    REQUIRE(got);
    batch_samples(stream, batch, got);
    REQUIRE(samples_equal(got, samples, count));
    free(got);
    batch_check(stream, batch);
}

void batch_release_fenced(loaderd_batch *batch) {
    REQUIRE_OK(loaderd_release(batch, (CUstream[PROTO_MAX_SHARDS]){0}));
}

void ids_draw(unsigned *seed, uint64_t samples, int64_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        ids[i] = (int64_t)((uint64_t)rand_r(seed) % samples);
}
