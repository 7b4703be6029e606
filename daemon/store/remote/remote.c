#include "daemon/store/remote/remote.h"

#include <stdio.h>

#include "common/text.h"
#include "daemon/store/content.h"
#include "daemon/store/file.h"
#include "daemon/store/manifest.h"
#include "daemon/store/remote/disk_cache.h"
#include "daemon/store/remote/index_file.h"
#include "daemon/store/remote/indexes.h"
#include "daemon/store/remote/list.h"
#include "daemon/store/remote/url.h"

#define DEVICE UINT64_MAX /* No disk has it. */
/* A scan downloads what it skips, if that is quicker than a request. */
#define LEAST_SKIP_BYTES (256 * KIB)
#define SKIP_BYTES_PER_MS (20 * KIB)
#define SCAN_READS 3U
#define MOST_SCAN_AHEAD_BYTES (16 * MIB)
#define SCANS_IN_CACHE 48U /* An open scans 16 files at once. */
#define RECORDED_SHARE 8U  /* Of an object, lest the index be a copy of one that is read whole. */
#define LEAST_RECORDED_BYTES (16 * KIB)

struct remote {
    struct client *client;
    struct objects objects;
    struct fetcher *fetcher;
    struct indexes *indexes;
    struct index_writer *writer;     /* Or NULL. Set before anything is opened. */
    atomic_bool attached, streaming; /* They only turn true. */
    _Atomic uint64_t file_bytes;

    pthread_mutex_t lock; /* Covers attaching, and `handles`. */
    struct handle *handles;
};

/* Reads that move forward through a file in short steps. */
struct scan {
    uint64_t start, end, reads, ahead_end;
    bool missed;
};

/* An open file's state. */
struct handle {
    struct handle *next;
    struct remote *remote;
    struct object *object;
    const struct indexed *indexed;

    pthread_mutex_t lock; /* Covers the rest. */
    struct scan scan;
    bool building; /* One of its indexes, which makes the reads for that needless. */
    uint64_t recorded_bytes;
};

struct remote *remote_create(struct access *access, const atomic_bool *cancelled) {
    struct remote *remote = malloc(sizeof *remote);
    if (!remote)
        return NULL;
    *remote = (struct remote){.client = client_create(access, cancelled), .lock = PTHREAD_MUTEX_INITIALIZER};
    objects_init(&remote->objects, remote->client);
    if (remote->client && (remote->fetcher = fetcher_create(remote->client)) &&
        (remote->indexes = indexes_create(&remote->objects, remote->fetcher)))
        return remote;
    remote_destroy(remote);
    return NULL;
}

void remote_destroy(struct remote *remote) {
    if (!remote)
        return;
    fetcher_destroy(remote->fetcher);
    index_writer_destroy(remote->writer);
    indexes_destroy(remote->indexes);
    for (struct handle *handle; (handle = remote->handles); free(handle)) {
        remote->handles = handle->next;
        pthread_mutex_destroy(&handle->lock);
    }
    objects_clear(&remote->objects);
    client_destroy(remote->client);
    if (remote->attached)
        disk_cache_detach();
    pthread_mutex_destroy(&remote->lock);
    free(remote);
}

static int remote_attach(struct remote *remote, const char *url, struct error *err) {
    if (!remote)
        return access_await(NULL, url_shown(url).text, false, NULL, err);
    if (remote->attached)
        return 0;
    if (client_prepare(remote->client, url, err))
        return err->code;
    pthread_mutex_lock(&remote->lock);
    int rc = remote->attached ? 0 : disk_cache_attach(url_shown(url).text, err);
    remote->attached = rc == 0;
    pthread_mutex_unlock(&remote->lock);
    return rc;
}

static int remote_object(struct remote *remote, const char *url, struct object **out, struct error *err) {
    return remote_attach(remote, url, err) ?: objects_find(&remote->objects, url, out, err);
}

static int pattern_match(void *user, struct paths *paths, const char *url, struct error *err) {
    const struct open_context *context = user;
    return remote_attach(context->remote, url, err)
               ?: list_matches(&context->remote->objects, paths, url, context, err);
}

static int remote_expand(struct paths *paths, const char *pattern, const char *where,
                         const struct open_context *context, struct error *err) {
    (void)where;
    return paths_expand_urls(paths, context->directory, pattern, pattern_match, (void *)context, err);
}

/* Some servers answer for a folder as for an empty object. */
static int object_find(struct remote *remote, struct object *object, const struct open_context *context,
                       const struct indexed **indexed, struct error *err) {
    const char *url = object->url;
    bool s3 = url_is_s3(url), slashed = url[strlen(url) - 1] == '/' || (s3 && !*url_key(url));
    if (!s3 && (slashed || strchr(url_shown(url).text, '*')))
        return error_set(
            err, -EINVAL,
            "%s: HTTP cannot list files; name them with braces, as in {000..099}.tar, or in a list",
            url_shown(url).text);
    int rc = slashed          ? error_set(err, -ENOENT, "%s: holds no objects; check the URL", url)
             : remote->writer ? 0
                              : indexes_find(remote->indexes, object, context, indexed, err);
    rc = rc ?: fetcher_resolve(remote->fetcher, object, 1, err);
    if (s3 && (rc == -ENOENT || (rc == 0 && !object->bytes))) {
        struct error cause;
        int found = list_is_folder(&remote->objects, url, context, &cause);
        if (found > 0)
            return error_set(err, -EISDIR, "%s: is a folder; name the files in it, as in \"%s%s*.npy\"", url,
                             url, slashed ? "" : "/");
        if (found < 0 && (slashed || found != -EACCES))
            rc = (*err = cause).code;
    }
    return rc ?: fetcher_admit(remote->fetcher, object, err);
}

static int content_fill(struct file *file, void *user, struct error *err) {
    (void)user, (void)err;
    file->content->mapping.bytes = file->content->version.bytes;
    return 0;
}

static struct file_version version_make(const struct object *object, XXH128_hash_t name, uint64_t device) {
    return (struct file_version){
        .device = device, .inode = name.low64, .bytes = object->bytes, .ctime_ns = name.high64};
}

static int remote_open(const char *path, const struct open_context *context, struct file **out,
                       struct error *err) {
    struct remote *remote = context->remote;
    struct object *object;
    const struct indexed *indexed = NULL;
    if (remote_object(remote, path, &object, err) || object_find(remote, object, context, &indexed, err))
        return err->code;
    struct file_version version = version_make(object, object->stamp, DEVICE);
    if (manifest_check_file(path, -1, &version, context, err))
        return err->code;
    struct handle *handle = malloc(sizeof *handle);
    if (!handle)
        return error_no_memory(err);
    pthread_mutex_lock(&remote->lock);
    *handle = (struct handle){remote->handles, remote, object, indexed, .lock = PTHREAD_MUTEX_INITIALIZER};
    remote->handles = handle;
    pthread_mutex_unlock(&remote->lock);
    /* What other streams have read already must be read again for an index, so nothing is shared with them.
     */
    version = version_make(object, object->cached, remote->writer ? remote->objects.nonce : DEVICE);
    if (file_create(&remote_store, url_shown(path).text, &version, content_fill, NULL, out, err))
        return err->code;
    (*out)->state = handle;
    remote->file_bytes += object->bytes;
    return 0;
}

/* Follows the reads, and gives what to fetch ahead of them. */
static struct byte_range scan_follow(struct scan *scan, struct byte_range read, bool missed,
                                     uint64_t skip_bytes) {
    uint64_t end = read.offset + read.bytes;
    if (read.offset > scan->end + skip_bytes || end + CHUNK_BYTES < scan->end)
        *scan = (struct scan){.start = read.offset};
    scan->end = end;
    scan->missed |= missed;
    uint64_t most_bytes = min_u64(disk_cache_status().limit_bytes / SCANS_IN_CACHE, MOST_SCAN_AHEAD_BYTES);
    uint64_t ahead_bytes = min_u64(8 * (end - min_u64(scan->start, end)), most_bytes);
    if (++scan->reads < SCAN_READS || !scan->missed || scan->ahead_end > end + ahead_bytes / 2 ||
        ahead_bytes < CHUNK_BYTES)
        return (struct byte_range){0};
    uint64_t start = max_u64(scan->ahead_end, end);
    scan->ahead_end = end + ahead_bytes;
    return (struct byte_range){start, scan->ahead_end - start};
}

static void handle_note(struct handle *handle, struct byte_range read, const void *data, bool missed) {
    struct remote *remote = handle->remote;
    struct object *object = handle->object;
    uint64_t skip_bytes =
        max_u64(client_latency_ns(remote->client) / NS_PER_MS * SKIP_BYTES_PER_MS, LEAST_SKIP_BYTES);
    pthread_mutex_lock(&handle->lock);
    struct byte_range ahead = scan_follow(&handle->scan, read, missed, skip_bytes);
    bool records =
        remote->writer && !handle->building &&
        handle->recorded_bytes + read.bytes <= LEAST_RECORDED_BYTES + object->bytes / RECORDED_SHARE;
    handle->recorded_bytes += records ? read.bytes : 0;
    pthread_mutex_unlock(&handle->lock);
    (void)fetcher_expect(remote->fetcher, object, ahead, (struct byte_range){0});
    if (records)
        index_writer_add(
            remote->writer,
            (struct record){object->url, object_version(object), false, read.offset, {.bytes = read.bytes}},
            data);
}

static int remote_read(const struct file *file, struct byte_range range, void *out, struct error *err) {
    struct handle *handle = (struct handle *)file->state;
    struct remote *remote = handle->remote;
    if (range.offset > handle->object->bytes || range.bytes > handle->object->bytes - range.offset)
        return error_set(err, -EINVAL, "%s: is truncated; upload it again", file->path);
    if (!range.bytes || (!remote->streaming && indexed_read(handle->indexed, range, out)))
        return 0;
    int rc = fetcher_read(remote->fetcher, handle->object, range, out, err);
    if (rc >= 0 && !remote->streaming)
        handle_note(handle, range, out, rc);
    return rc < 0 ? rc : 0;
}

static uint64_t remote_expect(const struct file *file, struct byte_range needed, struct byte_range wide) {
    const struct handle *handle = file->state;
    if (!handle->remote->streaming && indexed_read(handle->indexed, needed, NULL))
        return 0;
    return fetcher_expect(handle->remote->fetcher, handle->object, needed, wide);
}

static uint64_t remote_cache_bytes(void) {
    return disk_cache_status().limit_bytes;
}

int remote_confirm(const struct file *file, struct error *err) {
    const struct handle *handle = file->store == &remote_store ? file->state : NULL;
    return handle && handle->object->unconfirmed
               ? fetcher_confirm(handle->remote->fetcher, handle->object, err)
               : 0;
}

/* An index's word is enough for an open, but not for a batch. */
static int remote_verify(const struct file *file, struct error *err) {
    const struct handle *handle = file->state;
    if (handle->object->stale)
        return object_refuse(handle->object, err);
    return handle->remote->streaming ? remote_confirm(file, err) : 0;
}

static void handle_set_building(struct handle *handle, bool building) {
    pthread_mutex_lock(&handle->lock);
    handle->building = building;
    pthread_mutex_unlock(&handle->lock);
}

static bool remote_load_index(const struct file *file, uint64_t tag, struct index *out) {
    struct handle *handle = (struct handle *)file->state;
    handle_set_building(handle, true);
    return indexed_load(handle->indexed, tag, out);
}

static void remote_note_index(const struct file *file, uint64_t tag, const struct index *index) {
    struct handle *handle = (struct handle *)file->state;
    const struct object *object = handle->object;
    handle_set_building(handle, false);
    if (handle->remote->writer)
        index_writer_add(
            handle->remote->writer,
            (struct record){object->url, object_version(object), true, tag, {.bytes = index->bytes}},
            index->data);
}

/* Spares the requests for what would lie within a shard file, were it a folder. */
static bool is_within_file(const char *url) {
    static const char *const marks[] = {".tar/",     ".npy/", ".npz/",        ".parquet/", ".arrow/",
                                        ".jsonl/",   ".gz/",  ".zst/",        ".bin/",     ".idx/",
                                        ".feather/", ".raw/", ".safetensors/"};
    const char *end = strrchr(url, '/') + 1;
    for (size_t i = 0; i < ARRAY_COUNT(marks); i++)
        if ((size_t)(end - url) > strlen(marks[i]) &&
            memcmp(end - strlen(marks[i]), marks[i], strlen(marks[i])) == 0)
            return true;
    return url_is_signed(url);
}

static bool remote_exists(struct remote *remote, const char *path) {
    struct object *object;
    struct error ignored; /* The open that follows meets it too. */
    return !is_within_file(path) && remote_object(remote, path, &object, &ignored) == 0 &&
           fetcher_resolve(remote->fetcher, object, 1, &ignored) == 0;
}

static int remote_list(struct listing *listing, const char *folder, bool (*wanted)(const char *name),
                       const struct open_context *context, struct error *err) {
    return remote_attach(context->remote, folder, err)
               ?: list_folder(&context->remote->objects, listing, folder, wanted, context, err);
}

static int remote_load(struct remote *remote, const char *path, int fd, uint64_t max_bytes, struct buffer *to,
                       uint64_t *bytes, struct error *err) {
    (void)fd;
    struct object *object;
    if (remote_object(remote, path, &object, err) ||
        fetcher_resolve(remote->fetcher, object, REQUEST_CHUNKS, err) ||
        fetcher_admit(remote->fetcher, object, err))
        return err->code;
    *bytes = object->bytes;
    if (*bytes > max_bytes)
        return error_set(err, -EFBIG, "%s: has %s, and the limit is %s; shrink or remove it",
                         url_shown(path).text, text_size(*bytes).text, text_size(max_bytes).text);
    if (to && !buffer_reserve(to, round_up(*bytes, 256 * KIB)))
        return error_no_memory(err);
    int rc = to ? fetcher_read(remote->fetcher, object, (struct byte_range){0, *bytes}, to->data, err) : 0;
    return rc < 0 ? rc : 0;
}

const struct store_ops remote_store = {.claims = paths_has_url,
                                       .expand = remote_expand,
                                       .open = remote_open,
                                       .read = remote_read,
                                       .expect = remote_expect,
                                       .cache_bytes = remote_cache_bytes,
                                       .load_index = remote_load_index,
                                       .note_index = remote_note_index,
                                       .verify = remote_verify,
                                       .exists = remote_exists,
                                       .list = remote_list,
                                       .load = remote_load};

bool remote_is_used(const struct remote *remote) {
    return remote && remote->attached;
}

void remote_expect_answers(struct remote *remote) {
    if (remote)
        client_expect_answers(remote->client);
}

bool remote_warning(struct remote *remote, struct error *out) {
    return remote && indexes_warning(remote->indexes, out);
}

void remote_start_stream(struct remote *remote) {
    remote->streaming = true;
}

uint64_t remote_expect_load(struct remote *remote, const char *path, bool sized) {
    struct object *object;
    struct error ignored; /* The load meets it too. */
    if (!paths_is_url(path) || remote_object(remote, path, &object, &ignored) || (sized && object->known))
        return 0;
    return fetcher_expect(remote->fetcher, object, (struct byte_range){0, INT64_MAX}, (struct byte_range){0});
}

void remote_await_room(struct remote *remote) {
    fetcher_await_room(remote->fetcher);
}

void remote_forget(struct remote *remote) {
    fetcher_forget(remote->fetcher);
}

void remote_status(struct remote *remote, struct remote_status *out) {
    struct fetcher_status reads = fetcher_status(remote->fetcher);
    *out = (struct remote_status){client_traffic(remote->client), reads.hits, reads.misses,
                                  remote->file_bytes, .waits = reads.waits};
    out->failing = client_is_waiting(remote->client, &out->note);
}

int remote_begin_index(struct remote *remote, int fd, struct error *err) {
    return (remote->writer = index_writer_create(fd)) ? 0 : error_no_memory(err);
}

int remote_finish_index(struct remote *remote, char url[PATH_MAX], uint64_t *bytes, struct error *err) {
    if (index_writer_finish(remote->writer, url, bytes, err))
        return err->code;
    (void)snprintf(url + strlen(url), PATH_MAX - strlen(url), INDEX_FILE_NAME);
    return 0;
}
