/* Every image format, with EXIF, crop, resize and flip. The pieces are the "image" option and the picture. */
#include <stdlib.h>
#include <xxhash.h>
#include <zlib.h>

#include "daemon/produce/baseline.h"
#include "daemon/produce/codec/render.h"
#include "tests/fuzz/fuzz.h"

/* Larger ones only take longer. */
#define MOST_PICTURE_PIXELS (1U << 17)
#define MOST_ROW_PIXELS (1U << 15)
#define MOST_VIEWS 4

static struct renderer *veteran; /* Keeps what earlier pictures have left in its buffers. */
static struct baseline_checker *checker;

void fuzz_start(void) {
    veteran = renderer_create();
    checker = baseline_checker_create();
    fuzz_require(veteran && checker);
}

/* Next to no mutation keeps a chunk's checksum true. */
static void png_mend(uint8_t *bytes, size_t count) {
    struct cursor file = {bytes, count};
    if (!cursor_skip(&file, "\x89PNG\r\n\x1a\n"))
        return;
    for (uint64_t length; cursor_integer(&file, 4, true, &length);) {
        const uint8_t *chunk = cursor_take(&file, 4 + length + 4);
        if (!chunk)
            return;
        uint32_t crc = __builtin_bswap32((uint32_t)crc32_z(0, chunk, 4 + length));
        memcpy(bytes + (chunk - bytes) + 4 + length, &crc, sizeof crc);
    }
}

/* 0 for a picture that does not decode. */
static uint64_t row_hash(struct renderer *renderer, const struct image_options *options, struct cursor file,
                         uint64_t key, int background) {
    size_t bytes = image_view_count(options) * image_view_bytes(options);
    uint8_t *row = malloc(bytes);
    fuzz_require(renderer && row);
    memset(row, background, bytes);
    struct error err = {0};
    int rc = render_row(renderer, options, file, NULL, key, row, &err);
    uint64_t hash = fuzz_passed(rc, &err) ? XXH3_64bits(row, bytes) : 0;
    fuzz_require(rc == 0 || rc == -EBADMSG);
    free(row);
    return hash;
}

static void picture_render(struct image_options *options, struct cursor file, uint64_t key) {
    struct error err = {0};
    struct image_options own = *options;
    own.width = 0;
    if (!fuzz_passed(render_adopt(&own, file, &err), &err) ||
        (uint64_t)own.height * own.width > MOST_PICTURE_PIXELS ||
        (uint64_t)options->height * options->width > MOST_ROW_PIXELS || options->views > MOST_VIEWS ||
        !fuzz_passed(render_adopt(options, file, &err), &err))
        return;
    /* A row that depends on anything but its inputs would show another picture's pixels. */
    struct renderer *fresh = renderer_create();
    uint64_t hash = row_hash(fresh, options, file, key, 0);
    renderer_destroy(fresh);
    fuzz_require(!hash || hash == row_hash(veteran, options, file, key, 0xa5));
}

/* The marks of a good file must rise from its start to its end, where the lines' last block ends. */
static void baseline_try(struct cursor file) {
    struct baseline jpeg;
    if (!baseline_check(checker, file, 1 + file.left_bytes % 64, &jpeg))
        return;
    struct proto_tables *tables = malloc(jpeg.bytes);
    fuzz_require(tables);
    baseline_write(checker, (uint8_t *)tables);
    const struct proto_scan *scan = &jpeg.scan;
    const struct proto_mark *mark = (void *)(tables + 1), *last = mark + scan->marks - 1;
    fuzz_require(scan->marks >= 2 && !mark->bit && !mark->value);
    for (; mark < last; mark++)
        fuzz_require(mark[0].bit < mark[1].bit && mark[0].value < mark[1].value);
    uint64_t groups =
        div_up(scan->width, 8UL * scan->luma_across) * div_up(scan->height, 8UL * scan->luma_down);
    fuzz_require(last->value ==
                 groups * (scan->luma_across * scan->luma_down + scan->components - 1) * PROTO_BLOCK_VALUES);
    fuzz_require((const uint8_t *)(last + 1) + last->bit / 8 <= (uint8_t *)tables + jpeg.bytes);
    free(tables);
}

void fuzz_one(struct cursor input) {
    struct cursor text = fuzz_piece(&input);
    json_t *image = json_loadb((const char *)text.next, text.left_bytes, 0, NULL);
    struct image_options options;
    struct error err = {0};
    if (fuzz_passed(image_options_parse(image, "image", &options, &err), &err)) {
        uint8_t *bytes = fuzz_copy(input);
        png_mend(bytes, input.left_bytes);
        picture_render(&options, (struct cursor){bytes, input.left_bytes}, input.left_bytes);
        baseline_try((struct cursor){bytes, input.left_bytes});
        free(bytes);
    }
    json_decref(image);
}
