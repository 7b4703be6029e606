/* Rings larger than their trays, whose tasks wait for the copies of earlier ones. */
#include <stdlib.h>

#include "tests/system/client_support.h"

enum {
    SAMPLES = 250,
    WIDE_BYTES = 50001,   /* On trays. */
    DIRECT_BYTES = 65540, /* On trays until its file is pinned. */
    MAX_ROWS = 240,
};

#define DATA                                                                                                 \
    "'data': {'label': 'label.npy', 'wide': 'wide.npy', 'image': 'image.npy', 'direct': 'direct.npy'}"

static struct process daemon_with_data(void) {
    data_write_small(SAMPLES);
    data_write("wide", "|u1", TEXT("%d", WIDE_BYTES), WIDE_BYTES, SAMPLES);
    data_write("direct", "|u1", TEXT("%d", DIRECT_BYTES), DIRECT_BYTES, SAMPLES);
    return daemon_start(NULL);
}

SCENARIO(trays, every_layout_is_right_through_seeks_and_a_change_of_route) {
    static const char *const layouts[] = {
        "'batch_size': 100, 'prefetch': 7, 'devices': ['cuda:0'], 'tail': 'pad'",
        "'batch_size': 90, 'prefetch': 19, 'devices': [['cuda:1', 'cuda:2'], 'cuda:3'], 'tail': 'uneven'",
        "'batch_size': 36, 'prefetch': 39, 'devices': ['cuda:0'], 'select': ['label', 'wide']",
    };
    struct process daemon = daemon_with_data();
    unsigned seed = scenario_seed();
    for (size_t i = 0; i < ARRAY_COUNT(layouts); i++) {
        loaderd_stream *stream = stream_open(TEXT(DATA ", 'shuffle': true, %s", layouts[i]));
        for (uint64_t epoch = 1; epoch < 8; epoch++) {
            REQUIRE_OK(loaderd_seek(stream, epoch, (uint64_t)rand_r(&seed) % SAMPLES));
            if (rand_r(&seed) % 2)
                stream_step(stream);
        }
        REQUIRE_OK(loaderd_seek(stream, 0, 0));
        epoch_check(stream);
        loaderd_close(stream);
    }
    daemon_stop(&daemon);
}

SCENARIO(trays, a_table_needs_far_less_host_memory_than_its_ring_holds) {
    enum {
        SLOTS = 12
    };
    struct process daemon = daemon_with_data();
    loaderd_stream *table = stream_open(
        TEXT(DATA ", 'select': ['wide', 'label'], 'max_rows': %d, 'prefetch': %d, 'devices': ['cuda:0']",
             MAX_ROWS, SLOTS - 1));
    REQUIRE(daemon_load().host_bytes < (uint64_t)SLOTS * MAX_ROWS * WIDE_BYTES / 2);
    unsigned seed = scenario_seed();
    int64_t ids[SLOTS][MAX_ROWS];
    size_t counts[SLOTS];
    for (size_t i = 0; i < SLOTS; i++) {
        counts[i] = i < 2 ? (1 - i) * MAX_ROWS : (size_t)rand_r(&seed) % MAX_ROWS;
        ids_draw(&seed, SAMPLES, ids[i], counts[i]);
        REQUIRE_OK(loaderd_gather(table, ids[i], counts[i], sizeof **ids));
    }
    for (size_t i = 0; i < SLOTS; i++) {
        loaderd_batch *batch = batch_acquire(table);
        batch_require(table, batch, ids[i], counts[i]);
        batch_release_fenced(batch);
    }
    loaderd_close(table);
    daemon_stop(&daemon);
}
