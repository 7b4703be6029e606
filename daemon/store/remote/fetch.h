/* Brings one consumer's objects into the cache and out of it: at once, or ahead of time on threads of its
 * own. A range that any stream is fetching is not fetched again. Any thread, while the cache is attached. */
#pragma once

#include "daemon/store/remote/object.h"
#include "daemon/store/store.h"

#define REQUEST_CHUNKS 64U /* About 2 MiB. No request crosses a multiple of it. */

/* NULL for lack of memory. */
struct fetcher;
struct fetcher *fetcher_create(struct client *client);
void fetcher_destroy(struct fetcher *fetcher); /* Cancels the client. Takes NULL. */

/* Learns the object's version, unless it is known, from a request for that many chunks at its start. */
int fetcher_resolve(struct fetcher *fetcher, struct object *object, uint64_t chunks, struct error *err);

/* Asks the server for one byte of a known object, which shows that it is unchanged and may be read. */
int fetcher_confirm(struct fetcher *fetcher, struct object *object, struct error *err);

/* Does that unless its bucket has already given this consumer some bytes. The right to list is not the right
 * to read, which the cache must not hand out. */
int fetcher_admit(struct fetcher *fetcher, struct object *object, struct error *err);

/* The range lies within the object, which is known. Gives 1 if it had to make a request that nobody had
 * expected, and else 0 or an error. */
int fetcher_read(struct fetcher *fetcher, struct object *object, struct byte_range range, uint8_t *out,
                 struct error *err);

/* As a store's `expect`. The object need not be known. */
uint64_t fetcher_expect(struct fetcher *fetcher, struct object *object, struct byte_range needed,
                        struct byte_range wide);

/* Waits while so much is queued that more would be of no use yet. */
void fetcher_await_room(struct fetcher *fetcher);

/* Drops what is queued, which ends that wait. */
void fetcher_forget(struct fetcher *fetcher);

struct fetcher_status {
    uint64_t hits, misses; /* Reads that the cache answered at once, and reads that waited. */
    bool waits;            /* A read is waiting, or has just been. */
};
struct fetcher_status fetcher_status(struct fetcher *fetcher);
