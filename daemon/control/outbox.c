#include "daemon/control/outbox.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util.h"

struct queued_message {
    STAILQ_ENTRY(queued_message) link;
    enum proto_type type;
    int fd;
    size_t body_bytes;
    char body[];
};

void outbox_init(struct outbox *outbox, int socket, uv_async_t *attention) {
    *outbox = (struct outbox){.attention = attention, .socket = socket};
    pthread_mutex_init(&outbox->lock, NULL);
    STAILQ_INIT(&outbox->queue);
}

static void first_remove(struct outbox *outbox) {
    struct queued_message *message = STAILQ_FIRST(&outbox->queue);
    STAILQ_REMOVE_HEAD(&outbox->queue, link);
    if (message->fd >= 0)
        close(message->fd);
    free(message);
}

void outbox_close(struct outbox *outbox) {
    pthread_mutex_lock(&outbox->lock);
    outbox->socket = -1;
    while (!STAILQ_EMPTY(&outbox->queue))
        first_remove(outbox);
    pthread_mutex_unlock(&outbox->lock);
}

void outbox_destroy(struct outbox *outbox) {
    outbox_close(outbox);
    pthread_mutex_destroy(&outbox->lock);
}

static int enqueue(struct outbox *outbox, enum proto_type type, const void *body, size_t body_bytes, int fd) {
    struct queued_message *message = malloc(sizeof *message + body_bytes);
    if (!message)
        return -ENOMEM;
    *message = (struct queued_message){.type = type, .fd = -1, .body_bytes = body_bytes};
    if (body_bytes)
        memcpy(message->body, body, body_bytes);
    STAILQ_INSERT_TAIL(&outbox->queue, message, link);
    if (fd >= 0)
        message->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return fd >= 0 && message->fd < 0 ? -errno : 0;
}

static bool is_usable(const struct outbox *outbox) {
    return outbox->socket >= 0 && !outbox->failure;
}

void outbox_send(struct outbox *outbox, enum proto_type type, const void *body, size_t body_bytes, int fd) {
    pthread_mutex_lock(&outbox->lock);
    if (is_usable(outbox)) {
        int rc =
            STAILQ_EMPTY(&outbox->queue) ? wire_send(outbox->socket, type, body, body_bytes, fd) : -EAGAIN;
        if (rc) {
            outbox->failure = rc == -EAGAIN ? enqueue(outbox, type, body, body_bytes, fd) : rc;
            uv_async_send(outbox->attention);
        }
    }
    pthread_mutex_unlock(&outbox->lock);
}

void outbox_send_text(struct outbox *outbox, const char *text) {
    for (size_t left = strlen(text); left;) {
        size_t bytes = min_u64(left, PROTO_BODY_BYTES);
        outbox_send(outbox, PROTO_TEXT, text, bytes, -1);
        text += bytes;
        left -= bytes;
    }
}

/* Returns the body's length. */
static size_t error_encode(const struct error *err, struct proto_error *body) {
    static_assert(sizeof err->text <= sizeof body->text, "an error must fit in a message");
    size_t text_bytes = strlen(err->text) + 1;
    body->code = err->code;
    memcpy(body->text, err->text, text_bytes);
    return offsetof(struct proto_error, text) + text_bytes;
}

void outbox_send_error(struct outbox *outbox, enum proto_type type, const struct error *err) {
    struct proto_error body;
    outbox_send(outbox, type, &body, error_encode(err, &body), -1);
}

void socket_send_last_error(int socket, const struct error *err) {
    struct proto_error body;
    wire_send(socket, PROTO_ERROR, &body, error_encode(err, &body), -1);
}

void outbox_offer(struct outbox *outbox, enum proto_type type, const void *body, size_t body_bytes) {
    pthread_mutex_lock(&outbox->lock);
    if (is_usable(outbox) && STAILQ_EMPTY(&outbox->queue))
        wire_send(outbox->socket, type, body, body_bytes, -1);
    pthread_mutex_unlock(&outbox->lock);
}

int outbox_flush(struct outbox *outbox) {
    pthread_mutex_lock(&outbox->lock);
    int rc = outbox->failure;
    for (const struct queued_message *message; rc == 0 && (message = STAILQ_FIRST(&outbox->queue));) {
        rc = wire_send(outbox->socket, message->type, message->body, message->body_bytes, message->fd);
        if (rc == 0)
            first_remove(outbox);
    }
    pthread_mutex_unlock(&outbox->lock);
    return rc;
}
