/* Arrays in the consumer's memory, and rings that are kept for cached views. */
#include <unistd.h>

#include "tests/system/client_support.h"

#define SAMPLES 50
#define BATCHES "\"batch_size\": 8, \"shuffle\": true, \"prefetch\": 2"

SCENARIO(client_arrays, one_array_serves_several_streams_and_outlives_its_handle) {
    data_write_small(SAMPLES);
    struct process daemon = daemon_start(NULL);
    unsigned descriptors = usage_read(getpid()).descriptors;
    loaderd_array *array = array_from_images(SAMPLES);
    loaderd_stream *on_host, *split, *on_gpu;
    REQUIRE(array_try_open("\"batch_size\": 0", array, &on_host) < 0);
    REQUIRE_OK(array_try_open(BATCHES, array, &on_host));
    REQUIRE_EQ(mappings_count(getpid(), "loaderd-array"), 0);
    REQUIRE_OK(array_try_open(BATCHES ", \"devices\": [\"cpu\", \"cpu\"]", array, &split));
    loaderd_array_destroy(array);
    epoch_check(on_host);
    loaderd_close(on_host);
    epoch_check(split);
    loaderd_close(split);
    REQUIRE_EQ(usage_read(getpid()).descriptors, descriptors);

    array = array_from_images(SAMPLES);
    REQUIRE_OK(array_try_open(BATCHES ", \"devices\": [\"cuda:0\"]", array, &on_gpu));
    loaderd_array_destroy(array);
    epoch_check(on_gpu);
    loaderd_close(on_gpu);
    daemon_stop(&daemon);
}

SCENARIO(client_arrays, a_forked_child_does_not_prevent_sealing) {
    data_write_small(SAMPLES);
    struct process daemon = daemon_start(NULL);
    loaderd_array *array = array_from_images(SAMPLES);
    loaderd_stream *stream;
    int ends[2];
    REQUIRE_OK(pipe(ends));
    struct process child = {.pid = fork(), .channel = -1};
    REQUIRE(child.pid >= 0);
    if (child.pid == 0) {
        REQUIRE_EQ(array_try_open(BATCHES, array, &stream), -ECHILD);
        REQUIRE_EQ(read(ends[0], (char[1]){0}, 1), 1);
        loaderd_array_destroy(array);
        _exit(0);
    }
    REQUIRE_OK(array_try_open(BATCHES, array, &stream));
    REQUIRE_EQ(write(ends[1], "", 1), 1);
    process_finish(&child);
    epoch_check(stream);
    loaderd_close(stream);
    loaderd_array_destroy(array);
    daemon_stop(&daemon);
}

SCENARIO(client_arrays, impossible_arrays_are_refused) {
    loaderd_array *array;
    void *data;
    REQUIRE_EQ(loaderd_array_create("object", 1, &(int64_t){1}, &array, &data), -EINVAL);
    REQUIRE_TEXT(loaderd_error(), "\"object\"");
    REQUIRE_EQ(loaderd_array_create("int8", 0, NULL, &array, &data), -EINVAL);
    REQUIRE_EQ(loaderd_array_create("int8", 34, (int64_t[34]){0}, &array, &data), -EINVAL);
    REQUIRE_EQ(loaderd_array_create("int8", 2, (int64_t[]){1, -1}, &array, &data), -EINVAL);
    REQUIRE_EQ(loaderd_array_create("int64", 2, (int64_t[]){1L << 31, 1L << 31}, &array, &data), -EINVAL);
    REQUIRE(!array);
    loaderd_stream *stream;
    REQUIRE_EQ(array_try_open(BATCHES, NULL, &stream), -EINVAL);
}

SCENARIO(client_arrays, a_kept_ring_stays_mapped_and_holds_no_slot) {
    data_write_small(SAMPLES);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SMALL_DATA ", 'batch_size': 8, 'prefetch': 1");
    loaderd_batch *batch = batch_acquire(stream);
    loaderd_ring *ring = loaderd_ring_keep(batch);
    const int64_t *view = loaderd_batch_data(batch, 0, 1);
    uint32_t slot = loaderd_batch_describe(batch)->slot;
    loaderd_batch *other = batch_acquire(stream);
    batch_check_and_release(stream, batch);

    batch = batch_acquire(stream);
    batch_check_and_release(stream, other);
    REQUIRE(loaderd_batch_describe(batch)->slot == slot && loaderd_batch_data(batch, 0, 1) == view);
    int64_t label = *view;
    loaderd_close(stream);
    batch_release_fenced(batch);
    REQUIRE_EQ(*view, label);
    REQUIRE(mappings_count(getpid(), "memfd:loaderd") > 0);
    loaderd_ring_drop(ring, 0);
    REQUIRE_EQ(mappings_count(getpid(), "memfd:loaderd"), 0);
    daemon_stop(&daemon);
}
