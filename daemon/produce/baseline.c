/* The segments are those of ITU-T T.81, annex B. */
#include "daemon/produce/baseline.h"

#include "common/buffer.h"
#include "daemon/produce/huffman.h"

enum marker {
    MARKER_FRAME = 0xc0,
    MARKER_HUFFMAN = 0xc4,
    MARKER_RESTART = 0xd0,
    MARKER_END = 0xd9,
    MARKER_SCAN = 0xda,
    MARKER_QUANTIZATION = 0xdb,
    MARKER_INTERVAL = 0xdd,
    MARKER_APPLICATION = 0xe0,
    MARKER_ADOBE = 0xee,
    MARKER_COMMENT = 0xfe,
};

#define LARGEST_GROUP_LINES 16U
#define QUANTIZATIONS 4U

struct baseline_checker {
    struct huffman *huffman;
    /* Of the last check. */
    struct proto_tables tables;
    struct buffer marks, data;
    size_t marks_bytes, data_bytes;
};

struct frame {
    uint64_t width, height, interval;
    const uint8_t *components; /* For each: its id, its sampling and its quantization table. */
    uint64_t component_count;
    const uint8_t *quantizations[QUANTIZATIONS];
    unsigned huffmans; /* One bit for each that is defined. */
};

struct baseline_checker *baseline_checker_create(void) {
    struct baseline_checker *checker = calloc(1, sizeof *checker);
    if (checker && (checker->huffman = huffman_create()))
        return checker;
    free(checker);
    return NULL;
}

void baseline_checker_destroy(struct baseline_checker *checker) {
    if (!checker)
        return;
    buffer_clear(&checker->marks);
    buffer_clear(&checker->data);
    free(checker->huffman);
    free(checker);
}

static bool huffman_read(struct baseline_checker *checker, struct cursor *segment, struct frame *frame) {
    const uint8_t *name = cursor_take(segment, 1);
    if (!name || *name & ~0x11)
        return false;
    bool is_ac = *name >> 4, is_chroma = *name & 1;
    frame->huffmans |= 1U << (2 * is_chroma + is_ac);
    return huffman_define(checker->huffman, is_ac, is_chroma, segment);
}

static bool quantization_read(struct cursor *segment, struct frame *frame) {
    const uint8_t *table = cursor_take(segment, 1 + PROTO_BLOCK_VALUES);
    if (!table || *table >= QUANTIZATIONS)
        return false;
    frame->quantizations[*table] = table + 1;
    return true;
}

static bool frame_read(struct cursor *segment, struct frame *frame) {
    if (frame->components || !cursor_skip(segment, "\x08"))
        return false;
    if (!cursor_integer(segment, 2, true, &frame->height) ||
        !cursor_integer(segment, 2, true, &frame->width) ||
        !cursor_integer(segment, 1, true, &frame->component_count))
        return false;
    const uint8_t *each = frame->components = cursor_take(segment, 3 * frame->component_count);
    if (!each || !frame->width || !frame->height)
        return false;
    if (frame->component_count != 3)
        return frame->component_count == 1 && each[1] == 0x11;
    /* Other ids can mean that the components are red, green and blue. */
    return each[0] <= 1 && each[3] == each[0] + 1 && each[6] == each[0] + 2 &&
           (each[1] == 0x11 || each[1] == 0x21 || each[1] == 0x22) && each[4] == 0x11 && each[7] == 0x11;
}

/* All components in their order, luma with the first tables and chroma with the second. */
static bool scan_read(struct cursor *segment, const struct frame *frame) {
    const uint8_t *scan = cursor_take(segment, 1 + 2 * frame->component_count + 3);
    if (!scan || !frame->components || *scan++ != frame->component_count)
        return false;
    for (size_t i = 0; i < frame->component_count; i++, scan += 2) {
        const uint8_t *component = frame->components + 3 * i;
        if (scan[0] != component[0] || scan[1] != (i ? 0x11 : 0) ||
            (frame->huffmans >> (i ? 2 : 0) & 3) != 3 || component[2] >= QUANTIZATIONS ||
            !frame->quantizations[component[2]])
            return false;
    }
    return scan[0] == 0 && scan[1] == PROTO_BLOCK_VALUES - 1 && scan[2] == 0;
}

static bool segment_read(struct baseline_checker *checker, uint64_t marker, struct cursor segment,
                         struct frame *frame) {
    bool good = true;
    switch (marker) {
    case MARKER_HUFFMAN:
        while (good && segment.left_bytes)
            good = huffman_read(checker, &segment, frame);
        break;
    case MARKER_QUANTIZATION:
        while (good && segment.left_bytes)
            good = quantization_read(&segment, frame);
        break;
    case MARKER_FRAME:
        good = frame_read(&segment, frame);
        break;
    case MARKER_INTERVAL:
        good = cursor_integer(&segment, 2, true, &frame->interval);
        break;
    case MARKER_SCAN:
        good = scan_read(&segment, frame);
        break;
    case MARKER_ADOBE: /* Its last byte is 1 for YCbCr. */
        return !cursor_skip(&segment, "Adobe") || (cursor_take(&segment, 6) && cursor_peek(&segment) == 1);
    default:
        return marker == MARKER_COMMENT || marker >> 4 == MARKER_APPLICATION >> 4;
    }
    return good && !segment.left_bytes;
}

/* Leaves `file` at the scan's data. */
static bool header_read(struct baseline_checker *checker, struct cursor *file, struct frame *frame) {
    if (!cursor_skip(file, "\xff\xd8"))
        return false;
    for (uint64_t marker = 0, bytes; marker != MARKER_SCAN;) {
        if (!cursor_skip(file, "\xff") || !cursor_integer(file, 1, true, &marker) ||
            !cursor_integer(file, 2, true, &bytes) || bytes < 2)
            return false;
        struct cursor segment = {cursor_take(file, bytes - 2), bytes - 2};
        if (!segment.next || !segment_read(checker, marker, segment, frame))
            return false;
    }
    return true;
}

/* Copies the data up to the next marker, without the zero that follows each 0xff, and steps over that marker
 * if it is the expected one. Gives the end of the copy, or NULL. */
static uint8_t *data_take(struct cursor *file, uint8_t *to, uint64_t expected) {
    for (;;) {
        const uint8_t *from = file->next, *escape = memchr(from, 0xff, file->left_bytes);
        uint64_t marker;
        if (!escape || !cursor_take(file, escape + 1 - from) || !cursor_integer(file, 1, true, &marker))
            return NULL;
        to = mempcpy(to, from, escape + 1 - from);
        if (marker)
            return marker == expected ? to - 1 : NULL;
    }
}

/* Walks the groups that hold the first lines, and keeps their data and marks. Of the others it checks only
 * the markers. */
static bool scan_check(struct baseline_checker *checker, struct cursor file, const struct proto_scan *scan,
                       uint64_t whole_height) {
    uint64_t across = div_up(scan->width, UINT64_C(8) * scan->luma_across);
    uint64_t left = across * div_up(whole_height, UINT64_C(8) * scan->luma_down);
    uint64_t wanted = across * div_up(scan->height, UINT64_C(8) * scan->luma_down);
    uint64_t intervals = min_u64(div_up(wanted, scan->interval ?: wanted), file.left_bytes);
    uint64_t most_marks = file.left_bytes / HUFFMAN_MARK_BYTES + intervals + 1;
    if (!buffer_reserve(&checker->data, file.left_bytes + HUFFMAN_OVERRUN_BYTES) ||
        !buffer_reserve(&checker->marks, most_marks * sizeof(struct proto_mark)))
        return false;
    struct proto_mark *marks = (struct proto_mark *)checker->marks.data;
    struct huffman_data data = {.luma_blocks = scan->luma_across * scan->luma_down};
    data.blocks = data.luma_blocks + scan->components - 1;
    for (unsigned restart = 0; left; restart++) {
        uint64_t groups = min_u64(scan->interval ?: left, left), walked = min_u64(groups, wanted);
        left -= groups;
        wanted -= walked;
        uint8_t *start = checker->data.data + data.origin.bit / 8;
        uint8_t *end = data_take(&file, start, left ? MARKER_RESTART + restart % 8 : MARKER_END);
        if (!end)
            return false;
        if (!walked)
            continue;
        memset(end, 0, HUFFMAN_OVERRUN_BYTES);
        data.start = start;
        data.bytes = end - start;
        data.groups = groups;
        size_t bytes = huffman_walk(checker->huffman, &data, walked, &marks);
        if (!bytes || (walked == groups && bytes != data.bytes))
            return false;
        data.origin.bit += 8 * bytes;
        data.origin.value += walked * data.blocks * PROTO_BLOCK_VALUES;
    }
    *marks++ = data.origin;
    checker->marks_bytes = (uint8_t *)marks - checker->marks.data;
    checker->data_bytes = round_up(data.origin.bit / 8, sizeof(uint32_t));
    return true;
}

static void tables_keep(struct baseline_checker *checker, const struct frame *frame) {
    for (size_t i = 0; i < frame->component_count; i++)
        memcpy(checker->tables.quantization[i], frame->quantizations[frame->components[3 * i + 2]],
               PROTO_BLOCK_VALUES);
    for (unsigned i = 0; i < 4; i++)
        checker->tables.huffman[i / 2][i % 2] = *huffman_table(checker->huffman, i / 2, i % 2);
}

bool baseline_check(struct baseline_checker *checker, struct cursor file, uint32_t lines,
                    struct baseline *out) {
    struct frame frame = {0};
    if (!header_read(checker, &file, &frame))
        return false;
    out->scan =
        (struct proto_scan){.width = (uint32_t)frame.width,
                            .height = (uint32_t)min_u64(round_up(lines, LARGEST_GROUP_LINES), frame.height),
                            .components = (uint32_t)frame.component_count,
                            .luma_across = frame.components[1] >> 4,
                            .luma_down = frame.components[1] & 15,
                            .interval = (uint32_t)frame.interval};
    if (!scan_check(checker, file, &out->scan, frame.height))
        return false;
    tables_keep(checker, &frame);
    out->scan.marks = (uint32_t)(checker->marks_bytes / sizeof(struct proto_mark));
    out->bytes = sizeof checker->tables + checker->marks_bytes + checker->data_bytes;
    return true;
}

void baseline_write(const struct baseline_checker *checker, uint8_t *to) {
    to = mempcpy(to, &checker->tables, sizeof checker->tables);
    to = mempcpy(to, checker->marks.data, checker->marks_bytes);
    memcpy(to, checker->data.data, checker->data_bytes);
}
