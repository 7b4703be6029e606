/* Reads and names single samples of a column. */
#include "daemon/source/column.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/text.h"

int column_read(const struct column *column, uint64_t sample, struct reader *reader, struct blob *out,
                struct error *err) {
    const struct segment *segment = column_segment(column, sample);
    const struct part *part = segment->part;
    struct extent extent = {0};
    uint64_t own = sample - segment->first;
    int rc = part->format->load
                 ? part->format->load(part, own, reader, SAMPLE_MAX_BYTES, out, &extent.bytes, err)
                 : part->format->find(part, segment->field, own, &extent, err);
    if (rc == 0 && extent.bytes > SAMPLE_MAX_BYTES)
        return error_set(err, -EBADMSG, "%s: has %s, and the limit is %s a sample; shrink or remove it",
                         column_name_sample(column, sample).text, text_size(extent.bytes).text,
                         text_size(SAMPLE_MAX_BYTES).text);
    if (rc < 0 || part->format->load)
        return rc;
    rc = blob_resize(out, extent.bytes, err);
    extent.to = out->data;
    return rc < 0 ? rc : reader_fill(reader, &extent, 1, NULL, err);
}

struct sample_name column_name_sample(const struct column *column, uint64_t sample) {
    const struct segment *segment = column_segment(column, sample);
    const struct part *part = segment->part;
    struct sample_name name;
    (void)snprintf(name.text, sizeof(name.text), "%s: sample %" PRIu64, part->path, sample - segment->first);
    if (part->format->name_sample)
        part->format->name_sample(part, segment->field, sample - segment->first, &name);
    return name;
}
