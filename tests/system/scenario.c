/* The binary's entry point, and the checks that scenarios make. */
#include "tests/system/scenario.h"

#include <fcntl.h>
#include <ftw.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/system/gpu.h"
#include "tests/system/process.h"

enum {
    EXIT_SKIPPED = 77,
    PAUSE_MS = 1,
    ROLE_LIMIT_S = 180
};

static struct role *roles; /* Written before main. */

void role_register(struct role *role) {
    role->next = roles;
    roles = role;
}

static int role_run(const char *name, const char *argument) {
    alarm(scenario_is_full() ? 0 : ROLE_LIMIT_S);
    for (const struct role *role = roles; role; role = role->next) {
        if (strcmp(role->name, name) == 0) {
            role->run(argument);
            return 0;
        }
    }
    FAIL("no role is called %s", name);
}

int main(int argc, char **argv) {
    if (argc == 4 && strcmp(argv[1], "--role") == 0)
        return role_run(argv[2], argv[3]);
    struct criterion_test_set *tests = criterion_initialize();
    bool passed = !criterion_handle_args(argc, argv, true) || criterion_run_all_tests(tests);
    criterion_finalize(tests);
    return !passed;
}

static int entry_remove(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

/* What the scenario's daemons logged explains most failures. */
static int log_show(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)walk;
    const char *suffix = strrchr(path, '.');
    if (type == FTW_F && suffix && strcmp(suffix, ".log") == 0) {
        char *text = file_read(path);
        size_t length = strlen(text);
        fprintf(stderr, "--- %s\n%s", path, text + (length > TEXT_BYTES ? length - TEXT_BYTES : 0));
        free(text);
    }
    return 0;
}

/* Makes an empty folder current, and keeps the scenario from every daemon that is not its own. */
static void folder_enter(char *template) {
    char *build = realpath(getenv("LOADERD_BUILD") ?: "build", NULL);
    cr_assert(build, "set LOADERD_BUILD to the folder that holds loaderd");
    cr_assert(mkdtemp(template) && chdir(template) == 0);
    cr_assert(setenv("LOADERD_BUILD", build, 1) == 0);
    cr_assert(setenv("LOADERD_SOCKET", TEXT("%s/socket", template), 1) == 0);
    cr_assert(setenv("LOADERD_EMBEDDED_ID", strrchr(template, '/') + 1, 1) == 0);
    cr_assert(setenv("XDG_RUNTIME_DIR", template, 1) == 0);
    cr_assert(setenv("XDG_CACHE_HOME", template, 1) == 0);
    cr_assert(setenv("LOADERD_SIM_DIR", template, 1) == 0);
    if (!gpu_is_real())
        cr_assert(unsetenv("CUDA_VISIBLE_DEVICES") == 0);
    /* With this set, Criterion's sandbox would take the new process for one of its own. */
    cr_assert(unsetenv("BXFI_MAP") == 0);
    free(build);
}

void scenario_run(const char *name) {
    char folder[] = "/tmp/loaderd-test-XXXXXX";
    folder_enter(folder);
    struct process process =
        process_start((const char *[]){"/proc/self/exe", "--role", name, "", NULL}, "out");
    int status = process_wait(&process);
    bool skipped = WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED;
    bool violated = access("violations", F_OK) == 0;
    char *output = file_read("out");
    const char *why = TEXT("%.200s", output);
    bool failed = violated || (status != 0 && !skipped);
    if (failed || scenario_is_full())
        fprintf(stderr, "--- %s\n%s", name, output);
    if (failed)
        nftw(".", log_show, 8, FTW_PHYS);
    free(output);
    cr_assert(nftw(folder, entry_remove, 8, FTW_DEPTH | FTW_PHYS) == 0);
    cr_assert(!violated, "a process broke a rule of the simulated driver");
    if (skipped) {
        fprintf(stderr, "%s skipped: %s\n", name, why);
        cr_skip_test("%s", why);
    }
    cr_assert(status == 0, "the scenario ended with wait status %#x", (unsigned)status);
}

void scenario_skip(const char *why) {
    fputs(why, stderr);
    _exit(EXIT_SKIPPED);
}

void scenario_fail(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, "\n  the library's last error: %s\n", loaderd_error());
    va_end(arguments);
    _exit(1);
}

void require_equal(const char *file, int line, const char *what, int64_t got, int64_t want) {
    if (got != want)
        scenario_fail(file, line, "%s is %lld, not %lld", what, (long long)got, (long long)want);
}

void require_text(const char *file, int line, const char *text, const char *part) {
    if (!text || !strstr(text, part))
        scenario_fail(file, line, "\"%s\" is not in: %s", part, text ?: "(no text)");
}

void await_pause(const char *file, int line, const char *what, unsigned tries) {
    /* Longer and longer, since a condition may start a program. */
    unsigned pause_ms = PAUSE_MS + tries;
    if (tries * (tries / 2 + PAUSE_MS) > DEADLINE_MS)
        scenario_fail(file, line, "never became true: %s", what);
    poll(NULL, 0, (int)pause_ms);
}

char *text_print(char *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(buffer, TEXT_BYTES, format, arguments);
    va_end(arguments);
    REQUIRE(length >= 0 && length < TEXT_BYTES);
    return buffer;
}

char *file_read(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file)
        FAIL("cannot open %s: %m", path);
    char *text = NULL;
    size_t capacity = 0;
    if (getdelim(&text, &capacity, '\0', file) < 0) {
        free(text);
        text = strdup("");
    }
    fclose(file);
    REQUIRE(text);
    return text;
}

unsigned scenario_seed(void) {
    unsigned seed = (unsigned)strtoul(getenv("LOADERD_TEST_SEED") ?: "1", NULL, 0);
    fprintf(stderr, "LOADERD_TEST_SEED=%u\n", seed);
    return seed;
}

bool scenario_is_full(void) {
    return strcmp(getenv("LOADERD_SOAK") ?: "", "1") == 0;
}
