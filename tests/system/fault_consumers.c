/* Consumers die, stall or crowd in, and the others go on. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/system/fault_support.h"

enum {
    VISITORS = 4,
    LONGEST_LIFE_US = 40000,
    BYSTANDER_EPOCHS = 20
};

SCENARIO(fault_consumers, killed_at_random_moments_they_leave_nothing_behind) {
    gpu_skip_if_real("counting pinned and device memory");
    unsigned seed = scenario_seed(), kills = scenario_is_full() ? 1000 : 40;
    workloads_write();
    struct process daemon = daemon_start(NULL);
    for (enum workload workload = 0; workload < WORKLOAD_COUNT; workload++) {
        loaderd_stream *stream = workload_open(workload, false);
        workload_pass(workload, stream);
        loaderd_close(stream);
    }
    struct usage level = daemon_usage_at_rest(daemon.pid);
    uint64_t pinned_bytes = gpu_state_sum(daemon.pid, "pinned_bytes");

    loaderd_stream *bystander = workload_open(WORKLOAD_STAGED, true);
    struct process visitors[VISITORS];
    for (unsigned round = 0; round < kills / VISITORS; round++) {
        /* The last one started is killed first, and most often while it opens. */
        for (size_t i = 0; i < VISITORS; i++)
            visitors[i] = workload_visitor_start((unsigned)rand_r(&seed));
        for (size_t i = VISITORS; i-- > 0;) {
            usleep((unsigned)rand_r(&seed) % (LONGEST_LIFE_US >> 2 * i));
            workload_visitor_kill(&visitors[i]);
        }
        workload_pass(WORKLOAD_STAGED, bystander);
    }
    loaderd_close(bystander);

    daemon_await_idle();
    usage_await_level(daemon.pid, level);
    AWAIT(gpu_state_sum(daemon.pid, "pinned_bytes") == pinned_bytes);
    AWAIT(gpu_state_sum(daemon.pid, "device_bytes") == 0);
    daemon_stop(&daemon);
}

/* A rate cannot be tested on a busy machine, so this shows what keeps it: while the bystander rests, every
 * thread of the daemon sleeps, and the stalled peers hold up none of its epochs. */
static void stalled_peers_cost_nothing(pid_t daemon) {
    loaderd_stream *bystander = workload_open(WORKLOAD_STAGED, true);
    for (int epoch = 0; epoch < BYSTANDER_EPOCHS; epoch++)
        workload_pass(WORKLOAD_STAGED, bystander);
    REQUIRE_OK(daemon_control("tune staged priority=2"));
    AWAIT(process_sleeps(daemon));
    loaderd_close(bystander);
}

ROLE(stoppable_trainer) {
    loaderd_stream *stream = workload_open(WORKLOAD_REPLICAS, true);
    role_pause();
    while (access("continued", F_OK) < 0)
        workload_pass(WORKLOAD_REPLICAS, stream);
    workload_pass(WORKLOAD_REPLICAS, stream);
    loaderd_close(stream);
}

SCENARIO(fault_consumers, a_stopped_one_costs_the_others_nothing_and_can_go_on) {
    unsigned seed = scenario_seed();
    workloads_write();
    struct process daemon = daemon_start("\"pin_budget_bytes\": 0"),
                   trainer = role_start("stoppable_trainer", "");
    process_await_pause(&trainer);
    process_resume(&trainer);
    usleep((unsigned)rand_r(&seed) % LONGEST_LIFE_US);
    int status;
    REQUIRE_OK(kill(trainer.pid, SIGSTOP));
    REQUIRE(waitpid(trainer.pid, &status, WUNTRACED) == trainer.pid && WIFSTOPPED(status));
    stalled_peers_cost_nothing(daemon.pid);
    REQUIRE_OK(symlink(".", "continued"));
    REQUIRE_OK(kill(trainer.pid, SIGCONT));
    process_finish(&trainer);
    daemon_stop(&daemon);
}

/* True once the daemon has stopped listening to the socket, which it must if its answers are not read. */
static bool flood_is_dammed(int socket, pid_t daemon, unsigned *pings) {
    bool slept = process_sleeps(daemon);
    unsigned before = *pings;
    int rc;
    while ((rc = wire_send(socket, PROTO_PING, NULL, 0, -1)) == 0)
        REQUIRE(++*pings < 1000000);
    REQUIRE_EQ(rc, -EAGAIN);
    return slept && *pings == before;
}

SCENARIO(fault_consumers, one_that_never_reads_its_socket_costs_the_others_nothing) {
    workloads_write();
    struct process daemon = daemon_start(NULL);
    struct wire_message message;
    int mute = raw_connect(), deaf = raw_connect();
    REQUIRE_OK(raw_greet(deaf, &message));
    raw_open(deaf, SMALL_DATA ", 'batch_size': 1, 'prefetch': 63");
    unsigned pings = 0;
    AWAIT(flood_is_dammed(deaf, daemon.pid, &pings));
    stalled_peers_cost_nothing(daemon.pid);
    while (pings--)
        REQUIRE_OK(raw_await(deaf, PROTO_PONG, &message));
    close(mute);
    close(deaf);
    daemon_await_idle();
    daemon_stop(&daemon);
}

static void descriptors_limit(pid_t pid, rlim_t count) {
    struct rlimit limit;
    REQUIRE_OK(prlimit(pid, RLIMIT_NOFILE, NULL, &limit));
    limit.rlim_cur = min_u64(count, limit.rlim_max);
    REQUIRE_OK(prlimit(pid, RLIMIT_NOFILE, &limit, NULL));
}

SCENARIO(fault_consumers, many_streams_run_at_once_and_the_next_is_refused_with_the_numbers) {
    gpu_skip_if_real("hundreds of rings");
    loaderd_stream *streams[256], *refused;
    size_t count = scenario_is_full() ? ARRAY_COUNT(streams) : 36;
    descriptors_limit(0, RLIM_INFINITY);
    workloads_write();
    struct process daemon = daemon_start(TEXT("\"max_streams\": %zu", count));
    for (size_t i = 0; i < count; i++)
        streams[i] = workload_open(i % WORKLOAD_COUNT, false);
    REQUIRE_EQ(daemon_load().streams, count);
    REQUIRE_EQ(workload_try_open(WORKLOAD_HOST, false, &refused), -EUSERS);
    REQUIRE_TEXT(loaderd_error(), TEXT("%zu open streams", count));
    for (size_t i = 0; i < count; i++)
        workload_pass(i % WORKLOAD_COUNT, streams[i]);
    for (size_t i = 0; i < count; i++)
        loaderd_close(streams[i]);
    daemon_await_idle();
    daemon_stop(&daemon);
}

/* Allows the process one more descriptor each time, so that every one that an open needs is the first
 * lacking. */
static void descriptors_run_out(bool in_daemon, enum workload workload) {
    gpu_skip_if_real("a driver that opens no descriptors of its own accord");
    struct process daemon = daemon_start(NULL);
    pid_t pid = in_daemon ? daemon.pid : getpid();
    loaderd_stream *bystander = workload_open(WORKLOAD_STAGED, true), *newcomer;
    workload_pass(WORKLOAD_STAGED, bystander);
    struct daemon_load load = daemon_load();
    unsigned refusals = 0;
    for (unsigned limit = descriptor_first_free(pid);; limit++, refusals++) {
        descriptors_limit(pid, limit);
        int rc = workload_try_open(workload, false, &newcomer);
        const char *error = TEXT("%s", loaderd_error());
        if (in_daemon)
            workload_pass(WORKLOAD_STAGED, bystander);
        descriptors_limit(pid, RLIM_INFINITY);
        if (rc == 0)
            break;
        REQUIRE_EQ(rc, -EMFILE);
        REQUIRE_TEXT(error, "ulimit -n");
        if (in_daemon)
            REQUIRE_TEXT(error, TEXT(" %u ", limit));
        daemon_await_load(load);
    }
    REQUIRE(refusals > 1);
    workload_pass(workload, newcomer);
    workload_pass(WORKLOAD_STAGED, bystander);
    loaderd_close(newcomer);
    loaderd_close(bystander);
    daemon_stop(&daemon);
}

SCENARIO(fault_consumers, a_daemon_out_of_descriptors_refuses_the_newcomer_with_the_numbers) {
    workloads_write();
    descriptors_run_out(true, WORKLOAD_PICTURES);
    descriptors_run_out(true, WORKLOAD_MEGATRON);
}

SCENARIO(fault_consumers, a_consumer_out_of_descriptors_is_told_so) {
    workloads_write();
    descriptors_run_out(false, WORKLOAD_HOST);
}
