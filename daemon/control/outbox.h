/* Sends to one peer from any thread, without ever waiting: what the socket will not take is queued. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>
#include <uv.h>

#include "proto/wire.h"

struct outbox {
    uv_async_t *attention; /* Tells the control loop that outbox_flush has work. Fixed at init. */
    pthread_mutex_t lock;  /* Covers the rest. */
    int socket;            /* -1 once closed. */
    int failure;           /* Why a message was lost; the peer must then be dropped. */
    STAILQ_HEAD(, queued_message) queue;
};

void outbox_init(struct outbox *outbox, int socket, uv_async_t *attention);

/* Drops the queue and all later messages. The socket stays the caller's. */
void outbox_close(struct outbox *outbox);
void outbox_destroy(struct outbox *outbox);

/* `fd` is -1 or a descriptor to pass, which stays the caller's. */
void outbox_send(struct outbox *outbox, enum proto_type type, const void *body, size_t body_bytes, int fd);
void outbox_send_text(struct outbox *outbox, const char *text);
void outbox_send_error(struct outbox *outbox, enum proto_type type, const struct error *err);

/* One try, for a socket that is about to be closed and has no outbox that works. */
void socket_send_last_error(int socket, const struct error *err);

/* Like outbox_send, but dropped if the peer is not keeping up. */
void outbox_offer(struct outbox *outbox, enum proto_type type, const void *body, size_t body_bytes);

/* Returns 0 when all is sent, -EAGAIN when some is left, or the failure. */
int outbox_flush(struct outbox *outbox);
