/* Consumers of every kind at work, while their daemon is killed at random moments. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/system/client_support.h"

enum {
    SAMPLES = 101,
    EPOCHS = 3,
    ROWS = 8,
    SLOTS = 4, /* One more than "prefetch". */
    MOST_HELD = 2,
    LONGEST_LIFE_US = 8000,
};

#define ORDER "\"shuffle\": true, \"seed\": 5, \"batch_size\": 8, \"prefetch\": 3"
#define TWO_GPUS "'devices': ['cuda:0', 'cuda:1']"

static int64_t unbroken[EPOCHS][SAMPLES]; /* Written before the consumers start. */
static atomic_bool finished;              /* Stored by the killer, loaded by the consumers. */

struct consumer {
    loaderd_stream *stream;
    void *(*run)(void *);
    pthread_t thread;
    unsigned seed;
    loaderd_batch *held[MOST_HELD];
    uint32_t last_ring;
    atomic_uint batches; /* Increments pair with the killer's loads. */
};

/* Keeps the batch in place of an earlier one, which must have come through all that happened meanwhile. */
static void consumer_hold(struct consumer *consumer, loaderd_batch *batch) {
    loaderd_batch **place = &consumer->held[rand_r(&consumer->seed) % MOST_HELD];
    if (*place) {
        batch_check(consumer->stream, *place);
        batch_release_fenced(*place);
    }
    *place = batch;
    consumer->last_ring = loaderd_batch_describe(batch)->ring;
    consumer->batches++;
}

static void *consumer_read(void *argument) {
    struct consumer *consumer = argument;
    uint64_t epoch = 0, position = 0;
    while (!finished) {
        if (epoch == EPOCHS || rand_r(&consumer->seed) % 16 == 0) {
            epoch = (uint64_t)rand_r(&consumer->seed) % EPOCHS;
            position = (uint64_t)rand_r(&consumer->seed) % SAMPLES;
            REQUIRE_OK(loaderd_seek(consumer->stream, epoch, position));
        }
        loaderd_batch *batch = batch_acquire(consumer->stream);
        uint64_t rows = min_u64(ROWS, SAMPLES - position);
        batch_require(consumer->stream, batch, &unbroken[epoch][position], rows);
        consumer_hold(consumer, batch);
        position += rows;
        if (position == SAMPLES) {
            REQUIRE_EQ(loaderd_acquire(consumer->stream, DEADLINE_MS, &batch), -ENODATA);
            epoch++;
            position = 0;
        }
    }
    return NULL;
}

static void *consumer_gather(void *argument) {
    struct consumer *consumer = argument;
    int64_t ids[SLOTS - MOST_HELD][ROWS];
    size_t counts[ARRAY_COUNT(ids)];
    while (!finished) {
        for (size_t i = 0; i < ARRAY_COUNT(ids); i++) {
            counts[i] = (size_t)rand_r(&consumer->seed) % (ROWS + 1);
            ids_draw(&consumer->seed, SAMPLES, ids[i], counts[i]);
            REQUIRE_OK(loaderd_gather(consumer->stream, ids[i], counts[i], sizeof ids[i][0]));
        }
        for (size_t i = 0; i < ARRAY_COUNT(ids); i++) {
            loaderd_batch *batch = batch_acquire(consumer->stream);
            batch_require(consumer->stream, batch, ids[i], counts[i]);
            consumer_hold(consumer, batch);
        }
    }
    return NULL;
}

/* Waits until each has taken more batches than an earlier daemon can have left it. */
static void consumers_await_progress(struct consumer *consumers, size_t count) {
    for (size_t i = 0; i < count; i++) {
        unsigned before = consumers[i].batches;
        AWAIT(consumers[i].batches > before + SLOTS + 1);
    }
}

static void consumer_finish(struct consumer *consumer, unsigned least_rings) {
    REQUIRE_OK(pthread_join(consumer->thread, NULL));
    REQUIRE(consumer->last_ring >= least_rings);
    for (size_t i = 0; i < MOST_HELD; i++)
        batch_check_and_release(consumer->stream, consumer->held[i]);
    loaderd_close(consumer->stream);
}

SCENARIO(client_kills, the_sequence_equals_an_unbroken_run) {
    unsigned seed = scenario_seed(), kills = scenario_is_full() ? 200 : 20;
    data_write_small(SAMPLES);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SMALL_DATA ", " ORDER);
    for (size_t epoch = 0; epoch < EPOCHS; epoch++)
        REQUIRE_EQ(epoch_read(stream, unbroken[epoch]), SAMPLES);
    loaderd_close(stream);

    loaderd_array *array = array_from_images(SAMPLES);
    REQUIRE_OK(array_try_open(ORDER, array, &stream));
    loaderd_array_destroy(array);
    struct consumer consumers[] = {
        {.run = consumer_read, .stream = stream},
        {.run = consumer_read, .stream = stream_open(SMALL_DATA ", " ORDER)},
        {.run = consumer_read, .stream = stream_open(SMALL_DATA ", " ORDER ", " TWO_GPUS)},
        {.run = consumer_gather, .stream = stream_open(SMALL_DATA ", 'max_rows': 8, 'prefetch': 3")},
        {.run = consumer_gather,
         .stream = stream_open(SMALL_DATA ", 'max_rows': 8, 'prefetch': 3, 'devices': ['cuda:1']")}};
    for (size_t i = 0; i < ARRAY_COUNT(consumers); i++) {
        consumers[i].seed = (unsigned)rand_r(&seed);
        REQUIRE_OK(pthread_create(&consumers[i].thread, NULL, consumers[i].run, &consumers[i]));
    }
    /* Every second kill comes at about the time of the reconnects. */
    for (unsigned kill = 0; kill < kills; kill++) {
        if (kill % 2 == 0)
            consumers_await_progress(consumers, ARRAY_COUNT(consumers));
        usleep((unsigned)rand_r(&seed) % LONGEST_LIFE_US);
        process_kill(&daemon);
        daemon = daemon_start(NULL);
    }
    consumers_await_progress(consumers, ARRAY_COUNT(consumers));
    finished = true;
    for (size_t i = 0; i < ARRAY_COUNT(consumers); i++)
        consumer_finish(&consumers[i], kills / 2);
    AWAIT(mappings_count(getpid(), "memfd:loaderd") == 0);
    daemon_stop(&daemon);
}
