/* The faulty builds' controls, and a peer that speaks the protocol by hand. */
#include "tests/system/fault_support.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct faults *faults_open(void) {
    gpu_skip_if_real("faults that are injected");
    REQUIRE_OK(setenv("LOADERD_FAULTS", TEXT("%s/faults", getenv("LOADERD_SIM_DIR")), 1));
    int fd = open(getenv("LOADERD_FAULTS"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(fd >= 0 && ftruncate(fd, sizeof(struct faults)) == 0);
    struct faults *faults = mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(faults != MAP_FAILED && close(fd) == 0);
    return faults;
}

int raw_connect(void) {
    struct sockaddr_un address;
    socklen_t address_bytes;
    struct error err;
    REQUIRE_OK(wire_address(getenv("LOADERD_SOCKET"), &address, &address_bytes, &err));
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    REQUIRE(fd >= 0);
    REQUIRE_OK(connect(fd, (struct sockaddr *)&address, address_bytes));
    return fd;
}

static void socket_await(int socket, short events) {
    REQUIRE_EQ(TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = socket, .events = events}, 1, DEADLINE_MS)), 1);
}

int raw_send(int socket, enum proto_type type, const void *body, size_t body_bytes) {
    socket_await(socket, POLLOUT);
    return wire_send(socket, type, body, body_bytes, -1);
}

int raw_receive(int socket, struct wire_message *message) {
    socket_await(socket, POLLIN);
    return wire_receive(socket, message);
}

int raw_await(int socket, enum proto_type type, struct wire_message *message) {
    int rc;
    while ((rc = raw_receive(socket, message)) == 0 && message->header.type != type) {
        if (message->header.type == PROTO_ERROR)
            return message->error.code;
        if (message->fd >= 0)
            close(message->fd);
    }
    return rc;
}

/* Here and below, a send that fails shows in the answer. */
int raw_greet(int socket, struct wire_message *answer) {
    struct proto_hello hello = {PROTO_MAGIC, PROTO_VERSION, PROTO_VERSION, (uint32_t)getpid()};
    raw_send(socket, PROTO_HELLO, &hello, sizeof hello);
    return raw_await(socket, PROTO_HELLO, answer);
}

void raw_open(int socket, const char *members) {
    const char *folder = getenv("LOADERD_SIM_DIR"), *spec = spec_print((char[TEXT_BYTES]){0}, members);
    raw_send(socket, PROTO_TEXT, folder, strlen(folder) + 1);
    raw_send(socket, PROTO_TEXT, "", 1);
    raw_send(socket, PROTO_TEXT, spec, strlen(spec));
    raw_send(socket, PROTO_OPEN, &(struct proto_open){0}, sizeof(struct proto_open));
}

int raw_status(char *text) {
    static const char request[] = "{\"command\": \"status\"}";
    struct wire_message message = {0};
    int socket = raw_connect(), rc = raw_greet(socket, &message);
    if (rc == 0) {
        raw_send(socket, PROTO_TEXT, request, strlen(request));
        raw_send(socket, PROTO_REQUEST, NULL, 0);
        rc = raw_await(socket, PROTO_TEXT, &message);
    }
    close(socket);
    if (rc == 0)
        snprintf(text, TEXT_BYTES, "%.*s", (int)message.header.body_bytes, message.bytes);
    else
        text_print(text, "%s",
                   message.header.type == PROTO_ERROR ? message.error.text : "the daemon hung up");
    return rc;
}

static bool usage_has_settled(pid_t pid, struct usage *last) {
    struct usage before = *last;
    *last = usage_read(pid);
    return memcmp(&before, last, sizeof before) == 0;
}

struct usage daemon_usage_at_rest(pid_t daemon) {
    daemon_await_idle();
    struct usage usage = {0};
    AWAIT(usage_has_settled(daemon, &usage));
    return usage;
}
