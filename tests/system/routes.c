/* The staged and the direct route pass the same tests. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/system/consumer.h"

enum {
    SAMPLES = 23,
    ROW_BYTES = 65540, /* Just large enough to go direct, and a multiple of no page or line. */
};

#define WIDE_DATA "'data': {'wide': 'wide.npy', 'label': 'label.npy'}"

/* Batches that were prefetched before the route was settled are dropped. */
static loaderd_stream *open_on(const char *route, const char *members) {
    loaderd_stream *stream = stream_open(TEXT(WIDE_DATA ", 'shuffle': true, 'prefetch': 2, %s", members));
    AWAIT(daemon_stream_goes(loaderd_stream_describe(stream)->id, route));
    REQUIRE_OK(loaderd_seek(stream, 5, 0));
    return stream;
}

static struct process daemon_for(const char *route) {
    data_write_small(SAMPLES);
    data_write("wide", "<f4", TEXT("%d", ROW_BYTES / 4), ROW_BYTES, SAMPLES);
    return daemon_start(strcmp(route, "staged") == 0 ? "\"pin_budget_bytes\": 0" : NULL);
}

static void layouts_run(const char *route) {
    static const char *const layouts[] = {
        "'batch_size': 20, 'devices': ['cuda:0'], 'tail': 'pad'",
        "'batch_size': 6, 'devices': ['cuda:0', 'cuda:1', 'cuda:2'], 'tail': 'keep'",
        "'batch_size': 22, 'devices': [['cuda:1', 'cuda:2'], 'cuda:3'], 'tail': 'uneven'",
    };
    struct process daemon = daemon_for(route);
    loaderd_stream *streams[ARRAY_COUNT(layouts)];
    for (size_t i = 0; i < ARRAY_COUNT(layouts); i++)
        streams[i] = open_on(route, layouts[i]);
    /* The first made the pin, and the others go on without it. */
    for (size_t i = 0; i < ARRAY_COUNT(layouts); i++) {
        epoch_check(streams[i]);
        epoch_check(streams[i]);
        loaderd_close(streams[i]);
    }
    daemon_stop(&daemon);
}

SCENARIO(routes, every_layout_is_right_when_staged) {
    layouts_run("staged");
}

SCENARIO(routes, every_layout_is_right_when_direct) {
    layouts_run("direct");
}

static void rewrite_run(const char *route) {
    struct process daemon = daemon_for(route);
    loaderd_stream *stream = open_on(route, "'batch_size': 4, 'devices': ['cuda:0'], 'tail': 'drop'");
    stream_step(stream);
    int fd = open("wide.npy", O_WRONLY | O_CLOEXEC);
    void *zeros = calloc(SAMPLES, ROW_BYTES);
    REQUIRE(fd >= 0 && zeros);
    /* Set apart from the first write even where the file system's clock is coarse. */
    REQUIRE_OK(futimens(fd, (struct timespec[]){{.tv_sec = 1}, {.tv_sec = 1}}));
    REQUIRE(pwrite(fd, zeros, (size_t)SAMPLES * ROW_BYTES, 128) > 0);
    free(zeros);
    close(fd);

    int rc = 0;
    for (int step = 0; step < 5 && rc == 0; step++) {
        loaderd_batch *batch;
        rc = loaderd_acquire(stream, -1, &batch);
        if (rc == 0)
            batch_check_and_release(stream, batch);
    }
    REQUIRE_EQ(rc, -ESTALE);
    REQUIRE(strstr(loaderd_error(), "wide.npy"));
    loaderd_close(stream);
    daemon_stop(&daemon);
}

SCENARIO(routes, a_rewritten_file_gives_no_wrong_byte_when_staged) {
    rewrite_run("staged");
}

SCENARIO(routes, a_rewritten_file_gives_no_wrong_byte_when_direct) {
    rewrite_run("direct");
}

SCENARIO(routes, a_stream_may_take_the_whole_budget_of_one_that_has_just_closed) {
    data_write_small(SAMPLES);
    data_write("wide", "<f4", TEXT("%d", ROW_BYTES / 4), ROW_BYTES, SAMPLES);
    struct process daemon = daemon_start("\"host_budget_bytes\": 6000000");
    for (int round = 0; round < 20; round++) {
        loaderd_stream *stream = stream_open(WIDE_DATA ", 'batch_size': 16, 'prefetch': 3");
        loaderd_close(stream);
    }
    daemon_stop(&daemon);
}
