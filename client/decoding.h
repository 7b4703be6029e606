/* Finishes the batches in which the daemon left JPEG files for this process's GPUs. It stands between the I/O
 * thread and the queue, so callers only ever see whole batches, in order. */
#pragma once

#include "client/decoder.h"
#include "client/queue.h"

struct decoding;

/* Starts a thread for each of the ring's shards. After a failure too, `*out` needs decoding_destroy, which
 * takes NULL, and must follow a drain. */
int decoding_create(const struct decoder_ops *ops, const struct ring_view *view, struct decoding **out,
                    struct error *err);
void decoding_destroy(struct decoding *decoding);

/* The rest is for the I/O thread. */

/* In place of queue_add. */
int decoding_add(struct decoding *decoding, const struct ring_view *view, const struct proto_ready *ready,
                 size_t count, struct error *err);

/* Waits until the queue has all that was added. It must come before the ring is replaced. Takes NULL. */
void decoding_drain(struct decoding *decoding);
