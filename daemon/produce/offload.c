#include "daemon/produce/offload.h"

#include "daemon/produce/baseline.h"
#include "daemon/produce/codec/cache.h"
#include "daemon/produce/codec/view.h"

/* The CPU decodes a smaller image in less time than it takes to hand one to the GPU. */
#define LEAST_SIDE 48U
#define FILE_ALIGN_BYTES 64U
/* Colour is interpolated between lines, so a crop's last one depends on the next. */
#define MARGIN_LINES 2U

void offload_area_reset(struct offload_area *area, uint8_t *base, uint64_t bytes, uint32_t fields,
                        uint64_t slice_rows) {
    *area = (struct offload_area){
        .base = base, .bytes = bytes, .fields = fields, .used_bytes = proto_jpegs_bytes(slice_rows, fields)};
}

/* The option that the GPU's kernel does not reproduce, or NULL. */
static const char *options_obstacle(const struct image_options *options) {
    if (options->mode == IMAGE_UNCHANGED)
        return "\"mode\": \"unchanged\"";
    if (options->interpolation == INTERPOLATION_NEAREST)
        return "\"interpolation\": \"nearest\"";
    return options->views ? "\"views\"" : NULL;
}

int offload_describe(struct field *field, const struct image_options *options, const char *where,
                     struct error *err) {
    const char *obstacle = options_obstacle(options);
    field->needs_gpu = options->decoder == DECODER_GPU;
    field->wants_gpu = options->decoder != DECODER_CPU;
    field->suits_gpu = !obstacle;
    if (field->needs_gpu && obstacle)
        return error_set(err, -EINVAL,
                         "%s.decoder: is \"gpu\", but only the CPU decodes with %s; give \"auto\" or \"cpu\"",
                         where, obstacle);
    return 0;
}

static struct proto_jpeg *row_entries(const struct offload *offload, uint64_t row) {
    return (struct proto_jpeg *)offload->area->base + (offload->first_row + row) * offload->area->fields;
}

void offload_clear(const struct offload *offload, uint64_t rows) {
    if (offload->area)
        memset(row_entries(offload, 0), 0, rows * offload->area->fields * sizeof(struct proto_jpeg));
}

static void *checker_create(void) {
    return baseline_checker_create();
}

static void checker_destroy(void *checker) {
    baseline_checker_destroy(checker);
}

static const struct scratch_type checker_scratch = {checker_create, checker_destroy};

static int header_is_enough(struct decoding *decoding, struct error *err) {
    (void)decoding, (void)err;
    return DECODE_ENOUGH;
}

/* Whether the header is one that the CPU would take too, of an image that the GPU need not turn. */
static bool header_suits(const struct image_options *options, struct cursor file,
                         struct picture_header *out) {
    struct decoding decoding = {.file = file, .plan = header_is_enough};
    struct error err;
    if (cursor_peek(&file) != 0xff || decode_picture(&decoding, &err) != DECODE_ENOUGH)
        return false;
    *out = decoding.header;
    uint64_t width = out->width, height = out->height;
    return min_u64(width, height) >= LEAST_SIDE && max_u64(width, height) <= PROTO_JPEG_MAX_SIDE &&
           width * height <= PROTO_JPEG_MAX_PIXELS && (!options->exif || out->orientation == 1) &&
           (!options->as_is || (width == options->width && height == options->height));
}

static struct proto_axis axis_describe(const struct axis *axis) {
    return (struct proto_axis){axis->start, axis->length, axis->scaled,  axis->skip,
                               axis->count, axis->pad,    axis->reversed};
}

/* With "gpu" the cache is not asked, since what it happens to hold would then decide the pixels. */
static bool row_is_offered(const struct field_fill *fill, uint64_t row) {
    const struct recipe *recipe = fill->recipe;
    return recipe->field->needs_gpu ||
           (fill->offload.overflows &&
            !image_cache_holds(column_sample_id(recipe->column, fill->indices[row])));
}

bool offload_row(const struct field_fill *fill, uint64_t row, const struct image_options *options,
                 struct cursor file) {
    const struct offload *offload = &fill->offload;
    const struct field *field = fill->recipe->field;
    struct offload_area *area = offload->area;
    struct picture_header header;
    if (!area || !field->jpeg_room_bytes || !row_is_offered(fill, row) ||
        file.left_bytes > PROTO_JPEG_MAX_BYTES || area->used_bytes + file.left_bytes > area->bytes ||
        !header_suits(options, file, &header))
        return false;
    struct baseline_checker *checker = scratch_get(fill->thread_scratch, &checker_scratch);
    struct baseline jpeg;
    struct view view = view_choose(options, header.width, header.height, fill->keys[row]);
    uint32_t lines = view.y.start + view.y.length + MARGIN_LINES;
    if (!checker || !baseline_check(checker, file, lines, &jpeg) || jpeg.bytes > PROTO_JPEG_MAX_BYTES)
        return false;
    uint64_t offset_bytes = atomic_fetch_add(&area->used_bytes, round_up(jpeg.bytes, FILE_ALIGN_BYTES));
    if (offset_bytes + jpeg.bytes > area->bytes)
        return false;
    baseline_write(checker, area->base + offset_bytes);
    row_entries(offload, row)[field->jpeg_entry] =
        (struct proto_jpeg){.offset_bytes = offset_bytes,
                            .bytes = (uint32_t)jpeg.bytes,
                            .field = fill->field_number,
                            .scan = jpeg.scan,
                            .bicubic = options->interpolation == INTERPOLATION_BICUBIC,
                            .x = axis_describe(&view.x),
                            .y = axis_describe(&view.y)};
    area->files++;
    return true;
}
