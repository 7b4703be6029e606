/* One stream whose daemon is killed, stopped, restarted, late, or fails on the GPU. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/wire.h"
#include "tests/system/client_support.h"

#define SAMPLES 400
#define SPEC SMALL_DATA ", 'batch_size': 1, 'prefetch': 1"

/* The stream is unshuffled, with one row a batch. */
static void samples_require(loaderd_stream *stream, int64_t first, int64_t count) {
    for (int64_t sample = first; sample < first + count; sample++) {
        loaderd_batch *batch = batch_acquire(stream);
        batch_require(stream, batch, &sample, 1);
        batch_release_fenced(batch);
    }
}

static int failure_await(loaderd_stream *stream) {
    loaderd_batch *batch;
    int rc;
    while ((rc = loaderd_acquire(stream, DEADLINE_MS, &batch)) == 0)
        batch_check_and_release(stream, batch);
    return rc;
}

static void embedded_choose(void) {
    data_write_small(SAMPLES);
    REQUIRE_OK(unsetenv("LOADERD_SOCKET"));
}

static int socket_make(const char *name, int (*use)(int, __CONST_SOCKADDR_ARG, socklen_t)) {
    struct sockaddr_un address;
    socklen_t address_bytes;
    REQUIRE_OK(wire_address(name, &address, &address_bytes, &(struct error){0}));
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (use(fd, (struct sockaddr *)&address, address_bytes) == 0)
        return fd;
    close(fd);
    return -1;
}

/* The process that listens there, or 0. */
static pid_t listener_pid(const char *name) {
    int fd = socket_make(name, connect);
    if (fd < 0)
        return 0;
    struct proto_hello hello = {PROTO_MAGIC, PROTO_VERSION, PROTO_VERSION, (uint32_t)getpid()};
    struct wire_message reply;
    bool greeted = wire_send(fd, PROTO_HELLO, &hello, sizeof hello, -1) == 0 &&
                   poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, DEADLINE_MS) == 1 &&
                   wire_receive(fd, &reply) == 0 && reply.header.type == PROTO_HELLO;
    close(fd);
    return greeted ? (pid_t)reply.hello.pid : 0;
}

static pid_t embedded_signal(loaderd_stream *stream, int signal) {
    char name[LOADERD_SOCKET_BYTES];
    REQUIRE_OK(loaderd_socket(stream, name, sizeof name));
    pid_t pid;
    AWAIT((pid = listener_pid(name)) > 0);
    REQUIRE_OK(kill(pid, signal));
    return pid;
}

/* Closes the stream, and ends its daemon, if it has one, before the folder goes. Returns the daemon or 0. */
static pid_t embedded_finish(loaderd_stream *stream) {
    char name[LOADERD_SOCKET_BYTES];
    REQUIRE_OK(loaderd_socket(stream, name, sizeof name));
    loaderd_close(stream);
    pid_t pid = listener_pid(name);
    if (pid > 0 && kill(pid, SIGKILL) == 0)
        AWAIT(process_has_ended(pid));
    return pid;
}

SCENARIO(client_survival, a_restart_keeps_held_batches_timeouts_and_the_poll_descriptor) {
    data_write_small(SAMPLES);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SPEC);
    struct pollfd watched = {.events = POLLIN};
    REQUIRE_OK(loaderd_poll_fd(stream, &watched.fd));
    loaderd_batch *first = batch_acquire(stream), *second = batch_acquire(stream), *batch;
    daemon_stop(&daemon);
    REQUIRE_EQ(loaderd_acquire(stream, DEADLINE_MS, &batch), -ENOBUFS);
    batch_check_and_release(stream, second);
    REQUIRE_EQ(loaderd_acquire(stream, 1, &batch), -ETIMEDOUT);
    REQUIRE_EQ(poll(&watched, 1, 0), 0);

    daemon = daemon_start(NULL);
    REQUIRE_EQ(poll(&watched, 1, DEADLINE_MS), 1);
    REQUIRE_OK(loaderd_acquire(stream, 0, &second));
    batch_require(stream, second, &(int64_t){2}, 1);
    REQUIRE_EQ(loaderd_batch_describe(second)->ring, 1);
    REQUIRE_EQ(loaderd_acquire(stream, DEADLINE_MS, &batch), -ENOBUFS);
    batch_require(stream, first, &(int64_t){0}, 1);
    batch_release_fenced(first);
    batch_release_fenced(second);
    samples_require(stream, 3, 5);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

SCENARIO(client_survival, an_embedded_daemon_comes_back_however_often_it_is_killed_during_a_pause) {
    embedded_choose();
    loaderd_stream *stream = stream_open(SPEC);
    samples_require(stream, 0, 3);
    for (int kills = 0; kills < 6; kills++) {
        pid_t pid = embedded_signal(stream, SIGKILL);
        AWAIT(process_has_ended(pid));
    }
    samples_require(stream, 3, 10);
    embedded_finish(stream);
}

SCENARIO(client_survival, a_daemon_that_stays_away_is_an_error_once_a_batch_is_needed) {
    data_write_small(SAMPLES);
    REQUIRE_OK(setenv("LOADERD_TIMEOUT", "0", 1));
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SPEC);
    loaderd_batch *held = batch_acquire(stream);
    process_kill(&daemon);
    REQUIRE_EQ(failure_await(stream), -ECONNRESET);
    REQUIRE_TEXT(loaderd_error(), "LOADERD_TIMEOUT");
    REQUIRE_TEXT(loaderd_error(), getenv("LOADERD_SOCKET"));
    batch_check_and_release(stream, held);
    loaderd_close(stream);

    REQUIRE_OK(setenv("LOADERD_TIMEOUT", "soon", 1));
    REQUIRE_EQ(stream_try_open(SPEC, &stream), -EINVAL);
    REQUIRE_TEXT(loaderd_error(), "LOADERD_TIMEOUT");
}

SCENARIO(client_survival, close_ends_the_wait_for_a_daemon) {
    data_write_small(SAMPLES);
    REQUIRE_OK(setenv("LOADERD_TIMEOUT", "1000000", 1));
    struct process daemon = daemon_start(NULL);
    unsigned descriptors = usage_read(getpid()).descriptors;
    loaderd_stream *stream = stream_open(SPEC);
    process_kill(&daemon);
    int listener;
    REQUIRE_OK(unlink(getenv("LOADERD_SOCKET")));
    REQUIRE((listener = socket_make(getenv("LOADERD_SOCKET"), bind)) >= 0);
    REQUIRE_OK(listen(listener, 1));
    REQUIRE_EQ(poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, DEADLINE_MS), 1);
    loaderd_close(stream);
    /* The listener has taken the place of the daemon's channel. */
    REQUIRE_EQ(usage_read(getpid()).descriptors, descriptors);
}

SCENARIO(client_survival, other_data_after_a_restart_is_refused) {
    data_write_small(SAMPLES);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SPEC), *table = stream_open(SMALL_DATA ", 'max_rows': 1");
    process_kill(&daemon);
    data_write("other", "<i8", "", 8, SAMPLES);
    REQUIRE_OK(rename("other.npy", "label.npy"));
    REQUIRE_OK(loaderd_gather(table, &(int64_t){0}, 1, sizeof(int64_t)));
    daemon = daemon_start(NULL);
    REQUIRE(failure_await(stream) < 0);
    REQUIRE_TEXT(loaderd_error(), "cannot resume");
    REQUIRE(failure_await(table) < 0);
    REQUIRE_TEXT(loaderd_error(), "cannot resume");
    loaderd_close(table);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

static int daemon_start_late(void *user, const char *what, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    struct process *daemon = user;
    if (!daemon->pid && strcmp(what, "waiting for the daemon") == 0)
        *daemon = daemon_start(NULL);
    return 0;
}

static int cancel(void *user, const char *what, uint64_t done, uint64_t total) {
    (void)user, (void)what, (void)done, (void)total;
    return 1;
}

SCENARIO(client_survival, an_open_waits_for_a_named_socket_unless_cancelled) {
    data_write_small(SAMPLES);
    REQUIRE_OK(setenv("LOADERD_TIMEOUT", "1000000", 1));
    const char *spec = "{\"data\": {\"label\": \"label.npy\"}, \"batch_size\": 1}";
    struct process daemon = {0};
    loaderd_options options = {.size = sizeof options, .progress = cancel, .user = &daemon};
    loaderd_stream *stream;
    REQUIRE_EQ(loaderd_open(spec, &options, &stream), -ECANCELED);
    options.progress = daemon_start_late;
    REQUIRE_OK(loaderd_open(spec, &options, &stream));
    samples_require(stream, 0, 2);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

SCENARIO(client_survival, a_stopped_daemon_on_a_named_socket_is_reported) {
    data_write_small(SAMPLES);
    REQUIRE_OK(setenv("LOADERD_TIMEOUT", "1", 1));
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(SPEC);
    REQUIRE_OK(kill(daemon.pid, SIGSTOP));
    REQUIRE_EQ(failure_await(stream), -ECONNRESET);
    REQUIRE_TEXT(loaderd_error(), "stopped or hung");
    loaderd_close(stream);
    process_kill(&daemon);
}

SCENARIO(client_survival, a_stopped_embedded_daemon_is_replaced) {
    embedded_choose();
    REQUIRE_OK(setenv("LOADERD_TIMEOUT", "1", 1));
    loaderd_stream *stream = stream_open(SPEC);
    pid_t stopped = embedded_signal(stream, SIGSTOP);
    samples_require(stream, 0, 10);
    REQUIRE_OK(kill(stopped, SIGKILL));
    pid_t second = embedded_finish(stream);
    REQUIRE(second > 0 && second != stopped);
}

/* Each embedded daemon will meet a sticky error at its nth copy. This process has read the setting already.
 */
static loaderd_stream *open_on_failing_gpu(unsigned nth) {
    gpu_skip_if_real("causing a fatal error");
    embedded_choose();
    gpu_enter(0);
    gpu_leave(0);
    REQUIRE_OK(setenv("LOADERD_SIM_FAIL", TEXT("cuEventRecord:%u:700", nth), 1));
    return stream_open(SPEC ", 'devices': ['cuda:0']");
}

SCENARIO(client_survival, fatal_gpu_errors_in_the_daemon_lose_nothing) {
    loaderd_stream *stream = open_on_failing_gpu(20);
    loaderd_batch *held = batch_acquire(stream);
    samples_require(stream, 1, 100);
    loaderd_batch *last = batch_acquire(stream);
    REQUIRE(loaderd_batch_describe(last)->ring >= 3);
    batch_check_and_release(stream, last);
    batch_check_and_release(stream, held);
    embedded_finish(stream);
}

SCENARIO(client_survival, three_reconnects_without_a_batch_are_an_error) {
    loaderd_stream *stream = open_on_failing_gpu(1);
    REQUIRE_EQ(failure_await(stream), -ECONNRESET);
    REQUIRE_TEXT(loaderd_error(), "3 reconnects");
    loaderd_close(stream);
}

/* Samples 0 and 1 fit an int8, and sample 2 does not. */
static loaderd_stream *open_before_bad_sample(void) {
    loaderd_array *array;
    void *data;
    REQUIRE_OK(loaderd_array_create("int32", 1, &(int64_t){SAMPLES}, &array, &data));
    ((int32_t *)data)[2] = 1000;
    loaderd_stream *stream;
    REQUIRE_OK(
        array_try_open("\"fields\": {\"image\": {\"dtype\": \"int8\"}}, \"batch_size\": 1, \"prefetch\": 4",
                       array, &stream));
    loaderd_array_destroy(array);
    return stream;
}

static void index_require(loaderd_stream *stream, int64_t sample) {
    loaderd_batch *batch = batch_acquire(stream);
    REQUIRE_EQ(loaderd_batch_shard(batch, 0)->indices[0], sample);
    batch_release_fenced(batch);
}

SCENARIO(client_survival, a_seek_avoids_a_bad_sample_that_was_only_prefetched) {
    struct process daemon = daemon_start(NULL);
    for (int error_first = 0; error_first < 2; error_first++) {
        loaderd_stream *stream = open_before_bad_sample();
        if (error_first)
            daemon_await_idle();
        REQUIRE_OK(loaderd_seek(stream, 0, 3));
        index_require(stream, 3);
        REQUIRE_OK(loaderd_seek(stream, 0, 1));
        index_require(stream, 1);
        loaderd_batch *batch;
        REQUIRE_EQ(loaderd_acquire(stream, DEADLINE_MS, &batch), -ERANGE);
        REQUIRE_EQ(loaderd_seek(stream, 0, 3), -ERANGE);
        loaderd_close(stream);
    }
    daemon_stop(&daemon);
}
