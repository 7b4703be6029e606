/* Speaks the protocol for a peer's stream. */
#pragma once

#include "daemon/control/peer.h"

/* Starts the stream that the peer's text describes. */
int serving_open(struct peer *peer, const struct proto_open *open, struct error *err);

/* A message for the stream. Returns 0 or -EPROTO. */
int serving_handle(struct peer *peer, const struct wire_message *message);
