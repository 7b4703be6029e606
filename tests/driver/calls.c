/* What every call passes through: the lock, counting, injected faults, and the tests' hooks. */
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/driver/internal.h"

struct sim sim = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static atomic_int owner_pid; /* Pairs with nothing: a forked child reads it before it dares to lock. */
static _Thread_local const char *current_call = "exit";
static const char *blocked_name;
static int exit_status;

static struct {
    const char *name;
    uint64_t calls_left;
    CUresult code;
} fault;

static struct counter {
    const char *function;
    uint64_t calls;
} counters[128];

void violation(const char *format, ...) {
    char text[256];
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    (void)snprintf(line, sizeof(line), "simulated driver: process %d: %s: %s\n", getpid(), current_call,
                   text);
    (void)fputs(line, stderr);
    machine_report(line);
    _exit(SIM_VIOLATION_STATUS);
}

uint64_t setting(const char *name, uint64_t fallback) {
    const char *text = getenv(name);
    if (!text || !*text)
        return fallback;
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (*end)
        violation("%s must be a whole number", name);
    return value;
}

static bool function_is(const char *function, const char *name) {
    size_t length = strcspn(function, "_");
    return name && strlen(name) == length && strncmp(function, name, length) == 0;
}

static void call_count(const char *function) {
    struct counter *counter = counters;
    while (counter->function && counter->function != function)
        counter++;
    counter->function = function;
    counter->calls++;
}

static CUresult fault_due(const char *function, unsigned kind) {
    if (fault.calls_left == 0)
        return CUDA_SUCCESS;
    bool counts = strcmp(fault.name, "*") == 0 ? !(kind & CALL_CLEAN_UP) : function_is(function, fault.name);
    if (!counts || --fault.calls_left > 0)
        return CUDA_SUCCESS;
    if (fault.code == CUDA_ERROR_ILLEGAL_ADDRESS) {
        sim.sticky = fault.code;
        streams_wake();
    }
    sim.usage.faults_fired++;
    machine_publish();
    return fault.code;
}

static void fault_from_environment(void) {
    static char name[64];
    const char *text = getenv("LOADERD_SIM_FAIL");
    if (!text || !*text)
        return;
    size_t length = strcspn(text, ":");
    if (!text[length] || length >= sizeof(name))
        violation("LOADERD_SIM_FAIL must be NAME:N or NAME:N:CODE");
    memcpy(name, text, length);
    char *end;
    fault.name = name;
    fault.calls_left = strtoull(text + length + 1, &end, 10);
    fault.code = *end == ':' ? (CUresult)strtol(end + 1, NULL, 10) : CUDA_ERROR_OUT_OF_MEMORY;
}

static void exit_note(int status, void *unused) {
    (void)unused;
    exit_status = status;
}

static void calls_start(void) {
    if (atomic_exchange(&owner_pid, getpid()) != 0)
        return;
    machine_join();
    fault_from_environment();
    if (on_exit(exit_note, NULL) != 0)
        violation("cannot watch for the exit");
}

/* A destructor, so that the program's own exit handlers have had their turn. */
__attribute__((destructor)) static void leaks_check(void) {
    if (atomic_load(&owner_pid) != getpid() || exit_status != 0)
        return;
    pthread_mutex_lock(&sim.lock);
    current_call = "exit";
    if (sim.sticky == CUDA_SUCCESS) {
        objects_require_none(NO_GPU, "at exit");
        for (int gpu = 0; gpu < SIM_MAX_GPUS; gpu++)
            if (sim.usage.contexts[gpu])
                violation("the context of GPU %d is still alive at exit", gpu);
    }
    pthread_mutex_unlock(&sim.lock);
}

CUresult call_begin(const char *function, unsigned kind) {
    current_call = function;
    int owner = atomic_load(&owner_pid);
    if (owner != 0 && owner != getpid())
        violation("CUDA is used in a child forked after cuInit");
    pthread_mutex_lock(&sim.lock);
    if (kind & CALL_BEFORE_INIT)
        calls_start();
    else if (!sim.started)
        return CUDA_ERROR_NOT_INITIALIZED;
    call_count(function);
    while (function_is(function, blocked_name))
        pthread_cond_wait(&sim.changed, &sim.lock);
    CUresult result = fault_due(function, kind);
    if (sim.sticky != CUDA_SUCCESS && kind != CALL_CLEAN_UP && kind != CALL_BEFORE_INIT)
        return sim.sticky;
    if (result == CUDA_SUCCESS && (kind & CALL_IN_CONTEXT) && current_gpu() == NO_GPU)
        violation("no context is current");
    return result;
}

void call_end(const CUresult *refusal) {
    (void)refusal;
    pthread_mutex_unlock(&sim.lock);
}

static void hook_usage(struct sim_usage *out) {
    pthread_mutex_lock(&sim.lock);
    *out = sim.usage;
    pthread_mutex_unlock(&sim.lock);
}

static void hook_fail(const char *name, uint64_t nth, int code) {
    pthread_mutex_lock(&sim.lock);
    fault.name = name;
    fault.calls_left = nth;
    fault.code = (CUresult)code;
    pthread_mutex_unlock(&sim.lock);
}

static uint64_t hook_calls(const char *name) {
    uint64_t calls = 0;
    pthread_mutex_lock(&sim.lock);
    for (const struct counter *counter = counters; counter->function; counter++)
        if (function_is(counter->function, name))
            calls = counter->calls;
    pthread_mutex_unlock(&sim.lock);
    return calls;
}

static void hook_block(const char *name) {
    pthread_mutex_lock(&sim.lock);
    blocked_name = name;
    pthread_cond_broadcast(&sim.changed);
    pthread_mutex_unlock(&sim.lock);
}

static void hook_pause(bool paused) {
    pthread_mutex_lock(&sim.lock);
    sim.paused = paused;
    streams_wake();
    pthread_mutex_unlock(&sim.lock);
}

EXPORTED const struct sim_hooks loaderd_sim_hooks = {
    .usage = hook_usage, .fail = hook_fail, .calls = hook_calls, .block = hook_block, .pause = hook_pause};
