/* Samples that are joined from a shard file's documents: packs, and windows over lists. Such a shard file
 * stands in for the one that holds the documents, so orders, mixes and states see ordinary samples of one
 * shape. Its fields are STORAGE_JOINED, and are read by joined_read and not by column_place. */
#pragma once

#include "daemon/dataset/column.h"

/* As shard_file_open, and then applies "pack", or a "window" over lists. `beside` is how many files are being
 * opened with it, itself included. */
int joined_open(struct shard_file *shard_file, struct opening opening, size_t beside, struct error *err);

/* The shard file that it is joined from, or else itself. */
const struct shard_file *joined_stored(const struct shard_file *shard_file);

bool joined_is_packed(const struct shard_file *shard_file);

/* Whether both are packed, or cut into equal windows over lists, and yet their elements would not line up. */
bool joined_are_at_odds(const struct shard_file *shard_file, const struct shard_file *other);

/* Whether a bad document moves the windows of the first against whatever the other holds, which may be NULL.
 */
bool joined_is_shifted(const struct shard_file *shard_file, const struct shard_file *other);

/* Whether it would be joined from a file without documents. Then it has no fields, and must be left out. */
bool joined_is_void(const struct shard_file *shard_file);

/* Whether a segment's samples have spans: those above, and windows over a Megatron pair. */
bool segment_has_spans(const struct segment *segment);

/* A span is the part of one document that a pack or a window holds. This names the documents behind a sample,
 * without I/O:
 *
 *     for (struct spans spans = spans_begin(column, sample); spans_next(&spans);)
 *         ... spans.path, spans.document, spans.first, spans.length ...
 *
 * A sample whose segment has no spans gives none. */
struct spans {
    const char *path;
    uint64_t document;      /* Its number within the file, which is a table's row. */
    uint64_t first, length; /* In the document's elements. The length is never 0. */
    uint64_t at;            /* Where they lie in the sample. After the last span: where the padding starts. */
    const struct column
        *stored; /* The column whose samples are the documents. NULL for Megatron's windows. */

    /* The rest is private. */
    const struct documents *documents;
    const struct pack_piece *piece, *pieces_end;
    uint64_t origin, row_length;
};

struct spans spans_begin(const struct column *column, uint64_t sample);
bool spans_next(struct spans *spans);

/* Writes some whole elements of a sample, in the column's dtype, with zeros for a pack's padding. -EBADMSG if
 * one of those documents is bad. reader_finish must follow. */
int joined_read(const struct column *column, uint64_t sample, uint64_t skip_bytes, uint64_t bytes,
                uint8_t *to, gather_fn *gather, struct reader *reader, struct error *err);

/* Starts cold reads for those of the samples that are joined. */
void joined_expect(const struct column *column, const uint64_t *samples, size_t count, struct reader *reader);
