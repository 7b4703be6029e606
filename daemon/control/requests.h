/* Answers loaderctl. Each command is a function in a file of its own and a row of the table in requests.c. */
#pragma once

#include "daemon/control/peer.h"

/* Answers the request in the peer's text, now or when its job ends. */
void request_handle(struct peer *peer);

/* Each returns its reply as a new reference, or NULL after setting `err` (left alone, it says "out of
 * memory"). Those that take a peer run on the control thread and must not wait; the others get a thread. */
json_t *request_status(struct peer *peer, const json_t *request, struct error *err);
json_t *request_stop(struct peer *peer, const json_t *request, struct error *err);
json_t *request_tune(struct peer *peer, const json_t *request, struct error *err);
json_t *request_check(const json_t *request, struct open_context *context, struct error *err);
json_t *request_inspect(const json_t *request, struct open_context *context, struct error *err);

/* Opens the data of the request's "spec". */
int request_open_data(const json_t *request, struct open_context *context, struct dataset **out,
                      struct error *err);

/* The one peer whose stream has this id or name. */
struct peer *request_find_stream(struct server *server, const char *word, struct error *err);
