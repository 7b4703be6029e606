/* Who may connect, and what the daemon makes of the place that it is told to listen at. */
#include <pwd.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/system/fault_support.h"

static void daemon_serves(void) {
    loaderd_stream *stream = workload_open(WORKLOAD_HOST, false);
    workload_pass(WORKLOAD_HOST, stream);
    loaderd_close(stream);
}

static void daemon_refuses_to_start(const char *reason) {
    struct process daemon;
    REQUIRE(!daemon_try_start("loaderd", NULL, &daemon));
    REQUIRE_EQ(process_wait(&daemon), W_EXITCODE(1, 0));
    char *log = file_read("daemon.log");
    REQUIRE_TEXT(log, reason);
    free(log);
}

/* It changes back, since a sanitizer's check at exit needs the rights that the process began with. */
ROLE(another_user) {
    uid_t user = (uid_t)strtoul(argument, NULL, 10);
    REQUIRE_OK(seteuid(user));
    char answer[TEXT_BYTES];
    REQUIRE_EQ(raw_status(answer), -EACCES);
    REQUIRE_TEXT(answer, "serves only user 0");
    loaderd_stream *stream;
    REQUIRE_EQ(workload_try_open(WORKLOAD_HOST, false, &stream), -EACCES);
    REQUIRE_TEXT(loaderd_error(), "user");
    REQUIRE_OK(seteuid(0));
}

/* An abstract socket has no mode, which leaves the daemon's own check as the only one. */
SCENARIO(fault_sockets, another_user_is_refused) {
    const struct passwd *nobody = getpwnam("nobody");
    if (!nobody || geteuid() != 0)
        scenario_skip("it needs root, to act as the user nobody");
    workloads_write();
    REQUIRE_OK(setenv("LOADERD_SOCKET", TEXT("@%s", getenv("LOADERD_SOCKET")), 1));
    struct process daemon = daemon_start(NULL),
                   other = role_start("another_user", TEXT("%u", nobody->pw_uid));
    process_finish(&other);
    daemon_serves();
    daemon_stop(&daemon);
}

SCENARIO(fault_sockets, a_stale_socket_is_replaced_but_a_live_one_or_a_file_is_not) {
    workloads_write();
    struct process daemon = daemon_start(NULL);
    process_kill(&daemon);
    struct stat status;
    REQUIRE(stat("socket", &status) == 0 && status.st_mode == (S_IFSOCK | 0600));
    daemon = daemon_start(NULL);
    daemon_refuses_to_start("already listens");
    daemon_serves();
    daemon_stop(&daemon);

    REQUIRE_OK(link("label.npy", "socket"));
    daemon_refuses_to_start("is not a socket");
    REQUIRE(stat("socket", &status) == 0 && S_ISREG(status.st_mode));
}

static void socket_name_at_length(int length) {
    const char *folder = getenv("LOADERD_SIM_DIR");
    REQUIRE_OK(setenv("LOADERD_SOCKET", TEXT("%s/%0*d", folder, length - (int)strlen(folder) - 1, 0), 1));
}

/* The longer path starts with the shorter one, so a side that cut it would find a daemon there. */
SCENARIO(fault_sockets, the_longest_path_works_and_a_longer_one_says_why_not) {
    workloads_write();
    socket_name_at_length(107);
    struct process daemon = daemon_start(NULL);
    daemon_serves();
    socket_name_at_length(108);
    daemon_refuses_to_start("107");
    loaderd_stream *stream;
    REQUIRE_EQ(workload_try_open(WORKLOAD_HOST, false, &stream), -ENAMETOOLONG);
    REQUIRE_TEXT(loaderd_error(), "107");
    daemon_stop(&daemon);
}
