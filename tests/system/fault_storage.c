/* Reads of one file fail or hang. Only its streams fail or wait, and the file is named. */
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/system/fault_support.h"

#define VICTIM "'data': {'victim': 'victim.npy'}, 'batch_size': 4, 'prefetch': 2, 'shuffle': true"

enum {
    SAMPLES = 64,
    VICTIMS = 4 /* More than there are workers. */
};

struct rig {
    struct faults *faults;
    struct process daemon;
    loaderd_stream *bystander;
};

static void rig_start(struct rig *rig) {
    rig->faults = faults_open();
    workloads_write();
    data_write("victim", "|u1", "8192", 8192, SAMPLES);
    struct stat status;
    REQUIRE_OK(stat("victim.npy", &status));
    rig->faults->victim_inode = status.st_ino;
    rig->daemon = daemon_start_program(FAULTY_DAEMON, NULL);
    rig->bystander = workload_open(WORKLOAD_STAGED, true);
}

/* Both a stream that was open already and a new one. */
static void others_go_on(const struct rig *rig) {
    workload_pass(WORKLOAD_STAGED, rig->bystander);
    workload_pass(WORKLOAD_STAGED, rig->bystander);
    loaderd_stream *newcomer = workload_open(WORKLOAD_PICTURES, false);
    workload_pass(WORKLOAD_PICTURES, newcomer);
    loaderd_close(newcomer);
}

static void rig_finish(struct rig *rig) {
    loaderd_stream *fresh = stream_open(VICTIM);
    epoch_check(fresh);
    loaderd_close(fresh);
    loaderd_close(rig->bystander);
    daemon_await_idle();
    daemon_stop(&rig->daemon);
}

SCENARIO(fault_storage, an_unreadable_file_fails_only_its_streams_and_is_never_replaced_by_filler) {
    struct rig rig;
    rig_start(&rig);
    loaderd_stream *victim = stream_open(VICTIM ", 'on_error': 'replace'"), *refused;
    rig.faults->victim_errno = EIO;
    loaderd_batch *batch;
    int rc;
    while ((rc = loaderd_acquire(victim, DEADLINE_MS, &batch)) == 0) {
        REQUIRE_EQ(loaderd_batch_describe(batch)->valid_rows, 4);
        batch_check_and_release(victim, batch);
    }
    REQUIRE_EQ(rc, -EIO);
    REQUIRE_TEXT(loaderd_error(), "victim.npy");
    REQUIRE_EQ(stream_try_open(VICTIM, &refused), -EIO);
    REQUIRE_TEXT(loaderd_error(), "victim.npy");
    others_go_on(&rig);
    rig.faults->victim_errno = 0;
    loaderd_close(victim);
    rig_finish(&rig);
}

SCENARIO(fault_storage, reads_that_hang_hold_up_only_their_streams_which_then_go_on) {
    struct rig rig;
    rig_start(&rig);
    loaderd_stream *victims[VICTIMS];
    for (size_t i = 0; i < VICTIMS; i++)
        victims[i] = stream_open(VICTIM);
    rig.faults->victim_hangs = true;
    for (size_t i = 0; i < VICTIMS; i++)
        REQUIRE_OK(loaderd_seek(victims[i], 3, 0));
    AWAIT(daemon_stream_has_note(loaderd_stream_describe(victims[0])->id, "victim.npy"));
    others_go_on(&rig);
    loaderd_batch *batch;
    REQUIRE_EQ(loaderd_acquire(victims[0], 0, &batch), -ETIMEDOUT);
    loaderd_close(victims[0]);
    REQUIRE(rig.faults->hanging_reads > 0);

    rig.faults->victim_hangs = false;
    for (size_t i = 1; i < VICTIMS; i++) {
        epoch_check(victims[i]);
        loaderd_close(victims[i]);
    }
    rig_finish(&rig);
}

ROLE(hung_opener) {
    stream_open(VICTIM);
    FAIL("the open did not hang");
}

static bool status_shows(const char *part) {
    REQUIRE_OK(daemon_control("status"));
    char *status = file_read("ctl.log");
    bool shows = strstr(status, part);
    free(status);
    return shows;
}

SCENARIO(fault_storage, an_open_that_hangs_is_named_and_holds_up_no_other) {
    struct rig rig;
    rig_start(&rig);
    rig.faults->victim_hangs = true;
    struct process opener = role_start("hung_opener", "");
    AWAIT(rig.faults->hanging_reads > 0);
    AWAIT(status_shows("victim.npy"));
    others_go_on(&rig);
    process_kill(&opener);
    others_go_on(&rig);
    rig.faults->victim_hangs = false;
    rig_finish(&rig);
}
