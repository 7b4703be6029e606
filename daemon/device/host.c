/* The host back end: the consumer maps the very memory that batches are collated in. */
#include <assert.h>
#include <fcntl.h>

#include "daemon/device/backend.h"

static int host_acquire(const struct uuid *uuid, struct device **out, struct error *err) {
    static struct device host = {.ops = &host_ops};
    (void)uuid;
    (void)err;
    *out = &host;
    return 0;
}

static int host_ring_create(struct device_ring *ring, const struct ring_request *request, struct error *err) {
    assert(request->staging->fd >= 0);
    ring->export.fd = fcntl(request->staging->fd, F_DUPFD_CLOEXEC, 0);
    if (ring->export.fd < 0)
        return error_set(err, -errno, "cannot share the batches' memory: %m; raise the limit of open files");
    ring->export.bytes = request->staging->bytes;
    ring->export.offset_bytes = request->offset_bytes;
    ring->export.stride_bytes = request->stride_bytes;
    return 0;
}

const struct device_ops host_ops = {.acquire = host_acquire, .ring_create = host_ring_create};
