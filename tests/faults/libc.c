/* Fails the product's calls of the C library. Those that only give something back, such as close, never fail.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include "tests/faults/inject.h"

static struct faults unsteered, *faults = &unsteered; /* Set before main. */

struct faults *faults_get(void) {
    return faults;
}

bool fault_strikes(const char *call, int code) {
    /* Relaxed, lest it order the product's threads and hide their races from the sanitizer. */
    if (atomic_fetch_sub_explicit(&faults->countdown, 1, memory_order_relaxed) != 1)
        return false;
    snprintf(faults->failed_call, sizeof faults->failed_call, "%s", call);
    faults->fired = true;
    errno = code;
    return true;
}

// clang-format off
WRAP(void *, malloc, (size_t bytes), (bytes), NULL, ENOMEM)
WRAP(void *, calloc, (size_t count, size_t bytes), (count, bytes), NULL, ENOMEM)
WRAP(void *, realloc, (void *old, size_t bytes), (old, bytes), NULL, ENOMEM)
WRAP(void *, reallocarray, (void *old, size_t count, size_t bytes), (old, count, bytes), NULL, ENOMEM)
WRAP(void *, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes), NULL, ENOMEM)
WRAP(char *, strdup, (const char *text), (text), NULL, ENOMEM)
WRAP(char *, getcwd, (char *path, size_t bytes), (path, bytes), NULL, ENOMEM)
WRAP(char *, realpath, (const char *path, char *out), (path, out), NULL, ENOMEM)
WRAP(int, glob, (const char *pattern, int flags, int (*failed)(const char *, int), glob_t *out),
     (pattern, flags, failed, out), GLOB_NOSPACE, ENOMEM)

WRAP(FILE *, fopen, (const char *path, const char *mode), (path, mode), NULL, ENFILE)
WRAP(FILE *, fdopen, (int fd, const char *mode), (fd, mode), NULL, ENOMEM)
WRAP(size_t, fwrite, (const void *from, size_t bytes, size_t count, FILE *file), (from, bytes, count, file), 0, ENOSPC)
WRAP(DIR *, opendir, (const char *path), (path), NULL, ENFILE)
WRAP(struct dirent *, readdir, (DIR *folder), (folder), NULL, EIO)
WRAP(int, mkdir, (const char *path, mode_t mode), (path, mode), -1, ENOSPC)
WRAP(int, mkostemp, (char *path, int flags), (path, flags), -1, ENOSPC)
WRAP(int, rename, (const char *from, const char *to), (from, to), -1, ENOSPC)
WRAP(int, access, (const char *path, int mode), (path, mode), -1, ENOMEM)
WRAP(int, stat, (const char *path, struct stat *out), (path, out), -1, ENOMEM)
WRAP(int, lstat, (const char *path, struct stat *out), (path, out), -1, ENOMEM)
WRAP(int, fstat, (int fd, struct stat *out), (fd, out), -1, ENOMEM)
WRAP(int, fstatat, (int fd, const char *path, struct stat *out, int flags), (fd, path, out, flags), -1, ENOMEM)
WRAP(int, statx, (int fd, const char *path, int flags, unsigned mask, struct statx *out),
     (fd, path, flags, mask, out), -1, ENOMEM)
WRAP(int, statfs, (const char *path, struct statfs *out), (path, out), -1, ENOMEM)
WRAP(ssize_t, read, (int fd, void *to, size_t bytes), (fd, to, bytes), -1, EIO)
WRAP(int, posix_fadvise, (int fd, off_t offset, off_t bytes, int advice), (fd, offset, bytes, advice), EINVAL, EINVAL)

WRAP(int, memfd_create, (const char *name, unsigned flags), (name, flags), -1, ENFILE)
WRAP(int, ftruncate, (int fd, off_t bytes), (fd, bytes), -1, ENOMEM)
WRAP(int, fallocate, (int fd, int mode, off_t offset, off_t bytes), (fd, mode, offset, bytes), -1, ENOMEM)
WRAP(int, madvise, (void *start, size_t bytes, int advice), (start, bytes, advice), -1, ENOMEM)

WRAP(int, socket, (int domain, int type, int protocol), (domain, type, protocol), -1, ENFILE)
WRAP(int, bind, (int fd, const struct sockaddr *to, socklen_t bytes), (fd, to, bytes), -1, ENOMEM)
WRAP(int, listen, (int fd, int backlog), (fd, backlog), -1, ENOMEM)
WRAP(int, connect, (int fd, const struct sockaddr *to, socklen_t bytes), (fd, to, bytes), -1, ENOMEM)
WRAP(int, accept4, (int fd, struct sockaddr *from, socklen_t *bytes, int flags), (fd, from, bytes, flags), -1, ENOMEM)
WRAP(int, getsockopt, (int fd, int level, int name, void *out, socklen_t *bytes), (fd, level, name, out, bytes), -1, ENOMEM)
WRAP(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags), (fd, message, flags), -1, ENOMEM)
WRAP(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags), (fd, message, flags), -1, ENOMEM)
WRAP(int, poll, (struct pollfd *fds, nfds_t count, int wait_ms), (fds, count, wait_ms), -1, ENOMEM)
WRAP(int, ppoll, (struct pollfd *fds, nfds_t count, const struct timespec *wait, const sigset_t *mask),
     (fds, count, wait, mask), -1, ENOMEM)
WRAP(int, eventfd, (unsigned value, int flags), (value, flags), -1, ENFILE)
WRAP(int, pipe2, (int *fds, int flags), (fds, flags), -1, ENFILE)

WRAP(int, pthread_create, (pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *), void *argument),
     (thread, options, run, argument), EAGAIN, EAGAIN)
WRAP(int, posix_spawn, (pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *options, char *const *argv, char *const *environment),
     (pid, path, actions, options, argv, environment), EAGAIN, EAGAIN)
WRAP(int, sched_getaffinity, (pid_t pid, size_t bytes, cpu_set_t *out), (pid, bytes, out), -1, EINVAL)
WRAP(int, sched_setaffinity, (pid_t pid, size_t bytes, const cpu_set_t *set), (pid, bytes, set), -1, EINVAL)
WRAP(int, setrlimit, (int resource, const struct rlimit *limit), (resource, limit), -1, EPERM)
WRAP(ssize_t, getrandom, (void *to, size_t bytes, unsigned flags), (to, bytes, flags), -1, ENOSYS)
// clang-format on

WRAPPER(int, asprintf, (char **out, const char *format, ...)) {
    va_list arguments;
    va_start(arguments, format);
    int length = fault_strikes("asprintf", ENOMEM) ? -1 : vasprintf(out, format, arguments);
    va_end(arguments);
    return length;
}

WRAPPER(int, open, (const char *path, int flags, ...)) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return fault_strikes("open", ENFILE) ? -1 : __real_open(path, flags, mode);
}

/* It passes on a third argument whether or not there is one, as the C library's own does. */
WRAPPER(int, fcntl, (int fd, int command, ...)) {
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    return fault_strikes("fcntl", EMFILE) ? -1 : __real_fcntl(fd, command, argument);
}

static bool is_victim(int fd) {
    struct stat status;
    return faults->victim_inode && __real_fstat(fd, &status) == 0 && status.st_ino == faults->victim_inode;
}

WRAPPER(void *, mmap, (void *start, size_t bytes, int rights, int flags, int fd, off_t offset)) {
    if (is_victim(fd)) {
        errno = ENODEV;
        return MAP_FAILED;
    }
    return fault_strikes("mmap", ENOMEM) ? MAP_FAILED : __real_mmap(start, bytes, rights, flags, fd, offset);
}

WRAPPER(ssize_t, preadv2, (int fd, const struct iovec *parts, int count, off_t offset, int flags)) {
    if (is_victim(fd)) {
        errno = EOPNOTSUPP;
        return -1;
    }
    return fault_strikes("preadv2", EIO) ? -1 : __real_preadv2(fd, parts, count, offset, flags);
}

WRAPPER(ssize_t, pread, (int fd, void *to, size_t bytes, off_t offset)) {
    if (is_victim(fd)) {
        faults->hanging_reads++;
        while (faults->victim_hangs)
            usleep(10000);
        faults->hanging_reads--;
        errno = faults->victim_errno;
        if (errno)
            return -1;
    }
    return fault_strikes("pread", EIO) ? -1 : __real_pread(fd, to, bytes, offset);
}

__attribute__((constructor)) static void faults_map(void) {
    const char *path = getenv("LOADERD_FAULTS");
    int fd = path ? __real_open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        abort();
    faults = __real_mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (faults == MAP_FAILED)
        abort();
    close(fd);
}
