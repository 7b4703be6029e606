/* Runs each test's body in a process of its own, inside an empty folder.
 *
 * Criterion ignores how a test's process exits, which is when the sanitizers and the simulated driver give
 * their verdict, and its threads would blur our counts. So the binary starts itself again in a role. */
#pragma once

#include <criterion/criterion.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "client/loaderd.h"

struct role {
    const char *name;
    void (*run)(const char *argument);
    struct role *next;
};

void role_register(struct role *role);
void scenario_run(const char *name);

/* Defines what a process from role_start does. */
#define ROLE(id)                                                                                             \
    static void role_##id(const char *argument);                                                             \
    __attribute__((constructor)) static void role_register_##id(void) {                                      \
        static struct role role = {.name = #id, .run = role_##id};                                           \
        role_register(&role);                                                                                \
    }                                                                                                        \
    static void role_##id(__attribute__((unused)) const char *argument)

/* Defines a test. It passes if its process exits cleanly. */
#define SCENARIO(suite, name)                                                                                \
    Test(suite, name) {                                                                                      \
        scenario_run(#suite "_" #name);                                                                      \
    }                                                                                                        \
    ROLE(suite##_##name)

_Noreturn void scenario_skip(const char *why);
_Noreturn void scenario_fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* These end the process when they fail, and work on any thread. */
#define FAIL(...) scenario_fail(__FILE__, __LINE__, __VA_ARGS__)
#define REQUIRE(condition) ((condition) ? (void)0 : FAIL("not true: %s", #condition))
#define REQUIRE_EQ(got, want) require_equal(__FILE__, __LINE__, #got, (int64_t)(got), (int64_t)(want))
#define REQUIRE_OK(call) REQUIRE_EQ(call, 0)
#define REQUIRE_TEXT(text, part) require_text(__FILE__, __LINE__, text, part)

void require_equal(const char *file, int line, const char *what, int64_t got, int64_t want);
void require_text(const char *file, int line, const char *text, const char *part);

/* Every wait gives up after this long. */
#define DEADLINE_MS 60000

/* Polls a state of another process or thread that raises no event. */
#define AWAIT(condition)                                                                                     \
    for (unsigned tries_ = 0; !(condition); tries_++)                                                        \
    await_pause(__FILE__, __LINE__, #condition, tries_)

void await_pause(const char *file, int line, const char *what, unsigned tries);

/* Formats into a buffer that lives until the end of the enclosing block. */
#define TEXT_BYTES 8192
#define TEXT(...) text_print((char[TEXT_BYTES]){0}, __VA_ARGS__)

char *text_print(char *buffer, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The contents of a small file, which the caller frees. */
char *file_read(const char *path);

/* $LOADERD_TEST_SEED or a fixed seed, printed so that a failure can be repeated. */
unsigned scenario_seed(void);

/* With LOADERD_SOAK=1 the long tests run at full size, without a time limit, and show their output. */
bool scenario_is_full(void);
