/* A stream's own thread. It queues the batches that the daemon announces, gives slots back once the GPU has
 * finished with them, and moves the stream to a larger ring or a new daemon. */
#pragma once

#include "client/connect/connector.h"
#include "client/decoding.h"
#include "client/warnings.h"

struct io_thread;

/* Until it is stopped, the thread alone uses the connector. It renews `*stream_id` at each reconnect.
 * `decoding` is NULL unless batches may have JPEG files. */
int io_thread_start(struct queue *queue, struct connector *connector, uint64_t *stream_id,
                    struct warnings *warnings, struct decoding *decoding, struct io_thread **out,
                    struct error *err);
void io_thread_stop(struct io_thread *thread); /* Takes NULL. */
