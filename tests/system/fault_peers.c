/* Peers that break the protocol are dropped, and the daemon serves on and keeps nothing of theirs. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/system/fault_support.h"

#define STREAM SMALL_DATA ", 'batch_size': 4, 'prefetch': 2"
#define TABLE SMALL_DATA ", 'max_rows': 4, 'prefetch': 2"

enum {
    MOST_DESCRIPTORS = 200
};

enum stage {
    CONNECTED,
    GREETED,
    STREAMING,
    GATHERING,
    STAGE_COUNT
};

struct rig {
    struct process daemon;
    struct usage level;
    loaderd_stream *bystander;
    unsigned seed;
};

static void rig_start(struct rig *rig) {
    rig->seed = scenario_seed();
    workloads_write();
    rig->daemon = daemon_start(NULL);
    rig->level = daemon_usage_at_rest(rig->daemon.pid);
    rig->bystander = workload_open(WORKLOAD_HOST, true);
}

static void rig_finish(struct rig *rig) {
    workload_pass(WORKLOAD_HOST, rig->bystander);
    loaderd_close(rig->bystander);
    daemon_await_idle();
    usage_await_level(rig->daemon.pid, rig->level);
    daemon_stop(&rig->daemon);
}

/* `shared` gets the message with memory 0 and its descriptor, unless it is NULL. */
static int peer_reach(enum stage stage, struct wire_message *shared) {
    struct wire_message message;
    int socket = raw_connect();
    if (stage >= GREETED)
        REQUIRE_OK(raw_greet(socket, &message));
    if (stage >= STREAMING) {
        raw_open(socket, stage == STREAMING ? STREAM : TABLE);
        if (shared)
            REQUIRE_OK(raw_await(socket, PROTO_MEMORY, shared));
        REQUIRE_OK(raw_await(socket, PROTO_OPENED, &message));
    }
    return socket;
}

/* Reads until the daemon hangs up, and closes. */
static void peer_await_end(int socket) {
    struct wire_message message;
    while (raw_await(socket, 0, &message) != -ECONNRESET)
        continue;
    close(socket);
}

static void packet_send(int socket, const void *packet, size_t bytes, size_t descriptors) {
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(MOST_DESCRIPTORS * sizeof(int))];
    } control = {.header = {CMSG_LEN(descriptors * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    int fd = open("label.npy", O_RDONLY | O_CLOEXEC);
    REQUIRE(fd >= 0);
    for (size_t i = 0; i < descriptors; i++)
        memcpy(control.bytes + CMSG_LEN(i * sizeof fd), &fd, sizeof fd);
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)packet, bytes},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = descriptors ? CMSG_SPACE(descriptors * sizeof fd) : 0};
    REQUIRE(sendmsg(socket, &message, MSG_NOSIGNAL) >= 0 || errno == EPIPE || errno == ECONNRESET);
    close(fd);
}

#define AT(stage) (1U << (stage))
#define ALWAYS (AT(STAGE_COUNT) - 1)
#define BODY(name) sizeof(struct proto_##name)

static const struct offence {
    const char *what;
    unsigned stages;
    struct proto_header header;
    uint64_t words[4];
    int surplus_bytes; /* Sent beyond what the header says. */
    size_t descriptors;
} offences[] = {
    {"an empty packet", ALWAYS, {PROTO_PING, 0}, .surplus_bytes = -8},
    {"half a header", ALWAYS, {PROTO_PING, 0}, .surplus_bytes = -4},
    {"an unknown type", ALWAYS, .header = {99, 0}},
    {"the daemon's own type", ALWAYS, .header = {PROTO_READY, BODY(ready)}},
    {"a body shorter than stated", ALWAYS, {PROTO_TEXT, 100}, .surplus_bytes = -1},
    {"a body longer than stated", ALWAYS, {PROTO_TEXT, 100}, .surplus_bytes = 1},
    {"a body past the limit", ALWAYS, .header = {PROTO_TEXT, PROTO_BODY_BYTES + 1}},
    {"a full body with more behind it", ALWAYS, {PROTO_TEXT, PROTO_BODY_BYTES}, .surplus_bytes = 30000},
    {"a body of the wrong size", ALWAYS, .header = {PROTO_SEEK, 8}},
    {"a stray descriptor", ALWAYS, {PROTO_PING, 0}, .descriptors = 1},
    {"a heap of descriptors", ALWAYS, {PROTO_ARRAY, 0}, .descriptors = MOST_DESCRIPTORS},
    {"two descriptors", ALWAYS, {PROTO_ARRAY, 0}, .descriptors = 2},
    {"a missing descriptor", ALWAYS, .header = {PROTO_ARRAY, 0}},
    {"another magic", ALWAYS, {PROTO_HELLO, BODY(hello)}, .words = {1ULL << 32, 1}},
    {"a later version", ALWAYS, {PROTO_HELLO, BODY(hello)}, .words = {PROTO_MAGIC | 9ULL << 32, 9}},
    {"a second greeting",
     ALWAYS & ~AT(CONNECTED),
     {PROTO_HELLO, BODY(hello)},
     .words = {PROTO_MAGIC | 1ULL << 32, 1}},
    {"no greeting", AT(CONNECTED), .header = {PROTO_PING, 0}},
    {"an open without text", ALWAYS, .header = {PROTO_OPEN, BODY(open)}},
    {"too many GPUs", ALWAYS, {PROTO_GPUS, BODY(gpus)}, .words = {PROTO_MAX_GPUS + 1}},
    {"a request on a stream", AT(STREAMING) | AT(GATHERING), .header = {PROTO_REQUEST, 0}},
    {"an array after the open", AT(STREAMING) | AT(GATHERING), {PROTO_ARRAY, 0}, .descriptors = 1},
    {"a release of no such slot", ALWAYS, {PROTO_RELEASE, BODY(release)}, .words = {1ULL << 63}},
    {"a release without an order", ALWAYS & ~AT(STREAMING), {PROTO_RELEASE, BODY(release)}, .words = {1}},
    {"a seek past the epoch", ALWAYS, {PROTO_SEEK, BODY(seek)}, .words = {0, WORKLOAD_SAMPLES + 1, 1}},
    {"a seek past every epoch", ALWAYS, {PROTO_SEEK, BODY(seek)}, .words = {UINT64_MAX, 0, 1}},
    {"a gather without a table", ALWAYS & ~AT(GATHERING), {PROTO_GATHER, BODY(gather)}, .words = {1, 0}},
    {"a gather of too many rows", ALWAYS, {PROTO_GATHER, BODY(gather)}, .words = {5, 0}},
    {"a gather into no such slot", ALWAYS, {PROTO_GATHER, BODY(gather)}, .words = {1, 63}},
};

SCENARIO(fault_peers, each_offence_at_each_stage_drops_the_peer) {
    struct rig rig;
    rig_start(&rig);
    static char packet[64 * KIB];
    for (const struct offence *offence = offences; offence < offences + ARRAY_COUNT(offences); offence++) {
        fprintf(stderr, "%s\n", offence->what);
        memcpy(packet, &offence->header, sizeof offence->header);
        memcpy(packet + sizeof offence->header, offence->words, sizeof offence->words);
        int bytes = (int)(sizeof offence->header + offence->header.body_bytes) + offence->surplus_bytes;
        for (enum stage stage = 0; stage < STAGE_COUNT; stage++) {
            if (!(offence->stages & AT(stage)))
                continue;
            int socket = peer_reach(stage, NULL);
            packet_send(socket, packet, (size_t)bytes, offence->descriptors);
            peer_await_end(socket);
        }
    }
    rig_finish(&rig);
}

SCENARIO(fault_peers, endless_text_and_endless_arrays_are_cut_off) {
    struct rig rig;
    rig_start(&rig);
    static const char text[PROTO_BODY_BYTES];
    struct wire_message message;
    int talker = peer_reach(GREETED, NULL), giver = peer_reach(GREETED, NULL);
    for (size_t bytes = 0; bytes <= PROTO_TEXT_BYTES; bytes += sizeof text)
        REQUIRE_OK(raw_send(talker, PROTO_TEXT, text, sizeof text));
    REQUIRE_EQ(raw_await(talker, 0, &message), -E2BIG);
    for (size_t i = 0; i <= PROTO_MAX_ARRAYS; i++)
        packet_send(giver, &(struct proto_header){PROTO_ARRAY, 0}, sizeof(struct proto_header), 1);
    REQUIRE_EQ(raw_await(giver, 0, &message), -E2BIG);
    peer_await_end(talker);
    peer_await_end(giver);
    rig_finish(&rig);
}

static void bytes_scribble(uint8_t *bytes, size_t count, unsigned *seed) {
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)rand_r(seed);
}

/* Well-formed, with numbers so small that many pass the checks. */
static void random_message_send(int socket, unsigned *seed) {
    static const struct proto_header kinds[] = {{PROTO_RELEASE, BODY(release)}, {PROTO_SEEK, BODY(seek)},
                                                {PROTO_SEEK, BODY(seek)},       {PROTO_GATHER, BODY(gather)},
                                                {PROTO_GATHER, BODY(gather)},   {PROTO_PING, 0}};
    struct proto_header kind = kinds[(size_t)rand_r(seed) % ARRAY_COUNT(kinds)];
    uint64_t words[3];
    for (size_t i = 0; i < ARRAY_COUNT(words); i++)
        words[i] = (uint64_t)rand_r(seed) % 4;
    raw_send(socket, kind.type, words, kind.body_bytes);
}

static uint8_t *shared_map(const struct wire_message *shared) {
    uint8_t *memory = mmap(NULL, shared->memory.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shared->fd, 0);
    REQUIRE(memory != MAP_FAILED);
    REQUIRE(ftruncate(shared->fd, 0) < 0 && errno == EPERM);
    close(shared->fd);
    return memory;
}

SCENARIO(fault_peers, random_messages_and_scribbled_memory_harm_no_other) {
    struct rig rig;
    rig_start(&rig);
    for (unsigned round = scenario_is_full() ? 2000 : 60; round > 0; round--) {
        struct wire_message shared;
        int socket = peer_reach(round % 2 ? STREAMING : GATHERING, &shared);
        uint8_t *memory = shared_map(&shared);
        for (int i = 0; i < 4; i++) {
            bytes_scribble(memory, shared.memory.bytes, &rig.seed);
            char status[TEXT_BYTES];
            REQUIRE_OK(raw_status(status));
            random_message_send(socket, &rig.seed);
        }
        REQUIRE_OK(munmap(memory, shared.memory.bytes));
        close(socket);
    }
    rig_finish(&rig);
}

SCENARIO(fault_peers, a_scribbled_id_ends_its_table) {
    struct rig rig;
    rig_start(&rig);
    static const int64_t ids[] = {WORKLOAD_SAMPLES, -1, INT64_MAX, INT64_MIN};
    for (size_t i = 0; i < ARRAY_COUNT(ids); i++) {
        struct wire_message shared, answer;
        int socket = peer_reach(GATHERING, &shared);
        uint8_t *memory = shared_map(&shared);
        *proto_slot_indices((struct proto_slot *)(memory + proto_slot_offset(4, 0))) = ids[i];
        REQUIRE_OK(raw_send(socket, PROTO_GATHER, &(struct proto_gather){.rows = 1}, BODY(gather)));
        REQUIRE(raw_await(socket, PROTO_READY, &answer) < 0);
        REQUIRE_OK(munmap(memory, shared.memory.bytes));
        close(socket);
    }
    rig_finish(&rig);
}
