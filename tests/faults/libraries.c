/* Fails the daemon's calls of its other libraries, and jansson's own allocations. */
#include <errno.h>
#include <jansson.h>
#include <liburing.h>
#include <stdlib.h>
#include <uv.h>
#include <zlib.h>

#include "tests/faults/inject.h"

// clang-format off
WRAP(int, uv_loop_init, (uv_loop_t *loop), (loop), UV_ENFILE, ENFILE)
WRAP(int, uv_signal_start, (uv_signal_t *signal, uv_signal_cb run, int number), (signal, run, number), UV_ENOMEM, ENOMEM)
WRAP(int, uv_poll_init, (uv_loop_t *loop, uv_poll_t *poll, int fd), (loop, poll, fd), UV_ENOMEM, ENOMEM)
WRAP(int, io_uring_submit, (struct io_uring *ring), (ring), -EAGAIN, EAGAIN)
WRAP(int, inflateInit2_, (z_streamp stream, int bits, const char *version, int bytes),
     (stream, bits, version, bytes), Z_MEM_ERROR, ENOMEM)
// clang-format on

WRAPPER(int, io_uring_queue_init, (unsigned entries, struct io_uring *ring, unsigned flags)) {
    if (faults_get()->victim_inode)
        return -EPERM;
    return fault_strikes("io_uring_queue_init", ENOMEM) ? -ENOMEM
                                                        : __real_io_uring_queue_init(entries, ring, flags);
}

/* This malloc is the wrapped one. */
__attribute__((constructor)) static void json_allocations_count(void) {
    json_set_alloc_funcs(malloc, free);
}
