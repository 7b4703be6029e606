/* libFuzzer's entry points, the temporary folder, and the checks that hold for every input. */
#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <ftw.h>
#include <jansson.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util.h"

#define MEMFD_BYTES (64 * KIB)
#define MOST_DESCRIPTORS 64

static char folder[PATH_MAX];
static int folder_fd;

void fuzz_fail(const char *what, const char *file, int line) {
    fprintf(stderr, "%s:%d: does not hold: %s\n", file, line, what);
    abort();
}

void fuzz_check_message(const char *text) {
    json_t *utf8 = json_string(text);
    fuzz_require(utf8);
    json_decref(utf8);
    for (; *text; text++)
        fuzz_require((uint8_t)*text >= ' ' && *text != 0x7f);
}

bool fuzz_passed(int rc, const struct error *err) {
    if (rc < 0) {
        fuzz_require(err->code == rc && err->text[0]);
        fuzz_check_message(err->text);
    }
    return rc == 0;
}

struct cursor fuzz_piece(struct cursor *input) {
    const uint8_t *end = memmem(input->next, input->left_bytes, FUZZ_SEPARATOR, strlen(FUZZ_SEPARATOR));
    struct cursor piece = {input->next, end ? (size_t)(end - input->next) : input->left_bytes};
    cursor_take(input, piece.left_bytes);
    cursor_skip(input, FUZZ_SEPARATOR);
    return piece;
}

uint8_t *fuzz_copy(struct cursor bytes) {
    uint8_t *copy = malloc(bytes.left_bytes);
    fuzz_require(copy);
    return memcpy(copy, bytes.next, bytes.left_bytes);
}

const char *fuzz_folder(void) {
    return folder;
}

static void bytes_write(int fd, struct cursor bytes) {
    fuzz_require(fd >= 0 && write(fd, bytes.next, bytes.left_bytes) == (ssize_t)bytes.left_bytes);
}

/* A new file each time, because ext4 flushes one that was truncated and written again. */
void fuzz_write(const char *name, struct cursor bytes) {
    unlinkat(folder_fd, name, 0);
    int fd = openat(folder_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bytes_write(fd, bytes);
    close(fd);
}

/* seeds.py leaves them beside the program, as pieces: a name, its bytes, and so on. Folders end in a slash.
 */
void fuzz_write_datasets(void) {
    static uint8_t bytes[MIB];
    char program[PATH_MAX], name[2 * PATH_MAX];
    fuzz_require(realpath("/proc/self/exe", program));
    snprintf(name, sizeof name, "%s/seeds/datasets", dirname(program));
    FILE *file = fopen(name, "re");
    fuzz_require(file);
    struct cursor rest = {bytes, fread(bytes, 1, sizeof bytes, file)};
    fuzz_require(feof(file));
    fclose(file);
    while (rest.left_bytes) {
        struct cursor path = fuzz_piece(&rest), content = fuzz_piece(&rest);
        int length = snprintf(name, sizeof name, "%.*s", (int)path.left_bytes, path.next);
        if (name[length - 1] == '/')
            fuzz_require(mkdirat(folder_fd, name, 0700) == 0);
        else
            fuzz_write(name, content);
    }
}

int fuzz_memfd(struct cursor bytes, int seals) {
    int fd = memfd_create("fuzz", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bytes_write(fd, bytes);
    fuzz_require(ftruncate(fd, (off_t)max_u64(bytes.left_bytes, MEMFD_BYTES)) == 0);
    fuzz_require(fcntl(fd, F_ADD_SEALS, seals) == 0);
    return fd;
}

static int entry_remove(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void folder_remove(void) {
    nftw(folder, entry_remove, 8, FTW_DEPTH | FTW_PHYS);
}

static void folder_create(void) {
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/loaderd-fuzz-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    fuzz_require(mkdtemp(name) && realpath(name, folder));
    folder_fd = open(folder, O_DIRECTORY | O_CLOEXEC);
    fuzz_require(folder_fd >= 0 && atexit(folder_remove) == 0);
    /* Neither the user's cache nor a GPU is the inputs' to use. */
    fuzz_require(setenv("XDG_CACHE_HOME", folder, 1) == 0 && setenv("CUDA_VISIBLE_DEVICES", "", 1) == 0);
}

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer's signature.
int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    folder_create();
    fuzz_start();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    fuzz_one((struct cursor){data, bytes});
    /* Leaked descriptors would end in nothing but refusals, which look like a clean run. */
    int lowest_free = dup(folder_fd);
    fuzz_require(lowest_free >= 0 && lowest_free < MOST_DESCRIPTORS);
    close(lowest_free);
    return 0;
}
