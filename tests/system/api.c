/* What loaderd.h promises of acquiring, holding and polling batches. */
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

#include "tests/system/consumer.h"

SCENARIO(api, a_stream_and_its_batches_describe_themselves) {
    data_write_small(21);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream =
        stream_open(SMALL_DATA ", 'batch_size': 4, 'rank': 1, 'world': 2, 'prefetch': 2");
    const loaderd_stream_info *info = loaderd_stream_describe(stream);
    REQUIRE(info->samples == 21 && info->epoch_samples == 21 && info->epoch_steps == 3);
    REQUIRE(info->global_batch_size == 8 && info->shard_rows == 4 && info->rank == 1 && info->world == 2);
    REQUIRE(info->field_count == 2 && info->shard_count == 1 && info->slot_count == 3 && !info->warning);
    const loaderd_field *image = loaderd_stream_field(stream, 0), *label = loaderd_stream_field(stream, 1);
    REQUIRE(strcmp(image->name, "image") == 0 && strcmp(image->dtype, "uint8") == 0);
    REQUIRE(image->ndim == 3 && samples_equal(image->shape, (int64_t[]){5, 7, 3}, 3) &&
            image->row_bytes == 105);
    REQUIRE(strcmp(label->dtype, "int64") == 0 && label->ndim == 0 && label->item_bytes == 8);
    REQUIRE(!loaderd_stream_field(stream, 2));

    for (uint64_t i = 0; i < 6; i++) {
        uint64_t step = i % 3;
        loaderd_batch *batch = batch_acquire(stream);
        const loaderd_batch_info *about = loaderd_batch_describe(batch);
        REQUIRE(about->epoch == i / 3 && about->step == step && about->position == step * 8);
        REQUIRE_EQ(about->last != 0, step == 2);
        REQUIRE_EQ(about->global_valid_rows, step == 2 ? 5 : 8);
        REQUIRE_EQ(about->valid_rows, step == 2 ? 2 : 4);
        REQUIRE_EQ(loaderd_batch_shard(batch, 0)->indices[0], step == 2 ? 19 : step * 8 + 4);
        REQUIRE(!loaderd_batch_shard(batch, 1) && !loaderd_batch_event(batch, 1));
        REQUIRE(!loaderd_batch_data(batch, 1, 0) && !loaderd_batch_data(batch, 0, 2));
        batch_check_and_release(stream, batch);
        if (step == 2)
            REQUIRE_EQ(loaderd_acquire(stream, -1, &batch), -ENODATA);
    }
    loaderd_close(stream);
    loaderd_close(NULL);
    daemon_stop(&daemon);
}

SCENARIO(api, holding_every_slot_is_refused_and_any_release_mends_it) {
    enum {
        SLOTS = 4
    };
    data_write_small(200);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SMALL_DATA ", 'batch_size': 4, 'prefetch': 3");
    loaderd_batch *held[SLOTS], *extra;
    for (int i = 0; i < SLOTS; i++)
        held[i] = batch_acquire(stream);
    const int releases[] = {3, 1, 1, 2, 0, 3, 2, 2};
    for (size_t i = 0; i < ARRAY_COUNT(releases); i++) {
        REQUIRE_EQ(loaderd_acquire(stream, -1, &extra), -ENOBUFS);
        REQUIRE_TEXT(loaderd_error(), "release");
        batch_check_and_release(stream, held[releases[i]]);
        held[releases[i]] = batch_acquire(stream);
        REQUIRE_EQ(loaderd_batch_describe(held[releases[i]])->step, SLOTS + i);
    }
    for (int i = 0; i < SLOTS; i++)
        batch_check_and_release(stream, held[i]);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

static bool readable(int fd, int timeout_ms) {
    int count = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms);
    REQUIRE(count >= 0);
    return count > 0;
}

SCENARIO(api, acquire_times_out_while_the_daemon_stalls_and_loses_nothing) {
    data_write_small(100);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SMALL_DATA ", 'batch_size': 4");
    int fd, status;
    REQUIRE_OK(loaderd_poll_fd(stream, &fd));
    REQUIRE(readable(fd, DEADLINE_MS));
    REQUIRE_OK(kill(daemon.pid, SIGSTOP));
    REQUIRE_EQ(waitpid(daemon.pid, &status, WUNTRACED), daemon.pid);

    REQUIRE_OK(loaderd_seek(stream, 0, 60));
    loaderd_batch *batch;
    REQUIRE(!readable(fd, 0));
    REQUIRE_EQ(loaderd_acquire(stream, 0, &batch), -ETIMEDOUT);
    REQUIRE_EQ(loaderd_acquire(stream, 20, &batch), -ETIMEDOUT);

    REQUIRE_OK(kill(daemon.pid, SIGCONT));
    batch = batch_acquire(stream);
    REQUIRE_EQ(loaderd_batch_shard(batch, 0)->indices[0], 60);
    batch_check_and_release(stream, batch);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

SCENARIO(api, the_descriptor_is_readable_exactly_when_acquire_has_an_answer) {
    data_write_small(20);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SMALL_DATA ", 'batch_size': 4, 'prefetch': 1");
    int fd;
    REQUIRE_OK(loaderd_poll_fd(stream, &fd));
    loaderd_batch *batch;
    for (int answer = 1; answer <= 60; answer++) {
        REQUIRE(readable(fd, DEADLINE_MS));
        int rc = loaderd_acquire(stream, 0, &batch);
        REQUIRE_EQ(rc, answer % 6 ? 0 : -ENODATA);
        if (rc == 0)
            batch_check_and_release(stream, batch);
    }
    loaderd_batch *held[] = {batch_acquire(stream), batch_acquire(stream)};
    REQUIRE(!readable(fd, 0));
    batch_check_and_release(stream, held[1]);
    REQUIRE(readable(fd, DEADLINE_MS));
    batch_check_and_release(stream, held[0]);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

SCENARIO(api, held_batches_outlive_their_stream_and_the_daemon) {
    data_write_small(100);
    struct process daemon = daemon_start(NULL);
    const char *spec =
        SMALL_DATA ", 'batch_size': 6, 'shuffle': true, 'devices': ['cuda:1', 'cpu', 'cuda:2']";
    loaderd_stream *twin = stream_open(spec);
    loaderd_stream *stream = stream_open(spec);
    loaderd_batch *held[] = {batch_acquire(stream), batch_acquire(stream)};
    loaderd_close(stream);

    /* It would be given the same memory, were that free. */
    stream = stream_open(TEXT("%s, 'seed': 1", spec));
    epoch_check(stream);
    loaderd_close(stream);
    batch_check_and_release(twin, held[1]);
    daemon_stop(&daemon);
    batch_check_and_release(twin, held[0]);
    loaderd_close(twin);
}

static loaderd_stream *rank_open(int rank, int seed) {
    return stream_open(TEXT(
        SMALL_DATA ", 'batch_size': 4, 'shuffle': true, 'world': 3, 'rank': %d, 'seed': %d", rank, seed));
}

SCENARIO(api, a_rank_with_another_seed_is_warned) {
    data_write_small(100);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *ranks[] = {rank_open(0, 7), NULL, NULL};
    ranks[1] = rank_open(1, 7);
    ranks[2] = rank_open(2, 8);
    REQUIRE(!loaderd_stream_describe(ranks[0])->warning && !loaderd_stream_describe(ranks[1])->warning);
    REQUIRE_TEXT(loaderd_stream_describe(ranks[2])->warning, "seed");
    for (size_t i = 0; i < ARRAY_COUNT(ranks); i++) {
        stream_step(ranks[i]);
        loaderd_close(ranks[i]);
    }
    daemon_stop(&daemon);
}
