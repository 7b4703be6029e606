#include "daemon/dataset/joined.h"

#include <stdlib.h>
#include <string.h>

#include "common/convert.h"
#include "common/keys.h"
#include "common/util.h"
#include "daemon/dataset/lists.h"
#include "daemon/dataset/packs.h"
#include "daemon/store/share.h"

#define MOST_EXTENTS 64U
#define BLOCK_ELEMENTS (UINT64_C(1) << 20) /* Of windows over a file without blocks of its own. Frozen. */

/* The state of a shard file that is joined. Its fields are the lists, in their order. */
struct joined {
    struct shard_file stored;
    struct lists lists;
    uint64_t row_length;
    uint64_t stride;     /* From one window to the next; 0 for packs. */
    struct index *index; /* Shared: a struct packs or, for windows, a struct documents. */
};

static const struct format_ops pack_format, window_format;

static const struct joined *joined_of(const struct shard_file *shard_file) {
    return shard_file->format == &pack_format || shard_file->format == &window_format ? shard_file->state
                                                                                      : NULL;
}

const struct shard_file *joined_stored(const struct shard_file *shard_file) {
    const struct joined *joined = joined_of(shard_file);
    return joined ? &joined->stored : shard_file;
}

bool joined_is_packed(const struct shard_file *shard_file) {
    return shard_file->format == &pack_format;
}

bool joined_are_at_odds(const struct shard_file *shard_file, const struct shard_file *other) {
    const struct joined *a = joined_of(shard_file), *b = joined_of(other);
    return a && b && a->stride == b->stride && (!a->stride || a->row_length == b->row_length) &&
           shard_file->digest != other->digest;
}

bool joined_is_shifted(const struct shard_file *shard_file, const struct shard_file *other) {
    const struct joined *a = joined_of(shard_file), *b = other ? joined_of(other) : NULL;
    if (!a || !a->stride || (b && a->stride == b->stride && a->row_length == b->row_length))
        return false;
    const struct documents *documents = a->index->data;
    return documents->starts[documents->count + 1] > 0;
}

bool joined_is_void(const struct shard_file *shard_file) {
    const struct joined *joined = joined_of(shard_file);
    return joined && !joined->stored.samples;
}

bool segment_has_spans(const struct segment *segment) {
    const struct shard_file *shard_file = segment->shard_file;
    return joined_of(shard_file) ||
           (shard_file->documents && shard_file->fields[segment->field].storage == STORAGE_FIXED);
}

static struct spans segment_spans(const struct segment *segment, uint64_t sample) {
    const struct shard_file *shard_file = segment->shard_file;
    const struct shard_file_field *field = &shard_file->fields[segment->field];
    const struct joined *joined = joined_of(shard_file);
    struct spans spans = {.path = shard_file->path,
                          .stored = joined ? &joined->lists.each[segment->field].column : NULL,
                          .row_length = field->array.type.shape[0]};
    if (joined && !joined->stride) {
        const struct packs *packs = joined->index->data;
        spans.piece = packs->pieces + packs_firsts(packs)[sample];
        spans.pieces_end = packs->pieces + packs_firsts(packs)[sample + 1];
    } else if (segment_has_spans(segment)) {
        spans.documents = joined ? joined->index->data : shard_file->documents;
        spans.origin =
            sample * (joined ? joined->stride : field->stride_bytes / dtype_bytes(field->array.type.dtype));
        spans.document = documents_find(spans.documents, spans.origin);
    }
    return spans;
}

struct spans spans_begin(const struct column *column, uint64_t sample) {
    const struct segment *segment = column_segment(column, sample);
    return segment_spans(segment, sample - segment->first);
}

bool spans_next(struct spans *spans) {
    const struct documents *documents = spans->documents;
    spans->at += spans->length;
    spans->length = 0;
    if (spans->piece != spans->pieces_end) {
        spans->document = spans->piece->document;
        spans->first = spans->piece->part * spans->row_length;
        spans->length = spans->piece++->length;
    } else if (documents && spans->at < spans->row_length) {
        uint64_t token = spans->origin + spans->at;
        while (spans->document < documents->count && documents->starts[spans->document + 1] <= token)
            spans->document++;
        uint64_t end =
            spans->document < documents->count ? documents->starts[spans->document + 1] : documents->tokens;
        spans->first = token - documents->starts[spans->document];
        spans->length = min_u64(end - token, spans->row_length - spans->at);
    }
    return spans->length > 0;
}

/* A bad document gets a pack of its own, or one element of a window, so that on_error can judge it. */
static uint64_t bad_length(const struct joined *joined) {
    return joined->stride ? 1 : joined->row_length;
}

/* Fails if the span stands for a document that is bad in another field, which may not be read at all. */
static int span_check(const struct joined *joined, const struct spans *spans, struct reader *reader,
                      struct error *err) {
    return joined->lists.count > 1 && !spans->first && spans->length == bad_length(joined)
               ? lists_length(&joined->lists, spans->document, reader, &(uint64_t){0}, err)
               : 0;
}

int joined_read(const struct column *column, uint64_t sample, uint64_t skip_bytes, uint64_t bytes,
                uint8_t *to, gather_fn *gather, struct reader *reader, struct error *err) {
    struct extent extents[MOST_EXTENTS];
    size_t count = 0;
    const struct joined *joined = joined_of(column_segment(column, sample)->shard_file);
    struct spans spans = spans_begin(column, sample);
    enum dtype stored = spans.stored->type.dtype;
    uint64_t item_bytes = dtype_bytes(stored), wide_bytes = dtype_bytes(column->type.dtype);
    uint64_t begin = skip_bytes / wide_bytes, end = begin + bytes / wide_bytes, at = begin;
    while (at < end && spans_next(&spans)) {
        uint64_t stop = min_u64(spans.at + spans.length, end);
        struct sample_place place;
        if (stop <= at)
            continue;
        if (span_check(joined, &spans, reader, err) ||
            column_place(spans.stored, spans.document, reader, &place, err))
            return err->code;
        if (place.extent.bytes / item_bytes < spans.first + spans.length)
            return error_set(err, -ESTALE, "%s: its size changed while in use; open the stream again",
                             column_name_sample(spans.stored, spans.document).text);
        uint64_t offset = (spans.first + at - spans.at) * item_bytes;
        struct extent extent = {place.extent.file, place.extent.offset + offset, (stop - at) * item_bytes,
                                place.extent.encoded, to + (at - begin) * item_bytes};
        if (extent.file)
            extents[count++] = extent;
        else
            memcpy(extent.to, place.data + offset, extent.bytes);
        at = stop;
        if (count == MOST_EXTENTS && reader_fill(reader, extents, count, gather, err))
            return err->code;
        count %= MOST_EXTENTS;
    }
    if (count && reader_fill(reader, extents, count, gather, err))
        return err->code;
    if (wide_bytes > item_bytes) /* In a mix with wider tokens. */
        convert_widen(to, at - begin, stored, column->type.dtype);
    memset(to + (at - begin) * wide_bytes, 0, (end - at) * wide_bytes);
    return 0;
}

void joined_expect(const struct column *column, const uint64_t *samples, size_t count,
                   struct reader *reader) {
    struct extent room[MOST_EXTENTS];
    uint64_t documents[MOST_EXTENTS];
    for (size_t i = 0; i < count; i++) {
        struct spans spans = spans_begin(column, samples[i]);
        size_t found = 0;
        if (!spans.stored)
            continue;
        /* Only a document's start can be asked for. */
        while (found < MOST_EXTENTS && spans_next(&spans))
            if (spans.first == 0)
                documents[found++] = spans.document;
        if (found)
            column_expect(spans.stored, documents, found, spans.row_length * spans.stored->type.bytes, reader,
                          room);
    }
}

static uint64_t pack_first_document(const struct packs *packs, uint64_t pack) {
    return packs->pieces[packs_firsts(packs)[pack]].document;
}

/* A block is a run, or as many as it takes to reach the end of one of the file's own blocks. */
static uint64_t pack_block_end(const struct shard_file *shard_file, uint64_t sample) {
    const struct joined *joined = shard_file->state;
    const struct shard_file *stored = &joined->stored;
    const struct packs *packs = joined->index->data;
    const uint32_t *ends = packs_runs(packs);
    uint64_t run = 0;
    for (uint64_t last = packs->run_count - 1, middle; run < last;)
        if (ends[middle = (run + last) / 2] > sample)
            last = middle;
        else
            run = middle + 1;
    while (stored->format->block_end && ends[run] < packs->count &&
           stored->format->block_end(stored, pack_first_document(packs, run ? ends[run - 1] : 0)) >
               pack_first_document(packs, ends[run]))
        run++;
    return ends[run];
}

/* A block is the windows that start in one of the file's own blocks. */
static uint64_t window_block_end(const struct shard_file *shard_file, uint64_t sample) {
    const struct joined *joined = shard_file->state;
    const struct shard_file *stored = &joined->stored;
    const struct documents *documents = joined->index->data;
    uint64_t token = sample * joined->stride;
    uint64_t end =
        stored->format->block_end
            ? documents->starts[stored->format->block_end(stored, documents_find(documents, token))]
            : round_up(token + 1, BLOCK_ELEMENTS);
    return min_u64(div_up(end, joined->stride), shard_file->samples);
}

static void joined_close(struct shard_file *shard_file) {
    struct joined *joined = shard_file->state;
    share_release(joined->index);
    lists_clear(&joined->lists);
    shard_file_close(&joined->stored);
    free(joined);
    shard_file->file = NULL; /* It was borrowed. */
}

static const struct format_ops pack_format = {
    .name = "pack", .block_end = pack_block_end, .close = joined_close};
static const struct format_ops window_format = {
    .name = "window", .block_end = window_block_end, .close = joined_close};

struct building {
    const struct joined *joined;
    const struct open_context *context;
    size_t beside;
};

static int index_build(void *user, struct index *out, struct error *err) {
    const struct building *building = user;
    const struct joined *joined = building->joined;
    struct index lengths = {0};
    int rc = lists_measure(&joined->lists, bad_length(joined), building->beside, building->context,
                           joined->stride ? out : &lengths, err);
    if (rc == 0 && !joined->stride)
        rc = packs_build(out, lengths.data, joined->row_length, joined->stored.path, building->context, err);
    index_clear(&lengths);
    return rc;
}

static bool documents_are_sound(const struct index *index, uint64_t file_bytes) {
    (void)file_bytes;
    const struct documents *documents = index->data;
    bool sound = index->bytes > sizeof(*documents) && documents->count <= UINT32_MAX &&
                 index->bytes == sizeof(*documents) + (documents->count + 2) * sizeof(uint64_t) &&
                 documents->starts[0] == 0 && documents->starts[documents->count] == documents->tokens;
    for (uint64_t i = 0; sound && i < documents->count; i++)
        sound = documents->starts[i] <= documents->starts[i + 1];
    return sound;
}

/* Sets the shard file's samples and digest. */
static int joined_index(struct shard_file *shard_file, const struct open_context *context, size_t beside,
                        struct error *err) {
    static const struct index_cache packs_cache = {1, packs_are_sound},
                                    documents_cache = {1, documents_are_sound};
    struct joined *joined = shard_file->state;
    uint64_t tag = digest_number(lists_hash(&joined->lists), joined->stride ? 0 : joined->row_length);
    if (file_index_tagged(shard_file->file, tag, joined->stride ? &documents_cache : &packs_cache,
                          index_build, &(struct building){joined, context, beside}, &joined->index, err))
        return err->code;
    const struct documents *documents = joined->index->data;
    const struct packs *packs = joined->index->data;
    if (joined->stride
            ? documents->count != joined->stored.samples
            : packs->documents != joined->stored.samples || packs->row_length != joined->row_length)
        return error_set(err, -ESTALE, "%s: its cached index is of other data; delete loaderd's cache folder",
                         shard_file->path);
    shard_file->samples =
        joined->stride ? windows_count(documents->tokens, joined->row_length, joined->stride) : packs->count;
    shard_file->digest = digest_number(joined->stride ? documents->digest : packs->digest,
                                       joined->stride << 32 | joined->row_length);
    return 0;
}

static int joined_add_fields(struct shard_file *shard_file, struct error *err) {
    const struct joined *joined = shard_file->state;
    for (uint32_t i = 0; i < joined->lists.count; i++) {
        const struct list *list = &joined->lists.each[i];
        if (shard_file_add_field(shard_file, joined->stored.fields[list->segment.field].name, STORAGE_JOINED,
                                 list->column.type.dtype, err))
            return err->code;
        shard_file->fields[i].cells.decoded_bytes =
            joined->stored.fields[list->segment.field].cells.decoded_bytes;
        struct sample_type *type = &shard_file->fields[i].array.type;
        type->ndim = 1;
        type->shape[0] = joined->row_length;
        type->bytes *= joined->row_length;
    }
    return 0;
}

int joined_open(struct shard_file *shard_file, struct opening opening, size_t beside, struct error *err) {
    bool packed = keys_get(opening.options, "pack");
    if (!packed && !keys_get(opening.options, "window"))
        return shard_file_open(shard_file, opening, err);
    if (packed && keys_get(opening.options, "window"))
        return error_set(err, -EINVAL, "%s: has both \"pack\" and \"window\"; choose one", opening.where);
    struct joined *joined = calloc(1, sizeof(*joined));
    if (!joined)
        return error_no_memory(err);
    *shard_file = (struct shard_file){.format = packed ? &pack_format : &window_format, .state = joined};
    if (shard_file_open(&joined->stored, opening, err))
        return err->code;
    if (!packed && shard_file_has_arrays(&joined->stored)) { /* Those are cut into windows already. */
        *shard_file = joined->stored;
        free(joined);
        return 0;
    }
    shard_file->path = joined->stored.path;
    shard_file->file = joined->stored.file;
    shard_file->picked = joined->stored.picked;
    if (packed ? keys_integer(opening.options, opening.where, "pack", 1, MAX_WINDOW, &joined->row_length, err)
               : window_read(&opening, &joined->row_length, &joined->stride, err))
        return err->code;
    if (joined_is_void(shard_file))
        return 0;
    return lists_find(&joined->lists, &joined->stored, &opening, packed ? "pack" : "window", err)
               ?: joined_add_fields(shard_file, err) ?: joined_index(shard_file, opening.context, beside, err);
}
