/* Dense fields: gathered straight into the slot, or through the stage where the dtype changes. */
#include <inttypes.h>

#include "common/util.h"
#include "daemon/collate/convert.h"
#include "daemon/collate/gather.h"
#include "daemon/collate/kind.h"

#define MISS_COST_BYTES 256U           /* Of reaching a row at all. */
#define UNCACHED_ROW_BYTES (256 * KIB) /* A batch of such rows leaves the cache before anyone reads it. */

/* Each element of a Fortran array is a cache miss of its own. */
static uint64_t dense_cost_bytes(const struct column *column, const struct field *field) {
    uint64_t bytes = column->type.bytes;
    for (size_t i = 0; i < column->segment_count; i++)
        if (column->segments[i].part->fields[column->segments[i].field].array.fortran)
            bytes = column->type.bytes / dtype_bytes(column->type.dtype) * 64;
    return max_u64(max_u64(bytes, field->row_bytes), MISS_COST_BYTES);
}

static int dense_plan(struct recipe *recipe, const json_t *options, const char *where, struct error *err) {
    const struct sample_type *type = &recipe->column->type;
    struct field *field = recipe->field;
    field->dtype = type->dtype;
    int rc = dtype_from_key(options, where, &field->dtype, err);
    if (rc < 0)
        return rc;
    if (!convert_possible(type->dtype, field->dtype))
        return error_set(err, -EINVAL,
                         "%s.dtype: %s to %s would drop the imaginary part; choose a complex dtype", where,
                         dtype_name(type->dtype), dtype_name(field->dtype));
    field->ndim = type->ndim;
    memcpy(field->shape, type->shape, sizeof(field->shape));
    field->row_bytes = type->bytes / dtype_bytes(type->dtype) * dtype_bytes(field->dtype);
    recipe->row_cost_bytes = dense_cost_bytes(recipe->column, field);
    return 0;
}

static int dense_copy(const struct recipe *recipe, struct collate_scratch *scratch,
                      const struct collate_task *task, uint8_t *out, struct error *err) {
    uint64_t row_bytes = recipe->field->row_bytes;
    for (uint64_t row = 0; row < task->rows; row++) {
        column_locate(recipe->column, task->indices[row], &scratch->extents[row]);
        scratch->extents[row].to = out + row * row_bytes;
    }
    bool streaming = task->for_gpu || row_bytes >= UNCACHED_ROW_BYTES;
    return reader_fill(scratch->reader, scratch->extents, task->rows,
                       streaming ? gather_supported()[0] : gather_cached, err);
}

static int dense_misfit(const struct recipe *recipe, uint64_t sample, const void *element,
                        struct error *err) {
    const struct column *column = recipe->column;
    const struct segment *segment = column_segment(column, sample);
    bool integer = dtype_kind(column->type.dtype) == 'i' || dtype_kind(column->type.dtype) == 'u';
    return error_set(
        err, -ERANGE,
        "%s: sample %" PRIu64 " holds %.*Lg, which does not fit %s; choose a wider dtype for the "
        "field \"%s\"",
        segment->part->file->path, sample - segment->first, integer ? 20 : 9,
        convert_value(column->type.dtype, element), dtype_name(recipe->field->dtype), column->name);
}

/* Fills the stage with the task's stored bytes from `start` on, and gives how many. */
static int dense_stage(const struct column *column, struct collate_scratch *scratch,
                       const struct collate_task *task, uint64_t start, uint64_t *staged_bytes,
                       struct error *err) {
    uint64_t skip_bytes = start % column->type.bytes, bytes = 0;
    size_t count = 0;
    for (uint64_t row = start / column->type.bytes; row < task->rows && bytes < STAGE_BYTES; row++) {
        struct extent *extent = &scratch->extents[count++];
        column_locate(column, task->indices[row], extent);
        extent->offset += skip_bytes;
        extent->bytes = min_u64(extent->bytes - skip_bytes, STAGE_BYTES - bytes);
        extent->to = scratch->stage + bytes;
        bytes += extent->bytes;
        skip_bytes = 0;
    }
    *staged_bytes = bytes;
    return reader_fill(scratch->reader, scratch->extents, count, gather_cached, err);
}

static int dense_convert(const struct recipe *recipe, struct collate_scratch *scratch,
                         const struct collate_task *task, uint8_t *out, struct error *err) {
    const struct sample_type *type = &recipe->column->type;
    enum dtype to = recipe->field->dtype;
    uint64_t item_bytes = dtype_bytes(type->dtype), staged_bytes = 0;
    for (uint64_t done = 0; done < task->rows * type->bytes; done += staged_bytes) {
        int rc = dense_stage(recipe->column, scratch, task, done, &staged_bytes, err);
        if (rc < 0)
            return rc;
        uint64_t good_bytes =
            item_bytes * convert(type->dtype, scratch->stage, to, out + done / item_bytes * dtype_bytes(to),
                                 staged_bytes / item_bytes);
        if (good_bytes < staged_bytes)
            return dense_misfit(recipe, task->indices[(done + good_bytes) / type->bytes],
                                scratch->stage + good_bytes, err);
    }
    return 0;
}

static int dense_fill(const struct recipe *recipe, struct collate_scratch *scratch, struct collate_task *task,
                      uint8_t *out, struct error *err) {
    if (recipe->field->dtype == recipe->column->type.dtype)
        return dense_copy(recipe, scratch, task, out, err);
    return dense_convert(recipe, scratch, task, out, err);
}

const struct field_kind dense_kind = {
    .options = (const char *const[]){"dtype", NULL}, .plan = dense_plan, .fill = dense_fill};
