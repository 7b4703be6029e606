#include "daemon/store/remote/fetch.h"

#include <string.h>

#include "common/condition.h"
#include "daemon/os/thread.h"
#include "daemon/store/remote/disk_cache.h"
#include "daemon/store/remote/url.h"

#define MOST_THREADS 64U
#define MOST_RUNNING_CHUNKS 2048U /* 64 MiB, which is over 1 GB/s at 50 ms a request. */
#define BUSY_FLIGHTS 256U
#define MOST_FLIGHTS 4096U
#define BRIDGED_CHUNKS 3U         /* Fetching so many for nothing costs less than another request. */
#define TRUSTED_NS (2 * NS_PER_S) /* After this, another consumer's request may be stuck on its own keys. */
#define CANCEL_CHECK_NS (50 * NS_PER_MS)
#define ADMITTED_SITES 256U
#define LATELY_NS (2 * NS_PER_S)

/* A run of chunks that is queued or being fetched. */
struct flight {
    struct hash_node node;
    TAILQ_ENTRY(flight) link;
    struct fetcher *fetcher;
    struct object *object;
    uint64_t first, end;
    uint64_t began_ns;   /* 0 while it is queued. */
    atomic_bool awaited; /* By a read. Guards no other data. */
};

struct fetcher {
    struct client *client;
    _Atomic uint64_t hits, misses, waiting, waited_ns; /* Only statistics. */
    _Atomic uint64_t admitted[ADMITTED_SITES];         /* Hashes, and then zeros. Guards no other data. */

    /* Under the lock. */
    pthread_cond_t work, room;
    TAILQ_HEAD(, flight) queue;
    uint64_t queued, running_chunks;
    uint32_t thread_count, idle_count;
    bool closing;
    pthread_t threads[MOST_THREADS];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Covers all flights. */
static pthread_cond_t landed;
static struct hash_node *buckets[8192];
static struct hash_table flights = {buckets, ARRAY_COUNT(buckets)};

__attribute__((constructor)) static void landed_init(void) {
    condition_init(&landed);
}

static uint64_t flight_key(const struct object *object, uint64_t chunk) {
    return object->node.key + chunk / REQUEST_CHUNKS;
}

#define FLIGHTS_NEAR(flight, object, chunk)                                                                  \
    for (struct flight * (flight) = (struct flight *)hash_find(&flights, flight_key(object, chunk));         \
         (flight); (flight) = (struct flight *)hash_next(&(flight)->node))

static uint64_t request_end(uint64_t chunk) {
    return round_up(chunk + 1, REQUEST_CHUNKS);
}

/* Another consumer's request brings chunks, but does not tell this one the object's version. */
static bool flight_counts(const struct flight *flight, const struct fetcher *fetcher, bool known) {
    return flight->fetcher == fetcher ||
           (known && flight->began_ns && now_ns() - flight->began_ns < TRUSTED_NS);
}

/* One that will bring the chunk; a running one if there is any. */
static struct flight *flight_find(const struct fetcher *fetcher, const struct object *object,
                                  uint64_t chunk) {
    struct flight *found = NULL;
    FLIGHTS_NEAR(flight, object, chunk)
    if (flight->first <= chunk && chunk < flight->end && flight_counts(flight, fetcher, object->known) &&
        (!found || flight->began_ns))
        found = flight;
    return found;
}

/* Whether the object's bucket or host has given this consumer some bytes. With `adds`, it just has. */
static bool site_admits(struct fetcher *fetcher, const struct object *object, bool adds) {
    uint64_t hash = XXH3_64bits(object->url, url_site_bytes(object->url)) ?: 1;
    for (size_t i = 0; i < ADMITTED_SITES; i++) {
        uint64_t held = fetcher->admitted[i];
        if (!held && (!adds || atomic_compare_exchange_strong(&fetcher->admitted[i], &held, hash)))
            return adds;
        if (held == hash)
            return true;
    }
    return false;
}

static int request_run(struct fetcher *fetcher, struct object *object, struct byte_range range,
                       const atomic_bool *awaited, struct response *out, struct error *err) {
    bool known = object->known;
    struct object_version version = known ? object_version(object) : (struct object_version){0};
    struct request request = {.url = object->url,
                              .offset = range.offset,
                              .bytes =
                                  known ? min_u64(range.bytes, version.bytes - range.offset) : range.bytes,
                              .version = known ? &version : NULL,
                              .redirect = &object->redirect,
                              .awaited = awaited};
    *out = (struct response){0};
    int rc = object->stale ? -ESTALE : client_get(fetcher->client, &request, out, err);
    if (rc == 0 && !known)
        rc = object_learn(object, response_version(out), err);
    if (rc == -ESTALE) {
        object->stale = true;
        return object_refuse(object, err);
    }
    if (rc == 0) {
        object->unconfirmed = false;
        (void)site_admits(fetcher, object, true);
    }
    return rc;
}

/* response_clear follows whatever the result. */
static int chunks_fetch(const struct flight *flight, uint64_t first, uint64_t end, struct response *out,
                        struct error *err) {
    struct object *object = flight->object;
    struct byte_range range = {first * CHUNK_BYTES, (end - first) * CHUNK_BYTES};
    int rc = request_run(flight->fetcher, object, range, &flight->awaited, out, err);
    if (rc == 0)
        disk_cache_write(object->cached, first, out->data, out->bytes);
    return rc;
}

static bool chunk_is_missing(const struct object *object, uint64_t chunk) {
    return !object->known || (chunk * CHUNK_BYTES < object->bytes && !disk_cache_keep(object->cached, chunk));
}

/* `wanted` has a bit for each chunk from the flight's first. A failure is left for the read to meet. */
static void flight_fetch(const struct flight *flight, uint64_t wanted) {
    uint64_t first = 0, end = 0;
    for (uint64_t chunk = flight->first; chunk <= flight->end; chunk++) {
        if (end && (chunk == flight->end || chunk > end + BRIDGED_CHUNKS)) {
            struct response response;
            struct error ignored;
            (void)chunks_fetch(flight, first, end, &response, &ignored);
            response_clear(&response);
            end = 0;
        }
        if (chunk < flight->end && wanted >> (chunk - flight->first) & 1 &&
            chunk_is_missing(flight->object, chunk)) {
            first = end ? first : chunk;
            end = chunk + 1;
        }
    }
}

static void flight_dequeue(struct flight *flight) {
    TAILQ_REMOVE(&flight->fetcher->queue, flight, link);
    if (flight->fetcher->queued-- == BUSY_FLIGHTS)
        pthread_cond_broadcast(&flight->fetcher->room);
}

static void flight_land(struct flight *flight) {
    hash_remove(&flights, &flight->node);
    pthread_cond_broadcast(&landed);
}

/* Takes a queued flight, and lets go of the lock while it runs. */
static void flight_run(struct flight *flight) {
    struct fetcher *fetcher = flight->fetcher;
    uint64_t wanted = 0, chunks = flight->end - flight->first;
    for (uint64_t i = 0; i < chunks; i++)
        wanted |= (uint64_t)(!flight_find(fetcher, flight->object, flight->first + i)->began_ns) << i;
    flight_dequeue(flight);
    flight->began_ns = now_ns();
    fetcher->running_chunks += chunks;
    pthread_mutex_unlock(&lock);
    flight_fetch(flight, wanted);
    pthread_mutex_lock(&lock);
    fetcher->running_chunks -= chunks;
    flight_land(flight);
    free(flight);
    if (fetcher->queued)
        pthread_cond_signal(&fetcher->work);
}

static void *fetcher_main(void *argument) {
    struct fetcher *fetcher = argument;
    pthread_mutex_lock(&lock);
    while (!fetcher->closing) {
        if (fetcher->queued && fetcher->running_chunks < MOST_RUNNING_CHUNKS) {
            fetcher->idle_count--;
            flight_run(TAILQ_FIRST(&fetcher->queue));
            fetcher->idle_count++;
        } else {
            pthread_cond_wait(&fetcher->work, &lock);
        }
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* Queues what no flight has yet of some chunks that one request could bring. Gives their number. */
static uint64_t flight_queue(struct fetcher *fetcher, struct object *object, uint64_t first, uint64_t end) {
    for (const struct flight *flight; first < end && (flight = flight_find(fetcher, object, first));)
        first = flight->end;
    if (first >= end)
        return 0;
    FLIGHTS_NEAR(flight, object, first) {
        if (flight->object != object || flight->began_ns || first > flight->end + BRIDGED_CHUNKS ||
            flight->first > end + BRIDGED_CHUNKS)
            continue;
        uint64_t had = flight->end - flight->first;
        flight->first = min_u64(flight->first, first);
        flight->end = max_u64(flight->end, end);
        return flight->end - flight->first - had;
    }
    struct flight *flight = fetcher->queued < MOST_FLIGHTS ? malloc(sizeof *flight) : NULL;
    if (!flight)
        return 0;
    *flight = (struct flight){.fetcher = fetcher, .object = object, .first = first, .end = end};
    hash_add(&flights, &flight->node, flight_key(object, first));
    TAILQ_INSERT_TAIL(&fetcher->queue, flight, link);
    struct error ignored; /* Without threads, the reads run the flights. */
    if (++fetcher->queued > fetcher->idle_count && fetcher->thread_count < MOST_THREADS &&
        thread_start(&fetcher->threads[fetcher->thread_count], "loaderd-fetch", fetcher_main, fetcher,
                     &ignored) == 0) {
        fetcher->thread_count++;
        fetcher->idle_count++;
    }
    pthread_cond_signal(&fetcher->work);
    return end - first;
}

static uint64_t chunks_queue(struct fetcher *fetcher, struct object *object, uint64_t first, uint64_t end) {
    uint64_t count = 0;
    for (uint64_t stop; first < end; first = stop) {
        stop = min_u64(request_end(first), end);
        while (first < stop && !chunk_is_missing(object, first))
            first++;
        pthread_mutex_lock(&lock);
        count += flight_queue(fetcher, object, first, stop);
        pthread_mutex_unlock(&lock);
    }
    return count;
}

static uint64_t range_end_chunk(const struct object *object, struct byte_range range) {
    uint64_t end = range.offset + range.bytes;
    return object->known ? div_up(min_u64(end, object->bytes), CHUNK_BYTES) : REQUEST_CHUNKS;
}

uint64_t fetcher_expect(struct fetcher *fetcher, struct object *object, struct byte_range needed,
                        struct byte_range wide) {
    uint64_t most_bytes = disk_cache_status().limit_bytes / 4, count = 0;
    if (!needed.bytes || !most_bytes)
        return 0;
    if (!object->known)
        return chunks_queue(fetcher, object, 0, REQUEST_CHUNKS) ? 4 * CHUNK_BYTES : 0; /* A photograph. */
    needed.bytes = min_u64(needed.bytes, most_bytes);
    uint64_t end = range_end_chunk(object, needed), missing = end;
    for (uint64_t chunk = needed.offset / CHUNK_BYTES; chunk < end && missing == end; chunk++) {
        enum presence presence = disk_cache_keep(object->cached, chunk);
        count += presence == CHUNK_RENEWED;
        missing = presence ? end : chunk;
    }
    if (missing < end && wide.bytes && wide.bytes <= most_bytes)
        count += chunks_queue(fetcher, object, wide.offset / CHUNK_BYTES, range_end_chunk(object, wide));
    return (count + chunks_queue(fetcher, object, missing, end)) * CHUNK_BYTES;
}

/* Sees out the flights that would bring its first chunk, or with `resolves` the object's version, and then
 * has `own` take their place. */
static void flight_begin(struct flight *own, bool resolves) {
    struct fetcher *fetcher = own->fetcher;
    fetcher->waiting++;
    pthread_mutex_lock(&lock);
    for (struct flight *flight; !client_is_cancelled(fetcher->client) && !(resolves && own->object->known) &&
                                (flight = flight_find(fetcher, own->object, own->first));) {
        flight->awaited = true;
        if (flight->began_ns)
            condition_wait_until(&landed, &lock, now_ns() + CANCEL_CHECK_NS);
        else
            flight_run(flight);
    }
    own->began_ns = now_ns();
    own->awaited = true;
    hash_add(&flights, &own->node, flight_key(own->object, own->first));
    pthread_mutex_unlock(&lock);
}

static void flight_end(struct flight *own) {
    pthread_mutex_lock(&lock);
    flight_land(own);
    pthread_mutex_unlock(&lock);
    own->fetcher->waited_ns = now_ns();
    own->fetcher->waiting--;
}

int fetcher_resolve(struct fetcher *fetcher, struct object *object, uint64_t chunks, struct error *err) {
    if (object->known)
        return 0;
    struct flight own = {.fetcher = fetcher, .object = object, .end = chunks};
    struct response response = {0};
    flight_begin(&own, true);
    int rc = object->known ? 0 : chunks_fetch(&own, 0, chunks, &response, err);
    flight_end(&own);
    response_clear(&response);
    return rc;
}

int fetcher_confirm(struct fetcher *fetcher, struct object *object, struct error *err) {
    struct response response = {0};
    int rc =
        object->bytes ? request_run(fetcher, object, (struct byte_range){0, 1}, NULL, &response, err) : 0;
    response_clear(&response);
    return rc;
}

int fetcher_admit(struct fetcher *fetcher, struct object *object, struct error *err) {
    return site_admits(fetcher, object, false) ? 0 : fetcher_confirm(fetcher, object, err);
}

/* Gives how many bytes it has read from the start of the range, which are those of one chunk, or else 0. */
static uint64_t range_read_cached(const struct object *object, struct byte_range range, uint8_t *out) {
    uint64_t skip = range.offset % CHUNK_BYTES, bytes = min_u64(range.bytes, CHUNK_BYTES - skip);
    return disk_cache_read(object->cached, range.offset / CHUNK_BYTES, skip, bytes, out) ? bytes : 0;
}

/* Likewise after a miss. What it fetches itself does not go through the cache, which may have no room. */
static int range_read_missing(struct fetcher *fetcher, struct object *object, struct byte_range range,
                              uint8_t *out, uint64_t *bytes, struct error *err) {
    uint64_t first = range.offset / CHUNK_BYTES, end = range_end_chunk(object, range);
    struct flight own = {
        .fetcher = fetcher, .object = object, .first = first, .end = min_u64(request_end(first), end)};
    uint64_t rest = own.end * CHUNK_BYTES;
    if (own.end < end)
        (void)fetcher_expect(fetcher, object, (struct byte_range){rest, range.offset + range.bytes - rest},
                             (struct byte_range){0});
    flight_begin(&own, false);
    int rc = 0;
    if (!(*bytes = range_read_cached(object, range, out))) {
        struct response response;
        for (end = first + 1; end < own.end && chunk_is_missing(object, end);)
            end++;
        rc = chunks_fetch(&own, first, end, &response, err) ?: 1;
        if (rc > 0) {
            assert(response.data);
            *bytes = min_u64(range.bytes, response.bytes - range.offset % CHUNK_BYTES);
            memcpy(out, response.data + range.offset % CHUNK_BYTES, *bytes);
        }
        response_clear(&response);
    }
    flight_end(&own);
    return rc;
}

int fetcher_read(struct fetcher *fetcher, struct object *object, struct byte_range range, uint8_t *out,
                 struct error *err) {
    bool missed = false, unexpected = false;
    for (uint64_t bytes; range.bytes; range.offset += bytes, range.bytes -= bytes, out += bytes) {
        if ((bytes = range_read_cached(object, range, out)))
            continue;
        int rc = range_read_missing(fetcher, object, range, out, &bytes, err);
        if (rc < 0)
            return rc;
        missed = true;
        unexpected |= rc;
    }
    atomic_fetch_add_explicit(missed ? &fetcher->misses : &fetcher->hits, 1, memory_order_relaxed);
    return unexpected;
}

void fetcher_await_room(struct fetcher *fetcher) {
    pthread_mutex_lock(&lock);
    while (fetcher->queued >= BUSY_FLIGHTS)
        pthread_cond_wait(&fetcher->room, &lock);
    pthread_mutex_unlock(&lock);
}

void fetcher_forget(struct fetcher *fetcher) {
    pthread_mutex_lock(&lock);
    for (struct flight *flight = TAILQ_FIRST(&fetcher->queue), *next; flight; flight = next) {
        next = TAILQ_NEXT(flight, link);
        flight_dequeue(flight);
        hash_remove(&flights, &flight->node);
        free(flight);
    }
    pthread_mutex_unlock(&lock);
}

struct fetcher_status fetcher_status(struct fetcher *fetcher) {
    uint64_t waited_ns = fetcher->waited_ns;
    return (struct fetcher_status){fetcher->hits, fetcher->misses,
                                   fetcher->waiting || (waited_ns && now_ns() - waited_ns < LATELY_NS)};
}

struct fetcher *fetcher_create(struct client *client) {
    struct fetcher *fetcher = malloc(sizeof *fetcher);
    if (!fetcher)
        return NULL;
    *fetcher = (struct fetcher){
        .client = client, .work = PTHREAD_COND_INITIALIZER, .room = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&fetcher->queue);
    return fetcher;
}

void fetcher_destroy(struct fetcher *fetcher) {
    if (!fetcher)
        return;
    client_cancel(fetcher->client);
    pthread_mutex_lock(&lock);
    fetcher->closing = true;
    pthread_cond_broadcast(&fetcher->work);
    pthread_mutex_unlock(&lock);
    while (fetcher->thread_count)
        pthread_join(fetcher->threads[--fetcher->thread_count], NULL);
    fetcher_forget(fetcher);
    pthread_cond_destroy(&fetcher->work);
    pthread_cond_destroy(&fetcher->room);
    free(fetcher);
}
