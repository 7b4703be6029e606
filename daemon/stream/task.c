#include "daemon/stream/task.h"

#include "common/util.h"

/* Copies smaller than this reach less than half of the link's rate. */
#define EARLY_COPY_BYTES (256 * KIB)

uint64_t task_rows_choose(const struct supply *supply) {
    uint64_t slice_rows = supply->layout.slice_rows;
    return div_up(slice_rows, div_up(slice_rows, collator_task_rows(supply->collator)));
}

/* The consumer can write to this memory, so the daemon never reads it back. */
static void rows_record(const struct supply *supply, const struct task *task, const uint64_t *indices) {
    struct proto_slot *header = rings_slot_header(&supply->rings, task->slot);
    uint64_t first = task->slice * supply->layout.slice_rows + task->first_row;
    int64_t *shown = proto_slot_indices(header) + first;
    uint8_t *valid = proto_slot_valid(header, supply->layout.slot_rows) + first;
    for (uint64_t row = 0; row < task->rows; row++) {
        shown[row] = (int64_t)indices[row];
        valid[row] = task->first_row + row < task->part.samples;
    }
}

int task_fill(const struct supply *supply, const struct task *task, struct collate_scratch *scratch,
              struct error *err) {
    uint64_t positions[COLLATE_MAX_ROWS];
    uint64_t indices[COLLATE_MAX_ROWS];
    uint64_t keys[COLLATE_MAX_ROWS];
    for (uint64_t row = 0; row < task->rows; row++)
        positions[row] = step_row_position(&task->step, &task->part, task->first_row + row);
    int rc =
        sampler_draw(supply->sampler, scratch, task->step.epoch, positions, task->rows, indices, keys, err);
    if (rc)
        return rc;
    rows_record(supply, task, indices);

    uint8_t *slice = rings_slice(&supply->rings, task->slot, task->slice);
    uint8_t *out[PROTO_MAX_FIELDS];
    for (uint32_t field = 0; field < supply->layout.field_count; field++)
        out[field] = slice + layout_offset(&supply->layout, field, task->first_row);
    struct collate_task work = {
        .rows = task->rows, .indices = indices, .keys = keys, .out = out, .for_gpu = supply->rings.first_gpu};
    uint64_t bad_row;
    return collator_fill(supply->collator, scratch, &work, &bad_row, err);
}

size_t task_copies(const struct supply *supply, const struct task *task, uint64_t task_rows, bool ends_slice,
                   const struct shard *shard, struct copy *copies) {
    const struct layout *layout = &supply->layout;
    const uint8_t *from = rings_slice(&supply->rings, task->slot, task->slice);
    uint64_t to_bytes = shard->memory.offset_bytes + task->slot * shard->memory.stride_bytes;
    size_t count = 0;
    for (uint32_t field = 0; field < layout->field_count; field++) {
        uint64_t row_bytes = layout->fields[field].row_bytes;
        bool early = row_bytes * task_rows >= EARLY_COPY_BYTES;
        uint64_t offset = layout_offset(layout, field, early ? task->first_row : 0);
        uint64_t bytes = row_bytes * (early ? task->rows : ends_slice ? task->part.rows : 0);
        if (bytes == 0)
            continue;
        /* Two copies become one where only a field's padding lies between them. */
        struct copy *last = count ? &copies[count - 1] : NULL;
        if (last && offset == layout->field_offsets[field] &&
            round_up(last->to_bytes - to_bytes + last->bytes, PROTO_ALIGN_BYTES) == offset)
            last->bytes = to_bytes + offset + bytes - last->to_bytes;
        else
            copies[count++] =
                (struct copy){.from = from + offset, .to_bytes = to_bytes + offset, .bytes = bytes};
    }
    return count;
}
