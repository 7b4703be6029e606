/* Blocking talk with the daemon, for all that comes before a stream runs. */
#pragma once

#include "client/connection.h"
#include "client/waiter.h"
#include "proto/wire.h"

enum exchange_owner {
    EXCHANGE_USER,         /* Only this user may be listening. */
    EXCHANGE_USER_OR_ROOT, /* Or root, who binds the sockets of systemd's units. */
    EXCHANGE_NAMED,        /* Likewise, but root may reach anybody's. */
};

/* Connects and agrees on a version. Among the errors: -ENOENT or -ECONNREFUSED when nobody listens, -EPERM
 * for another user's daemon, and -ECONNRESET for one that is exiting. */
int exchange_connect(const char *socket, enum exchange_owner owner, struct waiter *waiter,
                     struct connection *out, struct error *err);

int exchange_send(struct connection *connection, struct waiter *waiter, enum proto_type type,
                  const void *body, size_t body_bytes, struct error *err);
int exchange_send_array(struct connection *connection, struct waiter *waiter, int fd, struct error *err);
int exchange_send_text(struct connection *connection, struct waiter *waiter, const char *text, size_t length,
                       struct error *err);

/* Gives the next message other than TEXT, which is added to `text`, PROGRESS, which goes to the waiter, and
 * ERROR, which is returned. */
int exchange_receive(struct connection *connection, struct waiter *waiter, struct wire_text *text,
                     struct wire_message *out, struct error *err);

/* These three write the error for a failed wire call, an ERROR, and a message out of turn, whose descriptor
 * is closed. */
int exchange_failed(int code, struct error *err);
int exchange_refused(const struct proto_error *error, struct error *err);
int exchange_unexpected(const struct wire_message *message, struct error *err);

/* Writes the error for a daemon that sent `what`, which the protocol rules out. */
#define exchange_invalid(err, what)                                                                          \
    error_set(err, -EPROTO, "the daemon sent %s; restart it from the same release as libloaderd", what)
