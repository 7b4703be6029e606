/* Starting the embedded daemon when that goes wrong. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/system/consumer.h"

static int open_with_program(const char *script) {
    FILE *file = fopen("daemon.sh", "we");
    REQUIRE(file && fprintf(file, "#!/bin/sh\n%s\n", script) > 0);
    REQUIRE_OK(fclose(file));
    REQUIRE_OK(chmod("daemon.sh", S_IRWXU));
    REQUIRE_OK(setenv("LOADERD_DAEMON", "./daemon.sh", 1));
    REQUIRE_OK(setenv("LOADERD_EMBEDDED_ID", TEXT("broken-%d", getpid()), 1));
    REQUIRE_OK(unsetenv("LOADERD_SOCKET"));
    loaderd_stream *stream;
    return loaderd_open("{}", NULL, &stream);
}

SCENARIO(client_embedded, a_daemon_that_fails_to_start_is_quoted) {
    REQUIRE_EQ(open_with_program("echo 'no room here' >&2; exit 1"), -EIO);
    REQUIRE_TEXT(loaderd_error(), "no room here");
    REQUIRE_EQ(open_with_program("exit 3"), -EIO);
    REQUIRE_TEXT(loaderd_error(), "status 3");
}

SCENARIO(client_embedded, it_is_quoted_also_when_the_application_ignores_its_children) {
    REQUIRE(signal(SIGCHLD, SIG_IGN) != SIG_ERR);
    REQUIRE_EQ(open_with_program("echo 'no room here' >&2; exit 1"), -EIO);
    REQUIRE_TEXT(loaderd_error(), "no room here");
}

SCENARIO(client_embedded, a_daemon_that_never_listens_is_given_up) {
    REQUIRE_EQ(open_with_program("exit 0"), -EIO);
    REQUIRE_TEXT(loaderd_error(), "does not stay up");
}
