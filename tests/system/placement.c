/* Rows reach the GPUs that were asked for, and no other GPU or thread is disturbed. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/system/consumer.h"

enum {
    LARGE_SAMPLES = 10,
    LARGE_BATCH = 4,
    LARGE_KEPT = 8,
    LARGE_REOPENS = SANITIZED ? 3 : 12
};

#define LARGE_ORDER LARGE_DATA ", 'shuffle': true, 'seed': 7"

/* Takes a few steps, or none, and leaves while the daemon still collates and copies. */
static void large_leave_early(const char *spec, unsigned steps, const int64_t *order) {
    loaderd_stream *stream = stream_open(spec);
    for (size_t step = 0; step < steps; step++) {
        int64_t samples[LARGE_BATCH];
        loaderd_batch *batch = batch_acquire(stream);
        REQUIRE_EQ(batch_samples(stream, batch, samples), LARGE_BATCH);
        REQUIRE(samples_equal(samples, order + step * LARGE_BATCH, LARGE_BATCH));
        for (int shard = 0; shard < 4; shard++)
            REQUIRE_EQ(loaderd_batch_shard(batch, (uint32_t)shard)->device, gpu_ordinal(shard));
        batch_check_and_release(stream, batch);
    }
    loaderd_close(stream);
}

static void large_run(const char *devices, uint64_t shard_rows) {
    data_write_large(LARGE_SAMPLES);
    struct process daemon = daemon_start(NULL);
    int64_t order[LARGE_SAMPLES], samples[LARGE_SAMPLES];
    loaderd_stream *stream = stream_open(LARGE_ORDER ", 'select': ['mask'], 'batch_size': 1");
    REQUIRE_EQ(epoch_read(stream, order), LARGE_SAMPLES);
    loaderd_close(stream);

    gpu_enter(0); /* As a trainer does, so that a real context is made only once. */
    const char *spec = TEXT(LARGE_ORDER ", 'batch_size': %d, 'tail': 'drop', 'prefetch': 1, 'devices': %s",
                            LARGE_BATCH, devices);
    stream = stream_open(spec);
    REQUIRE_EQ(loaderd_stream_describe(stream)->shard_count, 4);
    REQUIRE_EQ(loaderd_stream_describe(stream)->shard_rows, shard_rows);
    REQUIRE_EQ(epoch_read(stream, samples), LARGE_KEPT);
    REQUIRE(samples_equal(samples, order, LARGE_KEPT));
    struct usage ours = usage_read(getpid()), theirs = usage_read(daemon.pid);
    loaderd_close(stream);

    for (unsigned round = 0; round < LARGE_REOPENS; round++)
        large_leave_early(spec, round % 2, order);
    daemon_await_idle();
    usage_await_level(getpid(), ours);
    usage_await_level(daemon.pid, theirs);
    gpu_leave(0);
    daemon_stop(&daemon);
}

SCENARIO(placement, large_samples_split_over_four_gpus_survive_reopening) {
    large_run("['cuda:0', 'cuda:1', 'cuda:2', 'cuda:3']", LARGE_BATCH / 4);
}

SCENARIO(placement, large_samples_replicated_on_four_gpus_survive_reopening) {
    large_run("[['cuda:0', 'cuda:1', 'cuda:2', 'cuda:3']]", LARGE_BATCH);
}

static void *epoch_check_without_context(void *stream) {
    epoch_check(stream);
    REQUIRE(!gpu_current());
    return NULL;
}

/* The consumer sees the GPUs in `visible` and asks for `device`, its `ordinal`, the machine's `gpu`. */
static void only_gpu_run(const char *visible, const char *device, int ordinal, unsigned gpu) {
    gpu_skip_if_real("a node of eight GPUs");
    data_write_small(50);
    struct process daemon = daemon_start(NULL);
    if (visible)
        REQUIRE_OK(setenv("CUDA_VISIBLE_DEVICES", visible, 1));
    loaderd_stream *stream = stream_open(TEXT(SMALL_DATA ", 'batch_size': 8, 'devices': ['%s']", device));
    REQUIRE(!gpu_current());

    pthread_t thread;
    REQUIRE_OK(pthread_create(&thread, NULL, epoch_check_without_context, stream));
    REQUIRE_OK(pthread_join(thread, NULL));
    loaderd_batch *batch = batch_acquire(stream);
    REQUIRE_EQ(loaderd_batch_shard(batch, 0)->device, ordinal);
    REQUIRE_OK(loaderd_release(batch, (CUstream[]){NULL}));
    loaderd_close(stream);

    daemon_stop(&daemon);
    REQUIRE_EQ(gpus_ever_used(getpid()), 1U << gpu);
    REQUIRE_EQ(gpus_ever_used(daemon.pid), 1U << gpu);
}

SCENARIO(placement, only_the_second_gpu_gains_a_context) {
    only_gpu_run(NULL, "cuda:1", 1, 1);
}

SCENARIO(placement, only_the_last_gpu_gains_a_context) {
    only_gpu_run(NULL, "cuda:7", 7, 7);
}

SCENARIO(placement, ordinals_follow_the_consumers_visible_devices) {
    only_gpu_run("6,3,0", "cuda:1", 1, 3);
}

SCENARIO(placement, a_uuid_names_its_gpu_under_any_numbering) {
    only_gpu_run("6,3,5", "GPU-51515151-5151-5151-5151-515151515105", 2, 5);
}

SCENARIO(placement, a_host_stream_loads_no_driver) {
    data_write_small(50);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SMALL_DATA ", 'batch_size': 8");
    epoch_check(stream);
    REQUIRE_EQ(mappings_count(getpid(), "libcuda.so"), 0);
    REQUIRE_EQ(daemon_load().gpus, 0);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

SCENARIO(placement, host_and_gpu_shards_mix_in_one_stream) {
    data_write_small(100);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SMALL_DATA ", 'batch_size': 9, 'shuffle': true, "
                                                    "'devices': ['cpu', ['cuda:2', 'cpu'], 'cuda:1']");
    epoch_check(stream);
    const int devices[] = {LOADERD_DEVICE_CPU, gpu_ordinal(2), LOADERD_DEVICE_CPU, gpu_ordinal(1)};
    const uint32_t slices[] = {0, 1, 1, 2};
    loaderd_batch *batch = batch_acquire(stream);
    for (uint32_t i = 0; i < ARRAY_COUNT(devices); i++) {
        const loaderd_shard *shard = loaderd_batch_shard(batch, i);
        REQUIRE(shard->device == devices[i] && shard->slice == slices[i] && shard->rows == 3);
    }
    REQUIRE_OK(loaderd_release(batch, (CUstream[ARRAY_COUNT(devices)]){NULL}));
    epoch_read(stream, (int64_t[100]){0});
    loaderd_close(stream);
    daemon_stop(&daemon);
}

enum {
    THREADS = 4,
    THREAD_ROUNDS = 25,
    THREAD_BATCH = 6,
    THREAD_SAMPLES = 600
};

struct relay {
    loaderd_stream *stream;
    pthread_barrier_t barrier;
    /* Each is its thread's before the barrier, and the next thread's after it. */
    loaderd_batch *batches[THREADS];
    uint8_t seen[THREAD_SAMPLES]; /* Each is written by the thread that got the sample. */
};

struct runner {
    struct relay *relay;
    int number;
    pthread_t thread;
};

#define KEEPS_CONTEXT(context, call) ((void)(call), REQUIRE(gpu_current() == (context)))

static void relay_round(struct relay *relay, int number, CUcontext context) {
    KEEPS_CONTEXT(context, relay->batches[number] = batch_acquire(relay->stream));
    pthread_barrier_wait(&relay->barrier);
    loaderd_batch *batch = relay->batches[(number + 1) % THREADS];
    int64_t samples[THREAD_BATCH];
    REQUIRE_EQ(batch_samples(relay->stream, batch, samples), THREAD_BATCH);
    for (int row = 0; row < THREAD_BATCH; row++)
        relay->seen[samples[row]]++;
    char state[LOADERD_STATE_BYTES];
    KEEPS_CONTEXT(context, batch_check(relay->stream, batch));
    KEEPS_CONTEXT(context, REQUIRE_OK(loaderd_state(relay->stream, state, sizeof state)));
    KEEPS_CONTEXT(context, REQUIRE_OK(loaderd_release(batch, (CUstream[]){NULL, NULL})));
    pthread_barrier_wait(&relay->barrier);
}

/* Thread 0 has no context. The others have one of the stream's GPUs, or a GPU that it does not use. */
static void *runner_run(void *argument) {
    const struct runner *runner = argument;
    int device = gpu_ordinal(runner->number);
    CUcontext context = runner->number ? gpu_enter(device) : NULL;
    for (int round = 0; round < THREAD_ROUNDS; round++)
        relay_round(runner->relay, runner->number, context);

    loaderd_stream *own;
    KEEPS_CONTEXT(context, own = stream_open(SMALL_DATA ", 'batch_size': 4, 'devices': ['cuda:2']"));
    KEEPS_CONTEXT(context, REQUIRE_OK(loaderd_seek(own, 1, 4)));
    loaderd_batch *batch = batch_acquire(own);
    KEEPS_CONTEXT(context, loaderd_close(own));
    KEEPS_CONTEXT(context, REQUIRE_OK(loaderd_release(batch, NULL)));
    if (context)
        gpu_leave(device);
    return NULL;
}

SCENARIO(placement, threads_pass_batches_and_keep_their_contexts) {
    data_write_small(THREAD_SAMPLES);
    struct process daemon = daemon_start(NULL);
    struct relay relay = {.stream =
                              stream_open(TEXT(SMALL_DATA ", 'batch_size': %d, 'prefetch': %d, "
                                                          "'shuffle': true, 'devices': ['cuda:1', 'cuda:2']",
                                               THREAD_BATCH, THREADS))};
    REQUIRE_OK(pthread_barrier_init(&relay.barrier, NULL, THREADS));
    struct runner runners[THREADS];
    for (int i = 0; i < THREADS; i++) {
        runners[i] = (struct runner){.relay = &relay, .number = i};
        REQUIRE_OK(pthread_create(&runners[i].thread, NULL, runner_run, &runners[i]));
    }
    for (int i = 0; i < THREADS; i++)
        REQUIRE_OK(pthread_join(runners[i].thread, NULL));
    for (int sample = 0; sample < THREAD_SAMPLES; sample++)
        REQUIRE_EQ(relay.seen[sample], 1);
    pthread_barrier_destroy(&relay.barrier);
    loaderd_close(relay.stream);
    daemon_stop(&daemon);
}
