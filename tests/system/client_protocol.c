/* The library against a scripted daemon, which says what a real one seldom or never does. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/wire.h"
#include "tests/system/consumer.h"

enum {
    SLOTS = 4,
    ROWS = 2,
    SAMPLES = 7,
    RING_OFFSET_BYTES = 8192,
    MEMORY_BYTES = RING_OFFSET_BYTES + SLOTS * PROTO_ALIGN_BYTES,
};

#define SOCKET "scripted.sock"

struct script {
    struct proto_memory memory;
    struct proto_field field;
    struct proto_shard shard;
    struct proto_opened opened;
    int seals;
    off_t file_bytes;
    bool stalls;     /* Reports progress instead of answering. */
    unsigned deaths; /* Hangs up on so many opens first. */
    struct proto_open asked;

    int listener, fd;
    uint8_t *mapping;
    loaderd_stream *stream;
};

static struct script script_make(void) {
    return (struct script){
        .memory = {.bytes = MEMORY_BYTES, .kind = PROTO_MEMORY_HOST},
        .field = {.name = "x", .dtype = "int32", .row_bytes = 12, .item_bytes = 4, .ndim = 1, .shape = {3}},
        .shard = {.offset_bytes = RING_OFFSET_BYTES, .stride_bytes = PROTO_ALIGN_BYTES},
        .opened =
            {.epoch_samples = SAMPLES, .slice_rows = ROWS, .world = 1, .slot_count = SLOTS, .slice_count = 1},
        .seals = F_SEAL_SHRINK,
        .file_bytes = MEMORY_BYTES};
}

static void script_expect(const struct script *script, enum proto_type type, struct wire_message *message) {
    do {
        REQUIRE_EQ(poll(&(struct pollfd){.fd = script->fd, .events = POLLIN}, 1, DEADLINE_MS), 1);
        REQUIRE_OK(wire_receive(script->fd, message));
    } while (message->header.type == PROTO_TEXT ||
             (message->header.type == PROTO_PING && type != PROTO_PING));
    REQUIRE_EQ(message->header.type, type);
}

#define SAY(script, type, body) REQUIRE_OK(wire_send((script)->fd, type, &(body), sizeof(body), -1))

static void script_accept(struct script *script) {
    struct wire_message message;
    script->fd = accept(script->listener, NULL, NULL);
    script_expect(script, PROTO_HELLO, &message);
    SAY(script, PROTO_HELLO, message.hello);
    script_expect(script, PROTO_OPEN, &message);
    script->asked = message.open;
}

static void *script_serve_open(void *argument) {
    struct script *script = argument;
    for (script_accept(script); script->deaths; script->deaths--) {
        close(script->fd);
        script_accept(script);
    }
    if (script->stalls) {
        struct proto_progress progress = {.done = 3, .total = 5, .what = "indexing"};
        SAY(script, PROTO_PROGRESS, progress);
        return NULL;
    }
    int memfd = memfd_create("scripted", MFD_ALLOW_SEALING);
    REQUIRE_OK(ftruncate(memfd, script->file_bytes));
    REQUIRE_OK(fcntl(memfd, F_ADD_SEALS, script->seals));
    script->mapping = mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
    REQUIRE(script->mapping != MAP_FAILED);
    REQUIRE_OK(wire_send(script->fd, PROTO_MEMORY, &script->memory, sizeof script->memory, memfd));
    close(memfd);
    SAY(script, PROTO_FIELD, script->field);
    SAY(script, PROTO_SHARD, script->shard);
    REQUIRE_OK(wire_send(script->fd, PROTO_TEXT, "{}", 2, -1));
    SAY(script, PROTO_OPENED, script->opened);
    return NULL;
}

static int cancel_once_reported(void *user, const char *what, uint64_t done, uint64_t total) {
    (void)user;
    return strcmp(what, "indexing") == 0 && done == 3 && total == 5;
}

static void script_listen(struct script *script) {
    struct sockaddr_un address;
    socklen_t address_bytes;
    REQUIRE_OK(wire_address(SOCKET, &address, &address_bytes, &(struct error){0}));
    script->listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    REQUIRE_OK(bind(script->listener, (struct sockaddr *)&address, address_bytes));
    REQUIRE_OK(listen(script->listener, 1));
}

static void script_stop_listening(struct script *script) {
    close(script->listener);
    REQUIRE_OK(unlink(SOCKET));
}

static int script_open(struct script *script) {
    loaderd_options options = {.size = sizeof options, .socket = SOCKET, .progress = cancel_once_reported};
    script_listen(script);
    pthread_t thread;
    REQUIRE_OK(pthread_create(&thread, NULL, script_serve_open, script));
    int rc = loaderd_open("{}", &options, &script->stream);
    REQUIRE_OK(pthread_join(thread, NULL));
    script_stop_listening(script);
    return rc;
}

/* Hangs up, and serves the reconnect as the script now says. */
static void script_restart(struct script *script) {
    script_listen(script);
    close(script->fd);
    munmap(script->mapping, MEMORY_BYTES);
    script_serve_open(script);
    script_stop_listening(script);
}

static void script_end(struct script *script) {
    loaderd_close(script->stream);
    close(script->fd);
    if (script->mapping)
        munmap(script->mapping, MEMORY_BYTES);
}

static struct proto_slot *script_fill(struct script *script, uint32_t slot, uint64_t epoch,
                                      uint64_t position) {
    struct proto_slot *header = (struct proto_slot *)(script->mapping + proto_slot_offset(ROWS, slot));
    *header = (struct proto_slot){
        .epoch = epoch, .position = position, .global_valid_rows = ROWS, .slices = {{.rows = ROWS}}};
    return header;
}

static void script_ready(struct script *script, uint32_t slot, uint32_t generation) {
    struct proto_ready ready = {.slot = slot, .generation = generation};
    SAY(script, PROTO_READY, ready);
}

static int acquire_result(const struct script *script) {
    loaderd_batch *batch;
    return loaderd_acquire(script->stream, DEADLINE_MS, &batch);
}

static void release_at(loaderd_batch *batch, uint64_t epoch, uint64_t position) {
    REQUIRE_EQ(loaderd_batch_describe(batch)->epoch, epoch);
    REQUIRE_EQ(loaderd_batch_describe(batch)->position, position);
    REQUIRE_OK(loaderd_release(batch, NULL));
}

SCENARIO(client_protocol, an_impossible_layout_is_refused_and_leaks_nothing) {
    struct script scripts[16];
    for (size_t i = 0; i < ARRAY_COUNT(scripts); i++)
        scripts[i] = script_make();
    struct script *next = scripts;
    next++->seals = 0;
    next++->file_bytes = MEMORY_BYTES - 1;
    next++->memory.kind = PROTO_MEMORY_CUDA;
    next++->field.row_bytes = 16;
    next++->field.shape[0] = (UINT64_C(1) << 62) + 3;
    next++->field.offset_bytes = UINT64_MAX - (PROTO_ALIGN_BYTES - 1);
    next++->shard.memory = 1;
    next++->shard.slice = 1;
    next++->shard.offset_bytes += PROTO_ALIGN_BYTES;
    next++->shard.offset_bytes -= 1;
    next++->shard.stride_bytes = 0;
    next++->opened.slot_count = 0;
    next++->opened.slot_count = PROTO_MAX_SLOTS + 1;
    next++->opened.slice_count = PROTO_MAX_SHARDS + 1;
    next++->opened.slice_rows = UINT64_C(1) << 62;
    next->opened.position = SAMPLES + 1;

    unsigned descriptors = usage_read(getpid()).descriptors;
    for (size_t i = 0; i < ARRAY_COUNT(scripts); i++) {
        if (script_open(&scripts[i]) != -EPROTO)
            FAIL("layout %zu was not refused", i);
        script_end(&scripts[i]);
    }
    REQUIRE_EQ(usage_read(getpid()).descriptors, descriptors);
    REQUIRE_EQ(mappings_count(getpid(), "memfd:scripted"), 0);
}

SCENARIO(client_protocol, an_impossible_batch_ends_the_stream) {
    static const struct {
        struct proto_ready ready;
        struct proto_slice slice;
        uint64_t position;
    } cases[] = {
        {.ready = {.slot = SLOTS}, .position = ROWS},
        {.ready = {.slot = 0}, .position = ROWS}, /* Held. */
        {.ready = {.slot = 1, .generation = 1}, .position = ROWS},
        {.ready = {.slot = 1}, .slice = {.rows = ROWS + 1}, .position = ROWS},
        {.ready = {.slot = 1}, .slice = {.first_row = UINT64_MAX, .rows = 1}, .position = ROWS},
        {.ready = {.slot = 1}, .position = SAMPLES},
        {.ready = {.slot = 1}, .position = ROWS + 1},
    };
    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        struct script script = script_make();
        REQUIRE_OK(script_open(&script));
        script_fill(&script, 0, 0, 0);
        script_ready(&script, 0, 0);
        loaderd_batch *held = batch_acquire(script.stream);
        script_fill(&script, 1, 0, cases[i].position)->slices[0] = cases[i].slice;
        SAY(&script, PROTO_READY, cases[i].ready);
        REQUIRE_EQ(acquire_result(&script), -EPROTO);
        REQUIRE_EQ(acquire_result(&script), -EPROTO);
        release_at(held, 0, 0);
        script_end(&script);
    }
}

SCENARIO(client_protocol, batches_come_before_an_error_that_cannot_pass_for_an_epochs_end) {
    struct script script = script_make();
    REQUIRE_OK(script_open(&script));
    script_fill(&script, 2, 0, 0);
    script_ready(&script, 2, 0);
    struct proto_error error = {.code = -ENODATA, .text = "a.npy: \033[31m"};
    SAY(&script, PROTO_ERROR, error);
    REQUIRE_OK(shutdown(script.fd, SHUT_RDWR));
    release_at(batch_acquire(script.stream), 0, 0);
    REQUIRE_EQ(acquire_result(&script), -EIO);
    REQUIRE_TEXT(loaderd_error(), "a.npy: \\x1");
    script_end(&script);
}

SCENARIO(client_protocol, a_seek_returns_overtaken_batches_unseen_and_may_land_in_a_dropped_tail) {
    struct script script = script_make();
    struct wire_message message;
    REQUIRE_OK(script_open(&script));
    REQUIRE_OK(loaderd_seek(script.stream, 0, 0));
    REQUIRE_OK(loaderd_seek(script.stream, 3, SAMPLES - 1));
    script_expect(&script, PROTO_SEEK, &message);
    REQUIRE(message.seek.epoch == 3 && message.seek.position == SAMPLES - 1 && message.seek.generation == 1);
    script_ready(&script, 1, 0);
    script_expect(&script, PROTO_RELEASE, &message);
    REQUIRE_EQ(message.release.slots, 1 << 1);
    script_fill(&script, 0, 4, 0);
    script_ready(&script, 0, 1);
    REQUIRE_EQ(acquire_result(&script), -ENODATA);
    release_at(batch_acquire(script.stream), 4, 0);
    script_end(&script);
}

SCENARIO(client_protocol, a_lower_depth_ends_a_wait_that_could_never_succeed) {
    struct script script = script_make();
    REQUIRE_OK(script_open(&script));
    script_fill(&script, 0, 0, 0);
    script_ready(&script, 0, 0);
    loaderd_batch *held = batch_acquire(script.stream);
    struct proto_depth depth = {.slots = 1};
    SAY(&script, PROTO_DEPTH, depth);
    REQUIRE_EQ(acquire_result(&script), -ENOBUFS);
    release_at(held, 0, 0);
    REQUIRE_EQ(loaderd_acquire(script.stream, 0, &held), -ETIMEDOUT);
    script_end(&script);
}

SCENARIO(client_protocol, the_progress_callback_hears_the_daemon_and_can_cancel) {
    struct script script = script_make();
    script.stalls = true;
    REQUIRE_EQ(script_open(&script), -ECANCELED);
    script_end(&script);
}

SCENARIO(client_protocol, deaths_during_an_open_or_a_reconnect_are_retried_and_the_depth_starts_afresh) {
    struct script script = script_make();
    script.deaths = 2;
    REQUIRE_OK(script_open(&script));
    REQUIRE_EQ(script.asked.flags, 0);
    struct proto_depth depth = {.slots = 1};
    SAY(&script, PROTO_DEPTH, depth);
    script_fill(&script, 0, 0, 0);
    script_ready(&script, 0, 0);
    loaderd_batch *held = batch_acquire(script.stream);
    REQUIRE_EQ(acquire_result(&script), -ENOBUFS);

    script.deaths = 5;
    script_restart(&script);
    REQUIRE(script.asked.flags == PROTO_OPEN_RESUME && script.asked.epoch == 0 &&
            script.asked.position == ROWS);
    script_fill(&script, 0, 0, ROWS);
    script_ready(&script, 0, 0);
    loaderd_batch *batch;
    AWAIT(loaderd_acquire(script.stream, 0, &batch) == 0);
    release_at(batch, 0, ROWS);
    release_at(held, 0, 0);
    script_end(&script);
}

SCENARIO(client_protocol, daemons_that_die_while_the_consumer_needs_nothing_do_not_count) {
    struct script script = script_make();
    REQUIRE_OK(script_open(&script));
    for (int restarts = 0; restarts < 5; restarts++)
        script_restart(&script);
    script_fill(&script, 0, 0, 0);
    script_ready(&script, 0, 0);
    release_at(batch_acquire(script.stream), 0, 0);
    script_end(&script);
}

SCENARIO(client_protocol, another_layout_after_a_reconnect_is_refused) {
    struct script script = script_make();
    REQUIRE_OK(script_open(&script));
    strcpy(script.field.dtype, "float32");
    script_restart(&script);
    REQUIRE_EQ(acquire_result(&script), -ESTALE);
    REQUIRE_TEXT(loaderd_error(), "fields");
    script_end(&script);
}

SCENARIO(client_protocol, a_slow_daemon_that_answers_pings_is_waited_for) {
    REQUIRE_OK(setenv("LOADERD_TIMEOUT", "1", 1));
    struct script script = script_make();
    struct wire_message message;
    REQUIRE_OK(script_open(&script));
    /* Twenty pings span the timeout. */
    for (int pings = 0; pings < 25; pings++) {
        script_expect(&script, PROTO_PING, &message);
        REQUIRE_OK(wire_send(script.fd, PROTO_PONG, NULL, 0, -1));
    }
    script_fill(&script, 0, 0, 0);
    script_ready(&script, 0, 0);
    loaderd_batch *batch = batch_acquire(script.stream);
    REQUIRE_EQ(loaderd_batch_describe(batch)->ring, 0);
    release_at(batch, 0, 0);
    script_end(&script);
}
