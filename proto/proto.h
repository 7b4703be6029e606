/* Every byte that crosses the socket or lies in memory that both sides map.
 *
 * The socket is SOCK_SEQPACKET. A message is a proto_header and the body that its type names, in native
 * byte order, with at most one descriptor. A connection carries any number of requests, one at a
 * time, and then perhaps one stream or one worker of a fed stream:
 *
 *     client                                   daemon
 *     HELLO                               ->
 *                                         <-   HELLO, or ERROR
 *     TEXT..., REQUEST                    ->
 *                                         <-   PROGRESS..., then TEXT... and REPLY, or ERROR
 *     ARRAY..., [MANIFEST], [MEMORY..., RING],
 *     TEXT..., OPEN                       ->
 *                                         <-   NEED_GPUS, if the spec names a GPU and GPUS has not come
 *     GPUS, TEXT..., OPEN                 ->
 *                                         <-   PROGRESS..., then ERROR, or
 *                                              MEMORY..., FIELD..., SHARD..., RING, [WARNING],
 *                                              [TEXT..., CLASSES], [MANIFEST], ARRAY..., TEXT..., OPENED
 *     RELEASE, SEEK, GATHER               <->  READY, DEPTH, WARNING, ERROR
 *                                         <-   MEMORY..., SHARD..., RING, if a batch needs larger slots
 *     START                               ->
 *     WORKER                              ->
 *                                         <-   ERROR, or, once there is work, MEMORY and FIELD...
 *     [CUT], DONE                         <->  TASK
 *
 * Descriptors outlast a NEED_GPUS, so they are sent once. Closing the socket closes the stream. An ERROR
 * after OPENED ends the stream; if a batch failed, it follows the READY of every batch before that one. A
 * peer that is refused or breaks these rules is dropped, at any point, with an ERROR if the socket has room.
 * A hang-up without an ERROR means that the daemon has gone, and that another may take over.
 *
 * A larger ring. When a batch does not fit its slot, the daemon hands over every batch before it, gives up
 * the ring and describes a new one. Batches that the client holds stay valid, since it maps their memory. The
 * daemon ignores RELEASE, SEEK and GATHER until START, which says where to go on. From there everything is as
 * after OPENED: the generation is 0, and a table's client asks again for the gathers it has not taken.
 *
 * Arrays. From protocol 2 on, the daemon sends each ARRAY back, or an equal one that another stream brought.
 * The client keeps that in place of its own, so that the node holds one copy.
 *
 * A reconnect. The MANIFEST says which files the stream opened, in a form that only daemons read. The client
 * keeps the first, and sends it to each later daemon, which then opens those files or fails with -ESTALE.
 * If the daemon that wrote to its ring has died, the client also offers that ring: the MEMORY of each shard
 * on a GPU, in their order, and the RING. The new daemon adopts all of those memories or none. If it does,
 * every slot lies where it did and starts as the client's, who may still hold batches in some.
 *
 * JPEG files. A client that opens with PROTO_OPEN_DECODES may get batches in which some rows of images are
 * not written yet. It finds their files in memory 0, as proto_jpeg describes, and writes those rows itself.
 *
 * Remote data. When a request or a stream first meets a URL, and whenever its keys need renewing, the daemon
 * sends NEED_ACCESS, between any two other messages. The client answers each with one ACCESS.
 *
 * Versions. Protocol 1 has no RING, START, MANIFEST or NEED_ACCESS, and its FIELD ends before `form`, so it
 * serves only fixed fields. The daemon speaks both; libloaderd speaks the newest.
 *
 * Warnings. From protocol 2 on, a WARNING may follow OPENED, at most once for each topic, and before the
 * READY of the batch that it is about. A later daemon repeats them, so the client drops the topics that it
 * has had.
 *
 * Growth. proto_header, HELLO and ERROR are the same in every version, so any two programs can agree on one
 * or say why not. Unknown types, sizes and OPEN flags are refused and never skipped, so a new message or
 * meaning needs a new version, which is used only if HELLO chose it. `reserved` is written as 0 and not
 * read. The JSON grows without a version: a reply may gain keys, and an unknown command gets the ERROR
 * -ENOTSUP and keeps its connection. */
#pragma once

#include <assert.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "common/gpu/uuid.h"
#include "proto/jpeg.h"

#define PROTO_MAGIC 0x4452444cU /* "LDRD" */
#define PROTO_VERSION 2U
#define PROTO_OLDEST_VERSION 1U

#define PROTO_BODY_BYTES 8192U       /* The longest body. */
#define PROTO_TEXT_BYTES (64U << 20) /* The longest text, over all its TEXT messages. */
#define PROTO_NAME_BYTES 256U        /* A field's or stream's name, with its NUL. */
#define PROTO_DTYPE_BYTES 16U
#define PROTO_MAX_DIMS 32U /* Of a sample. */
#define PROTO_MAX_FIELDS 256U
#define PROTO_MAX_SHARDS 64U
#define PROTO_MAX_SLOTS 64U
#define PROTO_MAX_GPUS 64U
#define PROTO_MAX_ARRAYS 256U
#define PROTO_ALIGN_BYTES 256U /* Of every delivered array. */

#define PROTO_STATE_FORMAT 1U
#define PROTO_ORDER_VERSION 1U

#define PROTO_SIZE(name, bytes)                                                                              \
    static_assert(sizeof(struct name) == (bytes), "a new layout needs a new version")

enum proto_type {
    /* Either way. */
    PROTO_HELLO = 1,    /* proto_hello */
    PROTO_TEXT = 2,     /* Bytes to append to the text, which the next message that has one takes. */
    PROTO_MANIFEST = 3, /* No body; a sealed memfd. */
    /* Client to daemon. */
    PROTO_REQUEST = 10,  /* No body. The text is a JSON object with "command"; see below. */
    PROTO_ARRAY = 11,    /* No body; a sealed memfd that starts with a proto_array. The Nth is "memory:N". */
    PROTO_GPUS = 12,     /* proto_gpus */
    PROTO_OPEN = 13,     /* proto_open */
    PROTO_RELEASE = 14,  /* proto_release */
    PROTO_SEEK = 15,     /* proto_seek */
    PROTO_GATHER = 16,   /* proto_gather */
    PROTO_PING = 17,     /* No body. Gets a PONG at any time after HELLO, but not after WORKER. */
    PROTO_WORKER = 18,   /* proto_worker */
    PROTO_DONE = 19,     /* proto_done, cut after the text's NUL. One for each TASK, in their order. */
    PROTO_START = 20,    /* proto_seek, with generation 0. Answers a RING that follows OPENED. */
    PROTO_ACCESS = 21,   /* proto_access, cut after its last NUL. */
    PROTO_ACTIVITY = 27, /* No body; a memfd of proto_activity, one for each worker. It precedes a DONE. */
    PROTO_CUT = 29,      /* PROTO_TASK_ROWS of proto_cut, for the DONE that follows. Not in protocol 1. */
    /* Daemon to client. */
    PROTO_ERROR = 30,       /* proto_error, cut after the text's NUL. */
    PROTO_WARNING = 31,     /* Likewise. The code is a proto_topic, and 0 before OPENED. */
    PROTO_PROGRESS = 32,    /* proto_progress */
    PROTO_REPLY = 33,       /* No body. The text is JSON. */
    PROTO_NEED_GPUS = 34,   /* No body. So a consumer on the host never loads the driver. */
    PROTO_MEMORY = 35,      /* proto_memory and its descriptor; numbered from 0 in the order sent. */
    PROTO_FIELD = 36,       /* proto_field, in delivery order. */
    PROTO_SHARD = 37,       /* proto_shard, in the order of "devices", inner lists flattened. */
    PROTO_OPENED = 38,      /* proto_opened. The text is the fingerprint, a JSON object. */
    PROTO_READY = 39,       /* One or more proto_ready, in the order in which acquire returns them. */
    PROTO_DEPTH = 40,       /* proto_depth */
    PROTO_PONG = 41,        /* No body. */
    PROTO_CLASSES = 42,     /* No body. The text is a JSON array of class names. */
    PROTO_TASK = 43,        /* proto_task, cut after its last word. */
    PROTO_RING = 44,        /* proto_ring */
    PROTO_NEED_ACCESS = 45, /* proto_need_access */
    PROTO_INPUT_TASK = 49,  /* A TASK, and a memfd that starts with its proto_input. */
};

/* The commands of a REQUEST, their other keys, and their replies:
 *
 *     status                                          as one daemon in `loaderctl status --json`
 *     stop             ["stream"]                     {}
 *     tune             ["stream"], "settings"         {}
 *     inspect, check   "spec", "directory"            as `loaderctl COMMAND --json`
 *     locate           likewise, and "step", ["epoch"], ["rank"]
 *     index            likewise, after one ARRAY       as `loaderctl index --json`; the ARRAY is the file to
 * write plan             "spec", "directory", ["files"] what a stream of this spec would deliver report
 * "stream", "host_bytes"         {"limit_bytes"}: the host budget
 *
 * "plan" checks the spec, its data and its state as an OPEN would, but neither memory nor
 * GPUs. Its
 * reply has "samples", "epoch_samples", "epoch", "position" and "fields", a list of {"name", "dtype",
 * "shape", "form"} as in proto_field. If "files" is true it also has "files", every file and folder that was
 * opened; of a list's images, only those whose number is the request's "inode". A path that is not UTF-8 is a
 * list of its bytes.
 * ARRAYs may come before a REQUEST that has a spec.
 *
 * "report" is for a loader that moves its batches itself, as Python's DataLoader does. The status lists it as
 * a stream, by the figures in the object "stream", for as long as the connection lasts, and its "host_bytes"
 * count against the budget. -ENOMEM refuses more of those, and -ECANCELED says that the stream has been
 * stopped.
 *
 * Elsewhere "stream" is an id or a name, as a string, and "directory" is absolute. From protocol 2 on, the
 * directory may instead come before the JSON, ended by a NUL, and then need not be UTF-8. */

/* The keys of a spec. The Python package takes its keywords from here, to refuse a wrong one at once. */
#define PROTO_SPEC_KEYS                                                                                      \
    "data", "fields", "select", "batch_size", "global_batch_size", "rank", "world", "devices", "shuffle",    \
        "seed", "tail", "subset", "prefetch", "state", "name", "on_error", "max_errors", "max_rows",         \
        "global_longest", "feed", "lanes", "consumer_copies"

struct proto_header {
    uint32_t type, body_bytes;
};
PROTO_SIZE(proto_header, 8);

/* The client offers a range of versions; the daemon answers with the one it chose in both, or with the ERROR
 * -EPROTONOSUPPORT. */
struct proto_hello {
    uint32_t magic, least_version, most_version;
    uint32_t pid; /* The sender's, in its own namespace. */
};
PROTO_SIZE(proto_hello, 16);

struct proto_error {
    int32_t code; /* A negative errno; 0 in a DONE without a failure; see WARNING. */
    char text[2048];
};
PROTO_SIZE(proto_error, 2052);

/* What a WARNING is about. */
enum proto_topic {
    PROTO_TOPIC_RANKS = 0,
    PROTO_TOPIC_REPLACED = 1,
    PROTO_TOPIC_LABELS = 2,
    PROTO_TOPIC_PALETTE = 3,
    PROTO_TOPIC_PAGES = 4,
    PROTO_TOPIC_PATTERN = 5,
    PROTO_TOPIC_NPY_HEADER = 6,
    PROTO_TOPIC_INDEX = 7,
    PROTO_TOPIC_CUT = 8, /* Plus the field's number. */
    PROTO_TOPICS = PROTO_TOPIC_CUT + PROTO_MAX_FIELDS,
};

/* 0 for a whole row. Else 1 plus the number of the first field that was cut to its "length". */
typedef uint16_t proto_cut;

struct proto_progress {
    uint64_t done, total; /* `total` is 0 when unknown. */
    char what[64];
};
PROTO_SIZE(proto_progress, 80);

/* The consumer's GPUs in its own numbering. */
struct proto_gpus {
    uint32_t count;
    struct uuid uuids[PROTO_MAX_GPUS];
    char why_none[508]; /* With a count of 0: the cause, such as a missing driver. */
};
PROTO_SIZE(proto_gpus, 1536);

#define PROTO_ACCESS_KEYS 1U /* The values for S3 are wanted too. */

struct proto_need_access {
    uint32_t flags, reserved;
};
PROTO_SIZE(proto_need_access, 8);

enum proto_access_value {
    /* For S3. */
    PROTO_ACCESS_ENDPOINT,
    PROTO_ACCESS_REGION,
    PROTO_ACCESS_KEY_ID,
    PROTO_ACCESS_SECRET,
    PROTO_ACCESS_SESSION_TOKEN,
    PROTO_ACCESS_ORIGIN, /* Where the keys were found, in words. */
    PROTO_ACCESS_S3_CA_FILE,
    /* For any URL. */
    PROTO_ACCESS_BEARER_PREFIX, /* Of the URLs that get the token. */
    PROTO_ACCESS_BEARER_TOKEN,
    PROTO_ACCESS_HTTP_PROXY,
    PROTO_ACCESS_HTTPS_PROXY,
    PROTO_ACCESS_NO_PROXY,
    PROTO_ACCESS_CA_FILE,
    PROTO_ACCESS_CA_FOLDER,
    PROTO_ACCESS_VALUES,
};

struct proto_access {
    int64_t expires_s; /* Of the keys, in Unix time. 0 if that is not known. */
    int32_t code;      /* 0, or a negative errno, and then the text is its message. */
    uint32_t reserved;
    char text[8176]; /* Each proto_access_value in turn, ended by a NUL, without control characters. */
};
PROTO_SIZE(proto_access, PROTO_BODY_BYTES);

/* Start at `epoch` and `position` whatever the spec says, and refuse data of another fingerprint. */
#define PROTO_OPEN_RESUME 1U
#define PROTO_OPEN_DECODES 2U /* The client's GPUs decode JPEG files. Not in protocol 1. */

/* The text is the directory for relative paths, a NUL, the fingerprint to resume (else nothing), a NUL,
 * and the spec. */
struct proto_open {
    uint64_t job; /* Equal for the ranks of one job. */
    uint64_t epoch, position;
    uint32_t flags, reserved;
};
PROTO_SIZE(proto_open, 32);

enum proto_memory_kind {
    PROTO_MEMORY_HOST = 1, /* A sealed memfd. Memory 0 is always one, and holds the proto_shared. */
    PROTO_MEMORY_CUDA = 2, /* From cuMemExportToShareableHandle; `bytes` is a multiple of the granularity. */
};

struct proto_memory {
    uint64_t bytes;
    uint32_t kind;
    uint32_t gpu; /* PROTO_MEMORY_CUDA: its place in proto_gpus. */
};
PROTO_SIZE(proto_memory, 16);

/* How a field's array in a batch follows from its proto_field and its proto_extent. */
enum proto_form {
    PROTO_FORM_FIXED = 0,   /* [extent.rows, field.shape...], always at field.offset_bytes. */
    PROTO_FORM_LONGEST = 1, /* [extent.rows, extent.length]. The field's shape is [0]. */
    PROTO_FORM_RAGGED = 2,  /* [extent.length]: the rows end to end. The field's shape is []. */
    PROTO_FORM_OFFSETS =
        3, /* [extent.rows + 1]: where each ragged row starts, and the last ends. Likewise. */
    /* Byte strings, which stay on the host: extent.rows + 1 offsets as int64, and then, from the next
     * multiple of PROTO_ALIGN_BYTES, extent.length bytes. The field is uint8 of shape []. */
    PROTO_FORM_BYTES = 4,
    /* [extent.length]: where documents start in the slice's flattened rows, and the last ends. The field's
     * shape is []. */
    PROTO_FORM_BOUNDS = 5,
};

struct proto_field {
    char name[PROTO_NAME_BYTES];
    char dtype[PROTO_DTYPE_BYTES];
    uint64_t offset_bytes; /* Of a fixed field, within a shard's part of a slot. Else 0. */
    uint64_t row_bytes;
    uint32_t item_bytes, ndim;
    uint64_t shape[PROTO_MAX_DIMS]; /* Of one row. */
    uint32_t form;
    uint32_t text; /* 1 if its byte strings are UTF-8, else 0. */
};
PROTO_SIZE(proto_field, 560);

#define PROTO_FIELD_BYTES_V1 offsetof(struct proto_field, form)

/* The shard's part of slot s starts in `memory` at offset_bytes + s * stride_bytes. */
struct proto_shard {
    uint64_t offset_bytes, stride_bytes;
    uint32_t memory;
    uint32_t slice; /* Which part of the consumer's rows it holds. Replicas have the same. */
};
PROTO_SIZE(proto_shard, 24);

#define PROTO_RING_ADOPTED 1U /* Its GPU memory is what the client offered. */

/* Ends the description of a ring. */
struct proto_ring {
    uint64_t shard_bytes; /* Of a shard's part of a slot. */
    uint64_t host_bytes;  /* Of a slice's host part of a slot; a multiple of PROTO_ALIGN_BYTES. */
    uint32_t slot_count;  /* A later ring may have fewer than the first, but a table's never has. */
    uint32_t flags;
    uint64_t jpeg_bytes; /* Of a slice's room for JPEG files in a slot; a multiple of PROTO_ALIGN_BYTES. */
    uint32_t jpeg_fields, reserved; /* How many fields may have such files. */
};
PROTO_SIZE(proto_ring, 40);

/* The stream serves GATHER and has no order: the client owns every slot that is not being gathered into,
 * and sends neither RELEASE nor SEEK. Each GATHER gets a READY, in their order. */
#define PROTO_OPENED_TABLE 1U

struct proto_opened {
    uint64_t stream_id;
    uint64_t samples;       /* In the data. */
    uint64_t epoch_samples; /* Positions an epoch. */
    uint64_t epoch_steps;
    uint64_t global_rows;     /* A full step over all ranks; for a table, max_rows. */
    uint64_t slice_rows;      /* Room in one slice. */
    uint64_t epoch, position; /* Where the stream starts. */
    uint32_t rank, world;
    uint32_t slot_count, slice_count;
    uint32_t flags, reserved;
};
PROTO_SIZE(proto_opened, 88);

/* Every byte of the slot has landed, and the slot is the client's until it is released. */
struct proto_ready {
    uint32_t slot;
    uint32_t generation; /* 0 until the first SEEK. The client releases older ones unseen. */
};
PROTO_SIZE(proto_ready, 8);

/* While the client has this many batches that it has not taken, the daemon may keep finished ones back for a
 * later READY. Each RELEASE makes it look again, even one of no slots. */
#define PROTO_ENOUGH_IN_HAND 8U

struct proto_release {
    uint64_t slots; /* One bit a slot. */
};
PROTO_SIZE(proto_release, 8);

struct proto_seek {
    uint64_t epoch, position; /* At most INT64_MAX and epoch_samples. */
    uint32_t generation, reserved;
};
PROTO_SIZE(proto_seek, 24);

/* The ids are in the slot's indices, packed from the start. The daemon leaves them where they are, and
 * gives each slice the rows that follow the slice before it. */
struct proto_gather {
    uint64_t rows;
    uint32_t slot;
    uint32_t ordinal; /* From 1, so that one asked for again gets the same crops. With 0 the daemon counts. */
};
PROTO_SIZE(proto_gather, 16);

/* From now on the daemon uses at most this many slots at once. */
struct proto_depth {
    uint32_t slots, reserved;
};
PROTO_SIZE(proto_depth, 8);

/* Offers to make samples for the stream whose spec has this token under "feed". The ERROR -ENOENT means that
 * no such stream is open, which it may soon be. MEMORY is the slots that tasks are written to. The FIELDs are
 * all fixed, have the size of protocol 1's in every version, and end where the first TASK comes. */
struct proto_worker {
    char token[64];
};
PROTO_SIZE(proto_worker, 64);

#define PROTO_TASK_ROWS 256U

/* The words are each row's sample, then each row's random key, then for each field the offset of its first
 * row in the memory. */
struct proto_task {
    uint32_t rows, field_count;
    uint64_t words[2 * PROTO_TASK_ROWS + PROTO_MAX_FIELDS];
};
PROTO_SIZE(proto_task, 6152);

static inline size_t proto_task_bytes(const struct proto_task *task) {
    return offsetof(struct proto_task, words) +
           (2 * (size_t)task->rows + task->field_count) * sizeof(uint64_t);
}

/* If "feed" has "input", the daemon reads each task's samples from "data", and the worker transforms them. */
struct proto_input {
    uint64_t first_row; /* The task's, among these. */
    struct {
        uint64_t offset_bytes, elements;
    } values[]; /* By row, and then by field of the input. Nothing for a field of PROTO_FORM_OFFSETS. */
};
PROTO_SIZE(proto_input, 8);

/* What a worker is doing. The daemon only reports it. */
struct proto_activity {
    uint64_t since_ns; /* CLOCK_MONOTONIC, or 0 if it is idle. */
    uint64_t pid, sample;
    uint64_t samples; /* In the call, of which `sample` is the first. */
};
PROTO_SIZE(proto_activity, 32);

/* The first `rows` rows are whole. If that is not all of them, `error` says what is wrong with the next:
 * -EBADMSG for a sample that could not be made, -EINVAL or -ERANGE for one that does not fit its fields. */
struct proto_done {
    uint32_t rows;
    struct proto_error error;
};
PROTO_SIZE(proto_done, 2056);

/* The start of memory 0. The client writes it with relaxed stores; the daemon only reports it. */
struct proto_shared {
    uint64_t reserved_v1;              /* Clients of protocol 1 write here. */
    _Atomic uint64_t wait_ns;          /* Spent in finished waits for a batch. */
    _Atomic uint64_t waiting_since_ns; /* CLOCK_MONOTONIC at the start of a wait in progress, else 0. */
    _Atomic uint64_t taken_slots; /* The client sets a slot's bit at acquire, and the daemon clears it. */
    uint64_t reserved[28];
};
PROTO_SIZE(proto_shared, 256);

struct proto_slice {
    uint64_t first_row; /* Its place in the slot's indices and validity. */
    uint64_t rows;
};
PROTO_SIZE(proto_slice, 16);

#define PROTO_SLOT_LAST 1U /* The last step of its epoch. */

/* Describes the batch in one slot. In memory 0 it is followed by an int64 index for each row that the slot
 * has room for, and then by a byte for each that says whether the row is valid. */
struct proto_slot {
    uint64_t epoch, step;
    uint64_t position;          /* Of the step's first sample. */
    uint64_t global_valid_rows; /* The positions that the step takes. */
    uint32_t flags, reserved;
    struct proto_slice slices[PROTO_MAX_SHARDS];
};
PROTO_SIZE(proto_slot, 1064);

/* Where a slot's proto_slot lies in memory 0, for slots with room for `rows` rows over all slices. */
static inline uint64_t proto_slot_offset(uint64_t rows, uint32_t slot) {
    uint64_t stride = (sizeof(struct proto_slot) + rows * (sizeof(int64_t) + 1) + 63) / 64 * 64;
    return sizeof(struct proto_shared) + slot * stride;
}

static inline int64_t *proto_slot_indices(struct proto_slot *slot) {
    return (int64_t *)(slot + 1);
}

static inline uint8_t *proto_slot_valid(struct proto_slot *slot, uint64_t rows) {
    return (uint8_t *)(proto_slot_indices(slot) + rows);
}

/* Where one field of one slice lies in a batch, and its size. */
struct proto_extent {
    uint64_t
        offset_bytes; /* In the shard's part of the slot, or for byte strings in the slice's host part. */
    uint64_t rows, length; /* The slice's rows, in every form; and see proto_form. */
};
PROTO_SIZE(proto_extent, 24);

/* How many elements the array of a field that is not fixed has. */
static inline uint64_t proto_extent_elements(enum proto_form form, const struct proto_extent *extent) {
    if (form == PROTO_FORM_OFFSETS)
        return extent->rows + 1;
    return form == PROTO_FORM_LONGEST ? extent->rows * extent->length : extent->length;
}

/* Memory 0 is the proto_shared, each slot's proto_slot with its rows, the extents by slot, slice and field,
 * the host parts by slot and slice, and likewise the room for JPEG files. Protocol 1 ends before the extents.
 */
struct proto_counts {
    uint64_t slot_rows;
    uint32_t slots, slices, fields;
};

/* Where a slot's extents start in memory 0. */
static inline uint64_t proto_extents_offset(const struct proto_counts *counts, uint32_t slot) {
    return proto_slot_offset(counts->slot_rows, counts->slots) +
           (uint64_t)slot * counts->slices * counts->fields * sizeof(struct proto_extent);
}

static inline uint64_t proto_align(uint64_t bytes) {
    return (bytes + PROTO_ALIGN_BYTES - 1) / PROTO_ALIGN_BYTES * PROTO_ALIGN_BYTES;
}

/* Where a slice's host part of a slot starts in memory 0. */
static inline uint64_t proto_host_offset(const struct proto_counts *counts, uint64_t host_bytes,
                                         uint32_t slot, uint32_t slice) {
    return proto_align(proto_extents_offset(counts, counts->slots)) +
           ((uint64_t)slot * counts->slices + slice) * host_bytes;
}

/* Where a slice's room for JPEG files starts in memory 0. That of slot `counts->slots` is the memory's end.
 */
static inline uint64_t proto_jpegs_offset(const struct proto_counts *counts, const struct proto_ring *ring,
                                          uint32_t slot, uint32_t slice) {
    return proto_host_offset(counts, ring->host_bytes, counts->slots, 0) +
           ((uint64_t)slot * counts->slices + slice) * ring->jpeg_bytes;
}

#define PROTO_JPEG_MAX_BYTES (16U << 20)
#define PROTO_JPEG_MAX_SIDE 8192U
#define PROTO_JPEG_MAX_PIXELS (24U << 20)

/* One direction of a row. The image's pixels from `start` are scaled from `length` to `scaled`.
 * `count` of those, from `skip` on, follow `pad` black ones. */
struct proto_axis {
    uint32_t start, length, scaled, skip, count, pad;
    uint32_t reversed; /* The `count` pixels come last first. */
};

/* The top of a baseline JPEG's image. */
struct proto_scan {
    uint32_t width, height;
    uint32_t components;             /* 1 for grey, or 3 for YCbCr. */
    uint32_t luma_across, luma_down; /* A group's blocks: 1 or 2, and 1 for grey. */
    uint32_t interval;               /* The groups from one restart to the next, or 0. */
    uint32_t marks;                  /* At least 2. */
};

/* The room for JPEG files starts with `jpeg_fields` of these for each of the slice's rows. */
struct proto_jpeg {
    uint64_t offset_bytes; /* Of what jpeg.h describes, within the room. */
    uint32_t bytes;        /* 0 if the daemon has written the row. */
    uint32_t field;        /* It is uint8 of shape [height, width, 1 or 3]. */
    uint32_t bicubic;      /* The filter is Pillow's bicubic one, and not its bilinear one. */
    struct proto_scan scan;
    struct proto_axis x, y;
};
PROTO_SIZE(proto_jpeg, 104);
PROTO_SIZE(proto_tables, 1408);
PROTO_SIZE(proto_mark, 8);

/* How far the files start after their descriptions. */
static inline uint64_t proto_jpegs_bytes(uint64_t slice_rows, uint32_t jpeg_fields) {
    return proto_align(slice_rows * jpeg_fields * sizeof(struct proto_jpeg));
}

/* How far byte strings start after their offsets. */
static inline uint64_t proto_strings_offset(uint64_t rows) {
    return proto_align((rows + 1) * sizeof(int64_t));
}

#define PROTO_ARRAY_MAGIC "\x89LDARRAY"
#define PROTO_ARRAY_DATA_OFFSET 4096U

/* The start of an array in memory. Its elements follow at PROTO_ARRAY_DATA_OFFSET, in C order. */
struct proto_array {
    char magic[8];
    char dtype[PROTO_DTYPE_BYTES];
    uint32_t ndim, reserved;
    uint64_t shape[PROTO_MAX_DIMS + 1]; /* Samples first. */
};
PROTO_SIZE(proto_array, 296);
