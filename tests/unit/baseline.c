/* The check of JPEG files for a GPU, and the kernels that decode them, against libjpeg. */
#include <criterion/criterion.h>
#include <stdio.h>

#include <jpeglib.h>

#include "common/random.h"
#include "common/util.h"
#include "daemon/produce/baseline.h"
#include "tests/driver/prelude.h"

static void *pointer_from(uint64_t address) {
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

#define DEVICE_POINTER(address, bytes) pointer_from(address)
#include "decoder/jpeg.cu"

#define SEED 14
#define MOST_SIDE 400U
/* Two accurate transforms may differ by 1, and a pixel takes up to 1.8 of a chroma sample beside its luma. */
#define MOST_LEVELS 3
#define STRIDE_BYTES (3UL * MOST_SIDE)

static uint32_t below(uint32_t limit) {
    static uint64_t draws;
    return (uint32_t)(random_at(SEED, draws++) % limit);
}

/* Bands of noise, from none to the strongest, in every kind of file that should pass. The caller frees it. */
static uint8_t *file_make(uint32_t height, unsigned long *bytes) {
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct library = {.err = jpeg_std_error(&errors)};
    uint8_t *data = NULL, line[STRIDE_BYTES];
    jpeg_create_compress(&library);
    jpeg_mem_dest(&library, &data, bytes);
    unsigned kind = below(4), noise = 1;
    library.image_width = 5 + below(MOST_SIDE - 4); /* libjpeg interpolates no colour in narrower ones. */
    library.image_height = height;
    library.input_components = kind ? 3 : 1;
    library.in_color_space = kind ? JCS_RGB : JCS_GRAYSCALE;
    jpeg_set_defaults(&library);
    jpeg_set_quality(&library, (int[]){1, 30, 75, 92, 100}[below(5)], TRUE);
    library.comp_info[0].h_samp_factor = kind > 1 ? 2 : 1;
    library.comp_info[0].v_samp_factor = kind > 2 ? 2 : 1;
    library.optimize_coding = (boolean)below(2);
    library.restart_interval = below(2) ? 0 : 1 + below(1U << below(9));
    jpeg_start_compress(&library, TRUE);
    for (uint32_t y = 0; y < height; y++) {
        noise = y % 40 ? noise : 1U << below(9);
        for (size_t x = 0; x < sizeof line; x++)
            line[x] = (uint8_t)(x / 5 + y + below(noise));
        jpeg_write_scanlines(&library, (JSAMPROW[]){line}, 1);
    }
    jpeg_finish_compress(&library);
    jpeg_destroy_compress(&library);
    return data;
}

/* Requires that libjpeg has nothing to say about the first lines. */
static void file_decode(struct cursor file, uint32_t lines, uint8_t *pixels) {
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct library = {.err = jpeg_std_error(&errors)};
    jpeg_create_decompress(&library);
    jpeg_mem_src(&library, file.next, file.left_bytes);
    jpeg_read_header(&library, TRUE);
    library.out_color_space = JCS_RGB;
    jpeg_start_decompress(&library);
    for (size_t y = 0; y < lines; y++)
        jpeg_read_scanlines(&library, (JSAMPROW[]){pixels + y * STRIDE_BYTES}, 1);
    cr_assert_eq(errors.num_warnings, 0);
    jpeg_destroy_decompress(&library);
}

/* A region of whole groups, except at the image's edge. */
static struct region_axis region_choose(uint32_t side, uint32_t luma_blocks, int *first_pixel, int *pixels) {
    uint32_t group = 8 * luma_blocks, groups = (uint32_t)div_up(side, group),
             first = below(2) * below(groups);
    uint32_t count = groups - first - below(2) * below(groups - first);
    *first_pixel = (int)(first * group);
    *pixels = (int)min_u64((uint64_t)count * group, side - first * group);
    return (struct region_axis){first, count, luma_blocks - 1};
}

/* Each piece of memory is just large enough, so that a sanitizer sees a kernel leave it. */
static struct image_job job_make(const struct baseline_checker *checker, const struct baseline *jpeg) {
    const struct proto_scan *scan = &jpeg->scan;
    struct image_job job = {.file = (uintptr_t)malloc(jpeg->bytes),
                            .file_bytes = (unsigned)jpeg->bytes,
                            .marks = scan->marks,
                            .row_groups = (unsigned)div_up(scan->width, 8UL * scan->luma_across),
                            .interval = scan->interval ?: UINT32_MAX,
                            .blocks = scan->luma_across * scan->luma_down + scan->components - 1};
    job.across = region_choose(scan->width, scan->luma_across, &job.x.start, &job.x.decoded);
    job.down = region_choose(scan->height, scan->luma_down, &job.y.start, &job.y.decoded);
    size_t values = (size_t)region_blocks(&job) * PROTO_BLOCK_VALUES;
    job.dcs = (uintptr_t)malloc(sizeof(short) * decoded_rows(&job) * job.row_groups * job.blocks);
    job.pixels = (uintptr_t)malloc(max_u64(2 * values, sizeof(uint32_t) * job.x.decoded * job.y.decoded));
    job.samples = (uintptr_t)malloc(values);
    cr_assert(job.file && job.dcs && job.pixels && job.samples);
    baseline_write(checker, pointer_from(job.file));
    return job;
}

static void job_run(const struct image_job *job) {
    void (*const stages[])(unsigned long long) = {clear, codes_decode, dcs_sum, blocks_transform,
                                                  pixels_colour};
    for (size_t i = 0; i < ARRAY_COUNT(stages); i++)
        FOR_EACH_THREAD (1 + below(3), 1)
            stages[i]((uintptr_t)job);
}

static void job_clear(const struct image_job *job) {
    free(pointer_from(job->file));
    free(pointer_from(job->dcs));
    free(pointer_from(job->pixels));
    free(pointer_from(job->samples));
}

/* The largest difference. Colour at a region's edge lacks its neighbour, unless that is the image's edge. */
static int job_compare(const struct image_job *job, const struct proto_scan *scan, uint32_t lines,
                       const uint8_t *expected) {
    int right = job->x.decoded - (job->x.start + job->x.decoded < (int)scan->width);
    int bottom = job->y.decoded - (job->y.start + job->y.decoded < (int)scan->height), most = 0;
    const uint8_t *got = pointer_from(job->pixels);
    for (long y = job->y.start > 0; y < bottom && job->y.start + y < lines; y++)
        for (long x = job->x.start > 0; x < right; x++)
            for (int channel = 0; channel < 3; channel++)
                most = (int)max_u64(
                    most,
                    abs(got[4 * (y * job->x.decoded + x) + channel] -
                        expected[(job->y.start + y) * STRIDE_BYTES + 3 * (job->x.start + x) + channel]));
    return most;
}

/* How far the GPU's pixels are from libjpeg's, or -1 if the file does not pass. */
static int levels_apart(struct baseline_checker *checker, struct cursor file, uint32_t lines,
                        uint32_t height) {
    static uint8_t expected[MOST_SIDE * STRIDE_BYTES];
    struct baseline jpeg;
    if (!baseline_check(checker, file, lines, &jpeg))
        return -1;
    cr_assert(jpeg.scan.height >= lines && jpeg.scan.height < lines + 16);
    lines = jpeg.scan.height - (jpeg.scan.height < height ? 2 : 0); /* For those libjpeg reads further. */
    file_decode(file, lines, expected);
    struct image_job job = job_make(checker, &jpeg);
    job_run(&job);
    int levels = job_compare(&job, &jpeg.scan, lines, expected);
    job_clear(&job);
    return levels;
}

Test(baseline, good_files_pass_and_their_first_lines_decode_as_with_libjpeg) {
    for (unsigned i = 0; i < 60; i++) {
        struct baseline_checker *checker = baseline_checker_create(); /* With no room to spare. */
        uint32_t height = 1 + below(MOST_SIDE);
        unsigned long bytes = 0;
        uint8_t *data = file_make(height, &bytes);
        for (unsigned j = 0; j < 2; j++) {
            int levels =
                levels_apart(checker, (struct cursor){data, bytes}, j ? 1 + below(height) : height, height);
            cr_assert(levels >= 0 && levels <= MOST_LEVELS, "file %u: %d", i, levels);
        }
        cr_assert_eq(levels_apart(checker, (struct cursor){data, bytes - 2}, 1, height), -1, "file %u", i);
        free(data);
        baseline_checker_destroy(checker);
    }
}

Test(baseline, damage_passes_only_if_libjpeg_finds_none_either) {
    struct baseline_checker *checker = baseline_checker_create();
    unsigned passed = 0, alike = 0, tried = 0;
    for (unsigned i = 0; i < 30; i++) {
        unsigned long bytes = 0;
        uint8_t *data = file_make(MOST_SIDE, &bytes);
        for (unsigned j = 0; j < 8; j++, tried++) {
            uint8_t *byte = data + bytes - 1 - below((uint32_t)bytes / 2), before = *byte;
            *byte = (uint8_t)below(256);
            int levels = levels_apart(checker, (struct cursor){data, bytes}, MOST_SIDE - j % 2 * below(100),
                                      MOST_SIDE);
            passed += levels >= 0;
            alike += levels >= 0 && levels <= MOST_LEVELS;
            *byte = before;
        }
        free(data);
    }
    cr_assert(passed > tried / 8 && passed < tried * 7 / 8, "%u of %u passed", passed, tried);
    /* Some damage leaves valid codes whose values overflow. libjpeg wraps those, and the kernels clamp. */
    cr_assert(alike > passed * 9 / 10, "%u of %u are alike", alike, passed);
    baseline_checker_destroy(checker);
}

Test(baseline, the_kernels_stay_in_their_memory_whatever_the_daemon_wrote) {
    struct baseline_checker *checker = baseline_checker_create();
    for (unsigned i = 0; i < 40; i++) {
        unsigned long bytes = 0;
        uint8_t *data = file_make(64, &bytes);
        struct baseline jpeg;
        cr_assert(baseline_check(checker, (struct cursor){data, bytes}, 64, &jpeg));
        struct image_job job = job_make(checker, &jpeg);
        uint8_t *file = pointer_from(job.file);
        for (unsigned j = 0; j < 1U << i % 14; j++)
            file[below(job.file_bytes)] = (uint8_t)below(256);
        job_run(&job);
        const uint32_t *pixels = pointer_from(job.pixels);
        cr_assert_eq(pixels[job.x.decoded * job.y.decoded - 1] >> 24, 0);
        job_clear(&job);
        free(data);
    }
    baseline_checker_destroy(checker);
}
