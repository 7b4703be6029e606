/* Memory is shared, refused in time when there is too little, and always given back. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/system/consumer.h"

enum {
    RANKS = 8,
    SHARED_SAMPLES = 128,
    SHARED_ROW_BYTES = SANITIZED ? 4096 : 131072,
    SHARED_EPOCHS = 20
};

/* Marks in the file "seen" which samples it got in each epoch, and pauses after the first and the last. */
ROLE(rank_of_eight) {
    /* The first epoch must use every slot: a simulated GPU's memory becomes resident when it is written. */
    loaderd_stream *stream = stream_open(
        TEXT("'data': {'wide': 'wide.npy'}, 'batch_size': 4, 'prefetch': 2, 'shuffle': true, 'rank': %s, "
             "'world': %d, 'devices': ['cuda:%s']",
             argument, RANKS, argument));
    int seen = open("seen", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(seen >= 0);
    for (int64_t epoch = 0; epoch < SHARED_EPOCHS; epoch++) {
        int64_t samples[SHARED_SAMPLES];
        REQUIRE_EQ(epoch_read(stream, samples), SHARED_SAMPLES / RANKS);
        for (int i = 0; i < SHARED_SAMPLES / RANKS; i++)
            REQUIRE_EQ(pwrite(seen, "x", 1, epoch * SHARED_SAMPLES + samples[i]), 1);
        if (epoch == 0 || epoch == SHARED_EPOCHS - 1)
            role_pause();
    }
    REQUIRE_EQ(mappings_count(getpid(), "wide.npy"), 0);
    close(seen);
    loaderd_close(stream);
}

/* Measures the daemon's own memory while every rank is paused. */
static uint64_t ranks_measure(const struct process *ranks, pid_t daemon) {
    for (int i = 0; i < RANKS; i++)
        process_await_pause(&ranks[i]);
    REQUIRE_EQ(daemon_load().streams, RANKS);
    REQUIRE_EQ(mappings_count(daemon, "wide.npy"), 1);
    uint64_t bytes = memory_bytes(daemon);
    for (int i = 0; i < RANKS; i++)
        process_resume(&ranks[i]);
    return bytes;
}

SCENARIO(memory, eight_ranks_share_one_mapping_and_do_not_grow) {
    data_write("wide", "|u1", TEXT("%d", SHARED_ROW_BYTES), SHARED_ROW_BYTES, SHARED_SAMPLES);
    struct process daemon = daemon_start(NULL), ranks[RANKS];
    for (int i = 0; i < RANKS; i++)
        ranks[i] = role_start("rank_of_eight", TEXT("%d", i));
    uint64_t first_bytes = ranks_measure(ranks, daemon.pid);
    uint64_t last_bytes = ranks_measure(ranks, daemon.pid);
    for (int i = 0; i < RANKS; i++)
        process_finish(&ranks[i]);
    memory_require_level(first_bytes, last_bytes);

    char *seen = file_read("seen");
    REQUIRE_EQ(strspn(seen, "x"), SHARED_EPOCHS * SHARED_SAMPLES);
    free(seen);
    daemon_stop(&daemon);
}

SCENARIO(memory, empty_fields_and_empty_shards_work) {
    data_write_small(9);
    data_write("nothing", "<f4", "3, 0", 0, 9);
    struct process daemon = daemon_start(NULL);
    const char *spec = "'data': {'nothing': 'nothing.npy', 'image': 'image.npy'}, 'batch_size': 8, "
                       "'tail': 'uneven', 'devices': ['cuda:0', 'cuda:1', 'cpu', 'cuda:3']";
    loaderd_stream *stream = stream_open(spec);
    loaderd_stream *no_bytes = stream_open(TEXT("%s, 'select': ['nothing']", spec));
    REQUIRE_EQ(loaderd_stream_field(no_bytes, 0)->row_bytes, 0);
    epoch_check(no_bytes);
    epoch_check(stream);

    stream_step(stream);
    loaderd_batch *tail = batch_acquire(stream);
    for (uint32_t shard = 0; shard < 4; shard++)
        REQUIRE_EQ(loaderd_batch_shard(tail, shard)->rows, shard == 0);
    batch_check_and_release(stream, tail);
    loaderd_close(no_bytes);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

static bool stream_notes_pinning(void) {
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SMALL_DATA ", 'batch_size': 8, 'devices': ['cuda:1', 'cuda:2']");
    epoch_check(stream);
    bool noted = daemon_stream_has_note(loaderd_stream_describe(stream)->id, "pin");
    loaderd_close(stream);
    daemon_stop(&daemon);
    return noted;
}

SCENARIO(memory, a_stream_that_cannot_pin_works_and_says_why) {
    gpu_skip_if_real("pinning that fails");
    data_write_small(100);
    REQUIRE(!stream_notes_pinning());
    REQUIRE_OK(setenv("LOADERD_SIM_PIN_LIMIT", "0", 1));
    REQUIRE(stream_notes_pinning());
}

enum {
    CHURNERS = 3,
    CHURN_ROUNDS = 4
};

/* Two slots of 32 rows. */
#define GREEDY_SPEC "'data': {'wide': 'wide.npy'}, 'batch_size': 32, 'prefetch': 1, 'devices': "

struct churner {
    int gpu;
    atomic_uint rounds; /* These two order nothing. */
    atomic_bool stop;
    pthread_t thread;
};

static void *churner_run(void *argument) {
    struct churner *churner = argument;
    const char *spec = TEXT(SMALL_DATA ", 'batch_size': 8, 'devices': ['cuda:%d', 'cuda:%d']", churner->gpu,
                            (churner->gpu + 1) % CHURNERS);
    while (!churner->stop) {
        loaderd_stream *stream = stream_open(spec);
        stream_step(stream);
        loaderd_close(stream);
        churner->rounds++;
    }
    return NULL;
}

/* GPUs 0 to 2 have streams opening and closing, while GPU 3 keeps refusing `spec` and serves `steady`. */
static void refusals_run(const char *spec, loaderd_stream *steady) {
    struct daemon_load load = daemon_load();
    struct churner churners[CHURNERS] = {0};
    for (int i = 0; i < CHURNERS; i++) {
        churners[i].gpu = i;
        REQUIRE_OK(pthread_create(&churners[i].thread, NULL, churner_run, &churners[i]));
    }
    for (int i = 0; i < CHURNERS; i++) {
        for (unsigned goal = churners[i].rounds + CHURN_ROUNDS; churners[i].rounds < goal;) {
            loaderd_stream *refused;
            REQUIRE_EQ(stream_try_open(spec, &refused), -ENOMEM);
            REQUIRE_TEXT(loaderd_error(),
                         gpu_is_real() ? "GPU-" : "GPU-51515151-5151-5151-5151-515151515103");
            REQUIRE_TEXT(loaderd_error(), "prefetch");
            stream_step(steady);
        }
    }
    for (int i = 0; i < CHURNERS; i++) {
        churners[i].stop = true;
        REQUIRE_OK(pthread_join(churners[i].thread, NULL));
    }
    daemon_await_load(load);
}

static loaderd_stream *steady_open(void) {
    return stream_open(SMALL_DATA ", 'batch_size': 8, 'shuffle': true, 'devices': ['cuda:3']");
}

SCENARIO(memory, a_full_gpu_fails_one_open_while_others_come_and_go) {
    gpu_skip_if_real("filling a GPU that no other test uses");
    REQUIRE_OK(setenv("LOADERD_SIM_MEMORY", TEXT("%llu", (unsigned long long)(256 * MIB)), 1));
    data_write_small(100);
    data_write("wide", "|u1", "131072", 128 * KIB, 32);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *steady = steady_open();

    size_t free_bytes, total_bytes;
    CUdeviceptr model;
    gpu_enter(3);
    CU(cuMemGetInfo(&free_bytes, &total_bytes));
    CU(cuMemAlloc(&model, free_bytes - 2 * MIB));
    /* GPU 0 has room for its half, which must be given back. */
    const char *spec = GREEDY_SPEC "['cuda:0', 'cuda:3']";
    refusals_run(spec, steady);
    CU(cuMemFree(model));
    gpu_leave(3);

    loaderd_stream *fits = stream_open(spec);
    epoch_check(fits);
    loaderd_close(fits);
    loaderd_close(steady);
    daemon_stop(&daemon);
}

SCENARIO(memory, the_device_budget_fails_one_open_while_others_come_and_go) {
    data_write_small(100);
    data_write("wide", "|u1", "2097152", 2 * MIB, 2);
    struct process daemon = daemon_start("\"device_budget_bytes\": 125829120");
    loaderd_stream *steady = steady_open();
    refusals_run(GREEDY_SPEC "['cuda:3']", steady);
    loaderd_close(steady);
    daemon_stop(&daemon);
}

SCENARIO(memory, batches_beyond_the_host_budget_are_refused_at_open) {
    data_write("wide", "|u1", "1048576", MIB, 32);
    struct process daemon = daemon_start("\"host_budget_bytes\": 16777216");
    loaderd_stream *stream;
    REQUIRE_EQ(stream_try_open(GREEDY_SPEC "['cpu']", &stream), -ENOMEM);
    REQUIRE_TEXT(loaderd_error(), "64");
    REQUIRE_TEXT(loaderd_error(), "16");
    stream = stream_open("'data': {'wide': 'wide.npy'}, 'batch_size': 4, 'prefetch': 1");
    epoch_check(stream);
    loaderd_close(stream);
    daemon_await_idle();
    daemon_stop(&daemon);
}

SCENARIO(memory, five_hundred_streams_leave_nothing_behind) {
    data_write_small(20);
    struct process daemon = daemon_start(NULL);
    const char *specs[] = {SMALL_DATA ", 'batch_size': 4, 'devices': ['cuda:1']",
                           SMALL_DATA ", 'batch_size': 4"};
    loaderd_stream *first = stream_open(specs[0]);
    epoch_check(first);
    struct daemon_load load = daemon_load();
    struct usage ours = usage_read(getpid()), theirs = usage_read(daemon.pid);
    for (int round = 0; round < 500; round++) {
        loaderd_stream *stream = stream_open(specs[round % 10 != 0]);
        if (round % 3)
            stream_step(stream);
        loaderd_close(stream);
    }
    daemon_await_load(load);
    /* A few may be made on first need; one a stream would be hundreds. */
    ours.descriptors += 4, ours.threads += 4, ours.mappings += 4;
    theirs.descriptors += 4, theirs.threads += 4, theirs.mappings += 4;
    usage_await_level(getpid(), ours);
    usage_await_level(daemon.pid, theirs);
    loaderd_close(first);
    daemon_stop(&daemon);
}

SCENARIO(memory, a_thousand_abandoned_epochs_leave_nothing_behind) {
    data_write_small(40);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream =
        stream_open(SMALL_DATA ", 'batch_size': 4, 'prefetch': 2, 'shuffle': true, 'devices': ['cuda:1']");
    epoch_check(stream);
    struct daemon_load load = daemon_load();
    struct usage ours = usage_read(getpid()), theirs = usage_read(daemon.pid);
    uint64_t bytes = memory_bytes(daemon.pid);
    for (uint64_t epoch = 1; epoch <= 1000; epoch++) {
        REQUIRE_OK(loaderd_seek(stream, epoch, 0));
        loaderd_batch *batch = batch_acquire(stream);
        REQUIRE(loaderd_batch_describe(batch)->epoch == epoch && loaderd_batch_describe(batch)->step == 0);
        if (epoch % 20 == 0)
            batch_check(stream, batch);
        REQUIRE_OK(loaderd_release(batch, NULL));
    }
    memory_require_level(bytes, memory_bytes(daemon.pid));
    daemon_await_load(load);
    usage_await_level(getpid(), ours);
    usage_await_level(daemon.pid, theirs);
    loaderd_close(stream);
    daemon_stop(&daemon);
}
