#include "daemon/control/listener.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/wire.h"

static int socket_create(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int bind_private(int fd, const struct sockaddr_un *address, socklen_t address_bytes) {
    mode_t before = umask(0177);
    int rc = bind(fd, (const struct sockaddr *)address, address_bytes) < 0 ? -errno : 0;
    umask(before);
    return rc;
}

static bool nobody_listens(const struct sockaddr_un *address, socklen_t address_bytes) {
    int probe = socket_create();
    if (probe < 0)
        return false;
    bool refused =
        connect(probe, (const struct sockaddr *)address, address_bytes) < 0 && errno == ECONNREFUSED;
    close(probe);
    return refused;
}

int listener_open(struct listener *listener, const char *name, struct error *err) {
    struct sockaddr_un address;
    socklen_t address_bytes;
    int rc = wire_address(name, &address, &address_bytes, err);
    if (rc)
        return rc;
    bool is_path = name[0] != '@';
    struct stat status;
    if (is_path && lstat(name, &status) == 0) {
        if (!S_ISSOCK(status.st_mode))
            return error_set(err, -EEXIST, "%s: exists and is not a socket; choose another path", name);
        if (nobody_listens(&address, address_bytes))
            unlink(name);
    }

    *listener = (struct listener){.fd = socket_create(), .name = name};
    rc = listener->fd < 0 ? -errno : bind_private(listener->fd, &address, address_bytes);
    listener->owns_path = rc == 0 && is_path;
    if (rc == 0 && listen(listener->fd, SOMAXCONN) < 0)
        rc = -errno;
    if (rc == 0)
        return 0;
    listener_close(listener);
    if (rc == -EADDRINUSE)
        return error_set(err, rc, "%s: a daemon already listens there; stop it or choose another path", name);
    return error_set(err, rc, "%s: cannot listen there: %s; choose a path in a folder of your own", name,
                     strerror(-rc));
}

void listener_close(struct listener *listener) {
    if (listener->owns_path)
        unlink(listener->name);
    if (listener->fd >= 0)
        close(listener->fd);
    listener->fd = -1;
    listener->owns_path = false;
}
