/* The Nth allocation, system call or driver call fails, in the daemon or in the library. The outcome must be
 * the right data or a clear error, and nothing may be left behind. A short run takes a seeded sample of the
 * Ns. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/driver/sim.h"
#include "tests/system/fault_support.h"

struct sweep {
    struct faults *faults;
    struct process daemon;
    struct usage level;
    enum workload workload;
    unsigned seed;
    char error[TEXT_BYTES]; /* Of this run, or empty. */
};

/* One run with the Nth call set to fail. Gives the name of the call, or NULL if there were fewer. */
typedef const char *sweep_step(struct sweep *sweep, int64_t nth);

static int sweep_note(struct sweep *sweep, int rc) {
    if (rc < 0) {
        REQUIRE(*loaderd_error());
        text_print(sweep->error, "%s", loaderd_error());
    }
    return rc;
}

static bool route_has_settled(struct sweep *sweep) {
    char status[TEXT_BYTES];
    if (raw_status(status) == 0)
        return !strstr(status, "being pinned");
    text_print(sweep->error, "status: %s", status);
    return false;
}

/* Open, status, an epoch, the state, a seek, another epoch and close. */
static void sweep_use(struct sweep *sweep, enum workload_checks checks) {
    loaderd_stream *stream = NULL;
    unsigned seed = 1;
    if (sweep_note(sweep, workload_try_open(sweep->workload, true, &stream)) < 0)
        return;
    AWAIT(route_has_settled(sweep));
    int rc = workload_try_pass(sweep->workload, stream, checks, &seed);
    if (rc == 0 && sweep->workload != WORKLOAD_TABLE) {
        char state[LOADERD_STATE_BYTES];
        rc = loaderd_state(stream, state, sizeof state) ?: loaderd_seek(stream, 7, 0);
    }
    sweep_note(sweep, rc ?: workload_try_pass(sweep->workload, stream, checks, &seed));
    loaderd_close(stream);
}

/* A lack of memory or descriptors must not pass for a mistake of the user's. */
static bool error_gives_cause(const char *error) {
    static const char *const causes[] = {"memory",      "open files",  "descriptors", "Input/output error",
                                         "CUDA_ERROR_", "unavailable", "No space",    "hung up"};
    for (size_t i = 0; i < ARRAY_COUNT(causes); i++)
        if (strstr(error, causes[i]))
            return true;
    return false;
}

/* A short run steps by about `stride`. */
static void sweep_run(struct sweep *sweep, sweep_step *step, unsigned stride) {
    unsigned runs = 0, errors = 0, unclear = 0;
    for (int64_t nth = 0;; runs++) {
        nth += 1 + (scenario_is_full() ? 0 : (unsigned)rand_r(&sweep->seed) % (runs ? 2 * stride : stride));
        *sweep->error = '\0';
        const char *call = step(sweep, nth);
        if (!call)
            break;
        errors += *sweep->error != '\0';
        if (*sweep->error && !error_gives_cause(sweep->error)) {
            fprintf(stderr, "call %lld, %s, failed, and the error does not say so: %s\n", (long long)nth,
                    call, sweep->error);
            unclear++;
        }
    }
    fprintf(stderr, "%s: %u calls failed in turn; %u gave an error\n", workload_name(sweep->workload), runs,
            errors);
    if (*sweep->error)
        FAIL("an error without a fault: %s", sweep->error);
    REQUIRE(runs > 0);
    REQUIRE_EQ(unclear, 0);
}

static void sweep_arm(struct sweep *sweep, int64_t nth) {
    sweep->faults->fired = false;
    sweep->faults->countdown = nth;
}

static const char *sweep_disarm(struct sweep *sweep) {
    if (atomic_exchange(&sweep->faults->countdown, 0) > 0)
        return NULL;
    AWAIT(sweep->faults->fired);
    return sweep->faults->failed_call;
}

static void sweep_start(struct sweep *sweep) {
    *sweep = (struct sweep){.faults = faults_open(), .seed = scenario_seed()};
    workloads_write();
}

/* So that whatever is made on first need exists. */
static void sweep_warm_up(struct sweep *sweep) {
    *sweep->error = '\0';
    sweep_use(sweep, CHECK_BYTES);
    REQUIRE(!*sweep->error);
}

static void tar_indexes_forget(void) {
    glob_t found = {0};
    glob("loaderd/*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        REQUIRE_OK(unlink(found.gl_pathv[i]));
    globfree(&found);
}

static const char *daemon_step(struct sweep *sweep, int64_t nth) {
    sweep_arm(sweep, nth);
    sweep_use(sweep, CHECK_BYTES);
    usage_await_level(sweep->daemon.pid, sweep->level);
    return sweep_disarm(sweep);
}

static const char *indexing_step(struct sweep *sweep, int64_t nth) {
    tar_indexes_forget();
    return daemon_step(sweep, nth);
}

/* Where the file system honours this, the daemon reads through io_uring. */
static const char *cold_step(struct sweep *sweep, int64_t nth) {
    int fd = open("wide.npy", O_RDONLY | O_CLOEXEC);
    REQUIRE(fd >= 0 && fdatasync(fd) == 0 && posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) == 0);
    close(fd);
    return daemon_step(sweep, nth);
}

static void daemon_sweep(struct sweep *sweep, enum workload workload, sweep_step *step) {
    sweep->workload = workload;
    sweep->daemon = daemon_start_program(FAULTY_DAEMON, NULL);
    sweep_warm_up(sweep);
    sweep->level = daemon_usage_at_rest(sweep->daemon.pid);
    sweep_run(sweep, step, 40);
    daemon_await_idle();
    daemon_stop(&sweep->daemon);
}

SCENARIO(fault_sweeps, each_call_of_a_running_daemon) {
    struct sweep sweep;
    sweep_start(&sweep);
    for (enum workload workload = 0; workload < WORKLOAD_COUNT; workload++)
        daemon_sweep(&sweep, workload, daemon_step);
    daemon_sweep(&sweep, WORKLOAD_PICTURES, indexing_step);
    daemon_sweep(&sweep, WORKLOAD_DIRECT, cold_step);
}

/* It must serve, or exit with 1 and say why. */
static const char *start_step(struct sweep *sweep, int64_t nth) {
    sweep_arm(sweep, nth);
    bool started = daemon_try_start(FAULTY_DAEMON, NULL, &sweep->daemon);
    const char *call = sweep_disarm(sweep);
    if (started) {
        sweep_warm_up(sweep);
        daemon_stop(&sweep->daemon);
        return call;
    }
    REQUIRE_EQ(process_wait(&sweep->daemon), W_EXITCODE(1, 0));
    REQUIRE(access(getenv("LOADERD_SOCKET"), F_OK) < 0);
    char *log = file_read("daemon.log");
    text_print(sweep->error, "its log: %s", log);
    free(log);
    return call;
}

SCENARIO(fault_sweeps, each_call_of_a_starting_daemon) {
    struct sweep sweep;
    sweep_start(&sweep);
    sweep_run(&sweep, start_step, 6);
}

static struct process daemon_start_failing(int64_t nth, CUresult code) {
    REQUIRE_OK(setenv("LOADERD_SIM_FAIL", TEXT("*:%lld:%d", (long long)nth, (int)code), 1));
    struct process daemon = daemon_start(NULL);
    REQUIRE_OK(unsetenv("LOADERD_SIM_FAIL"));
    return daemon;
}

static const char *daemon_driver_step(struct sweep *sweep, int64_t nth) {
    sweep->daemon = daemon_start_failing(nth, CUDA_ERROR_OUT_OF_MEMORY);
    sweep_use(sweep, CHECK_BYTES);
    daemon_await_idle();
    daemon_stop(&sweep->daemon);
    return gpu_state_sum(sweep->daemon.pid, "faults_fired") ? "of the driver" : NULL;
}

ROLE(undisturbed_trainer) {
    enum workload workload = (enum workload)strtoul(argument, NULL, 10);
    loaderd_stream *stream = workload_open(workload, true);
    workload_pass(workload, stream);
    workload_pass(workload, stream);
    loaderd_close(stream);
}

/* After this error no driver call works, so the daemon must exit. With a new one, the trainer notices
 * nothing. */
static const char *fatal_step(struct sweep *sweep, int64_t nth) {
    struct process doomed = daemon_start_failing(nth, CUDA_ERROR_ILLEGAL_ADDRESS);
    struct process trainer = role_start("undisturbed_trainer", TEXT("%d", sweep->workload));
    AWAIT(process_has_ended(doomed.pid) || process_has_ended(trainer.pid));
    /* One that meets the error only while it cleans up has no reason to fail. */
    REQUIRE_OK(kill(doomed.pid, SIGTERM));
    int status = process_wait(&doomed);
    REQUIRE(status == 0 || status == W_EXITCODE(1, 0) || status == SIGTERM);
    sweep->daemon = daemon_start(NULL);
    process_finish(&trainer);
    daemon_stop(&sweep->daemon);
    return gpu_state_sum(doomed.pid, "faults_fired") ? "of the driver" : NULL;
}

static const enum workload on_gpus[] = {WORKLOAD_STAGED, WORKLOAD_DIRECT, WORKLOAD_REPLICAS, WORKLOAD_TABLE};

SCENARIO(fault_sweeps, each_driver_call_of_the_daemon) {
    struct sweep sweep;
    sweep_start(&sweep);
    for (size_t i = 0; i < ARRAY_COUNT(on_gpus); i++) {
        sweep.workload = on_gpus[i];
        sweep_run(&sweep, daemon_driver_step, 24);
    }
}

SCENARIO(fault_sweeps, a_fatal_error_at_each_driver_call_of_the_daemon_loses_nothing) {
    struct sweep sweep;
    sweep_start(&sweep);
    REQUIRE_OK(setenv("LOADERD_TIMEOUT", "60", 1));
    for (sweep.workload = WORKLOAD_STAGED; sweep.workload <= WORKLOAD_DIRECT; sweep.workload++)
        sweep_run(&sweep, fatal_step, 24);
}

static const char *library_step(struct sweep *sweep, int64_t nth) {
    sweep_arm(sweep, nth);
    sweep_use(sweep, CHECK_BYTES);
    usage_await_level(getpid(), sweep->level);
    return sweep_disarm(sweep);
}

/* An array in memory is opened, and its stream loses the daemon. */
static const char *recovery_step(struct sweep *sweep, int64_t nth) {
    const int64_t shape[] = {WORKLOAD_SAMPLES, 8};
    loaderd_array *array = NULL;
    loaderd_stream *stream = NULL;
    uint8_t(*rows)[8];
    sweep_arm(sweep, nth);
    int rc = loaderd_array_create("uint8", ARRAY_COUNT(shape), shape, &array, (void **)&rows);
    for (int64_t sample = 0; rc == 0 && sample < WORKLOAD_SAMPLES; sample++)
        data_row_make("image", sample, rows[sample], sizeof *rows);
    rc = rc ?: array_try_open("\"batch_size\": 8, \"prefetch\": 1, \"devices\": \"cuda:0\"", array, &stream);
    if (rc == 0) {
        process_kill(&sweep->daemon);
        sweep->daemon = daemon_start(NULL);
        rc = workload_try_pass(WORKLOAD_STAGED, stream, CHECK_BYTES, NULL);
    }
    sweep_note(sweep, rc);
    loaderd_array_destroy(array);
    loaderd_close(stream);
    usage_await_level(getpid(), sweep->level);
    return sweep_disarm(sweep);
}

/* Each run has a name of its own, and so must start a daemon. */
static const char *embedded_step(struct sweep *sweep, int64_t nth) {
    REQUIRE_OK(setenv("LOADERD_EMBEDDED_ID", TEXT("%s-%lld", getenv("LOADERD_SIM_DIR"), (long long)nth), 1));
    loaderd_stream *stream = NULL;
    sweep_arm(sweep, nth);
    int rc = workload_try_open(sweep->workload, true, &stream);
    sweep_note(sweep, rc ?: workload_try_pass(sweep->workload, stream, CHECK_BYTES, NULL));
    loaderd_close(stream);
    usage_await_level(getpid(), sweep->level);
    REQUIRE(waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD);
    return sweep_disarm(sweep);
}

/* The checks' own driver calls would be counted, so bytes are left unread. */
static const char *library_driver_step(struct sweep *sweep, int64_t nth) {
    const struct sim_hooks *sim = sim_hooks();
    REQUIRE(sim);
    uint64_t fired = gpu_state_sum(getpid(), "faults_fired");
    sim->fail("*", (uint64_t)nth, CUDA_ERROR_OUT_OF_MEMORY);
    sweep_use(sweep, CHECK_ORDER);
    usage_await_level(getpid(), sweep->level);
    sim->fail("*", 0, 0);
    return gpu_state_sum(getpid(), "faults_fired") > fired ? "of the driver" : NULL;
}

static void library_sweep(struct sweep *sweep, sweep_step *step, unsigned stride) {
    sweep_warm_up(sweep);
    daemon_await_idle();
    AWAIT(mappings_count(getpid(), "memfd:loaderd") == 0);
    sweep->level = usage_read(getpid());
    sweep_run(sweep, step, stride);
}

SCENARIO(fault_sweeps, each_driver_call_of_the_library) {
    struct sweep sweep;
    sweep_start(&sweep);
    sweep.daemon = daemon_start(NULL);
    for (size_t i = 0; i < ARRAY_COUNT(on_gpus); i++) {
        sweep.workload = on_gpus[i];
        library_sweep(&sweep, library_driver_step, 12);
    }
    daemon_await_idle();
    daemon_stop(&sweep.daemon);
}

ROLE(faulty_consumer) {
    REQUIRE_OK(unsetenv("LD_PRELOAD"));
    struct sweep sweep;
    sweep_start(&sweep);
    sweep.daemon = daemon_start(NULL);
    for (sweep.workload = 0; sweep.workload < WORKLOAD_COUNT; sweep.workload++)
        library_sweep(&sweep, library_step, 12);
    sweep.workload = WORKLOAD_STAGED;
    library_sweep(&sweep, recovery_step, 12);
    daemon_await_idle();
    daemon_stop(&sweep.daemon);

    REQUIRE_OK(unsetenv("LOADERD_SOCKET"));
    REQUIRE_OK(setenv("LOADERD_DAEMON", TEXT("%s/loaderd", getenv("LOADERD_BUILD")), 1));
    sweep.workload = WORKLOAD_HOST;
    sweep.level = usage_read(getpid());
    sweep_run(&sweep, embedded_step, 24);
}

/* The faulty library has the real one's soname, and so takes its place. It replaces nothing of a sanitizer's.
 */
SCENARIO(fault_sweeps, each_call_of_the_library) {
    faults_open();
    REQUIRE_OK(setenv("LD_PRELOAD", TEXT("%s/tests/faulty-libloaderd.so", getenv("LOADERD_BUILD")), 1));
    REQUIRE_OK(setenv("ASAN_OPTIONS", TEXT("%s:verify_asan_link_order=0", getenv("ASAN_OPTIONS") ?: ""), 1));
    struct process consumer = role_start("faulty_consumer", "");
    process_finish(&consumer);
}
