/* The store of URLs, as one consumer sees it: with its own keys, connections and versions of objects. Only
 * the cache is shared, and an object's bytes are found there only by a version that the server has named to
 * this consumer. It costs nothing until it meets a URL. Any thread. */
#pragma once

#include <limits.h>

#include "daemon/store/remote/client.h"
#include "daemon/store/store.h"

/* `access` and `cancelled` must outlive it, and it must outlive its files. NULL for lack of memory. */
struct remote *remote_create(struct access *access, const atomic_bool *cancelled);
void remote_destroy(struct remote *remote); /* Takes NULL. */

/* Whether it has met a URL. Takes NULL, as do the next two. */
bool remote_is_used(const struct remote *remote);

/* An earlier daemon has reached the server, so even the first failure is taken for an outage. */
void remote_expect_answers(struct remote *remote);

/* False, unless there is something to say about an index. */
bool remote_warning(struct remote *remote, struct error *out);

/* Has the server confirm a version that only an index has named. A batch does that for the files that it
 * reads, so this is for a file that only the open reads. It ignores the files of other stores. */
int remote_confirm(const struct file *file, struct error *err);

/* The rest is for a remote that is used. The open is over, and from now on reads are expected. */
void remote_start_stream(struct remote *remote);

/* As a store's `expect`, for an object that will be loaded; with `sized`, only for its size. It ignores a
 * path that is no URL. */
uint64_t remote_expect_load(struct remote *remote, const char *path, bool sized);

/* As in fetch.h. */
void remote_await_room(struct remote *remote);
void remote_forget(struct remote *remote);

/* Never waits for I/O. */
struct remote_status {
    struct traffic traffic;
    uint64_t hits, misses;
    uint64_t file_bytes; /* Of the shard files that have been opened. */
    bool waits;          /* Reads have lately had to wait for the network. */
    bool failing;        /* Requests are being retried, as `note` says. */
    struct error note;
};
void remote_status(struct remote *remote, struct remote_status *out);

/* From now on, what is opened and read goes to an index in `fd`, until the finish. It is as in index_file.h.
 */
int remote_begin_index(struct remote *remote, int fd, struct error *err);
int remote_finish_index(struct remote *remote, char url[PATH_MAX], uint64_t *bytes, struct error *err);
