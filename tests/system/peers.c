/* How the daemon numbers its peers' streams, agrees on a protocol, and parts with a peer. */
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/system/fault_support.h"

SCENARIO(peers, streams_are_numbered_without_gaps_on_any_device) {
    static const char *const devices[] = {"cuda:0", "cpu", "cuda:0"};
    data_write_small(8);
    struct process daemon = daemon_start(NULL);
    for (size_t i = 0; i < ARRAY_COUNT(devices); i++) {
        loaderd_stream *stream =
            stream_open(TEXT(SMALL_DATA ", 'batch_size': 4, 'devices': ['%s']", devices[i]));
        REQUIRE_EQ(loaderd_stream_describe(stream)->id, i + 1);
        loaderd_close(stream);
    }
    daemon_stop(&daemon);
}

SCENARIO(peers, a_later_client_gets_this_version_and_survives_an_unknown_command) {
    static const char request[] = "{\"command\": \"fly\"}";
    struct process daemon = daemon_start(NULL);
    struct wire_message message;
    struct proto_hello hello = {PROTO_MAGIC, PROTO_VERSION, PROTO_VERSION + 5, (uint32_t)getpid()};
    int socket = raw_connect();
    REQUIRE_OK(raw_send(socket, PROTO_HELLO, &hello, sizeof hello));
    REQUIRE_OK(raw_await(socket, PROTO_HELLO, &message));
    REQUIRE_EQ(message.hello.least_version, PROTO_VERSION);
    REQUIRE_EQ(message.hello.most_version, PROTO_VERSION);
    REQUIRE_OK(raw_send(socket, PROTO_TEXT, request, strlen(request)));
    REQUIRE_OK(raw_send(socket, PROTO_REQUEST, NULL, 0));
    REQUIRE_EQ(raw_await(socket, PROTO_REPLY, &message), -ENOTSUP);
    REQUIRE_OK(raw_send(socket, PROTO_PING, NULL, 0));
    REQUIRE_OK(raw_await(socket, PROTO_PONG, &message));
    close(socket);
    daemon_stop(&daemon);
}

SCENARIO(peers, a_failed_send_is_explained_before_the_hang_up) {
    struct faults *faults = faults_open();
    struct process daemon = daemon_start_program(FAULTY_DAEMON, NULL);
    struct wire_message message;
    int socket = raw_connect();
    REQUIRE_OK(raw_greet(socket, &message));
    AWAIT(process_sleeps(daemon.pid));
    faults->countdown = 2; /* The first call receives the PING. */
    REQUIRE_OK(raw_send(socket, PROTO_PING, NULL, 0));
    REQUIRE_EQ(raw_await(socket, PROTO_PONG, &message), -ENOMEM);
    REQUIRE_TEXT(message.error.text, "could not send");
    REQUIRE_EQ(raw_receive(socket, &message), -ECONNRESET);
    close(socket);
    daemon_stop(&daemon);
}

SCENARIO(peers, an_embedded_daemon_gives_up_its_socket_although_a_gone_peers_read_hangs) {
    struct faults *faults = faults_open();
    data_write_small(8);
    struct stat status;
    REQUIRE_OK(stat("label.npy", &status));
    faults->victim_inode = status.st_ino;
    faults->victim_hangs = true;
    const char *argv[] = {TEXT("%s/" FAULTY_DAEMON, getenv("LOADERD_BUILD")), "--embedded",
                          getenv("LOADERD_SOCKET"), NULL};
    struct process starter = process_start(argv, NULL);
    process_finish(&starter);

    struct wire_message message;
    int socket = raw_connect();
    REQUIRE_OK(raw_greet(socket, &message));
    pid_t daemon = (pid_t)message.hello.pid;
    raw_open(socket, SMALL_DATA ", 'batch_size': 4");
    AWAIT(faults->hanging_reads > 0);
    close(socket);
    AWAIT(access(getenv("LOADERD_SOCKET"), F_OK) < 0);
    faults->victim_hangs = false;
    AWAIT(process_has_ended(daemon));
}
