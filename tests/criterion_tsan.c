/* Lets Criterion run under ThreadSanitizer on x86-64. Only those builds link this file.
 *
 * Criterion's sandbox maps the memory it shares with each test at 0x200000000000 + (rand_r() << 24), and
 * crashes if no such address is free. ThreadSanitizer reserves nearly all of them, so the sandbox's draws are
 * steered into the range that is left to the program, below where the kernel loads executables. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum {
    FIRST_FREE_DRAW = (0x550000000000 - 0x200000000000) >> 24,
    FREE_DRAWS = 0x5000,
};

int rand_r(unsigned *seed) {
    int (*next)(unsigned *) = (int (*)(unsigned *))dlsym(RTLD_NEXT, "rand_r");
    int draw = next(seed);
    Dl_info caller;
    if (dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libcriterion"))
        return FIRST_FREE_DRAW + draw % FREE_DRAWS;
    return draw;
}
