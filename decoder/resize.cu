/* Resizes, crops and flips the pixels that jpeg.cu has decoded. */

/* The pixels that one output blends, as Pillow chooses them. */
struct taps {
    int first, end, bicubic;
    float center, unit; /* The second turns a distance in pixels into the filter's own. */
};

HELPER struct taps taps_at(const struct resize_axis *axis, int place, int bicubic) {
    int output = axis->skip + (axis->reversed ? axis->count - 1 - place : place);
    float width = fmaxf(axis->step, 1), radius = bicubic ? 2 * width : width;
    struct taps taps;
    taps.bicubic = bicubic;
    taps.center = (float)axis->start + ((float)output + 0.5F) * axis->step - 0.5F;
    taps.unit = 1 / width;
    taps.first = (int)fmaxf(taps.center - radius + 1, fmaxf((float)axis->start, 0));
    taps.end = (int)fminf(taps.center + radius + 1,
                          fminf((float)(axis->start + axis->length), (float)axis->decoded));
    return taps;
}

HELPER float tap_weight(struct taps taps, int pixel) {
    float x = fabsf((float)pixel - taps.center) * taps.unit;
    if (!taps.bicubic)
        return fmaxf(1 - x, 0);
    return x < 1 ? (1.5F * x - 2.5F) * x * x + 1 : fminf(((2.5F - 0.5F * x) * x - 4) * x + 2, 0);
}

struct blend {
    float red, green, blue, weight;
};

HELPER void blend_add(struct blend *sum, float weight, float red, float green, float blue) {
    sum->red += weight * red;
    sum->green += weight * green;
    sum->blue += weight * blue;
    sum->weight += weight;
}

/* Like the CPU's, each of the two passes ends in whole levels. */
HELPER struct blend blend_finish(struct blend sum) {
    float unit = 1 / sum.weight;
    struct blend levels = {level_from(sum.red * unit), level_from(sum.green * unit),
                           level_from(sum.blue * unit), 1};
    return levels;
}

HELPER struct blend line_blend(const unsigned *line, struct taps across, int gray) {
    struct blend sum = {0, 0, 0, 0};
    for (int column = across.first; column < across.end; column++) {
        unsigned pixel = line[column];
        float red = (float)(pixel & 255), green = (float)(pixel >> 8 & 255), blue = (float)(pixel >> 16);
        if (gray) /* ITU-R 601 luma. */
            red = level_from(0.299F * red + 0.587F * green + 0.114F * blue);
        blend_add(&sum, tap_weight(across, column), red, green, blue);
    }
    return blend_finish(sum);
}

HELPER struct blend pixel_blend(const struct image_job *job, const unsigned *pixels, int x, int y,
                                int bicubic, int gray) {
    struct taps across = taps_at(&job->x, x, bicubic), down = taps_at(&job->y, y, bicubic);
    struct blend sum = {0, 0, 0, 0};
    for (int line = down.first; line < down.end; line++) {
        struct blend one = line_blend(pixels + line * job->x.decoded, across, gray);
        blend_add(&sum, tap_weight(down, line), one.red, one.green, one.blue);
    }
    return blend_finish(sum);
}

/* An item is a pixel of the row. */
KERNEL void resize(unsigned long long jobs) {
    const struct image_job job = JOB_LOAD(jobs);
    const unsigned *pixels =
        (const unsigned *)DEVICE_POINTER(job.pixels, sizeof *pixels * job.x.decoded * job.y.decoded);
    unsigned char *row = (unsigned char *)DEVICE_POINTER(job.row, job.height * job.width * job.channels);
    FOR_EACH_ITEM (pixel, job.height * job.width) {
        int x = (int)(pixel % job.width) - job.x.pad, y = (int)(pixel / job.width) - job.y.pad;
        struct blend sum = {0, 0, 0, 0};
        /* The usual case gets code of its own, without the others' arithmetic. */
        if (x >= 0 && x < job.x.count && y >= 0 && y < job.y.count)
            sum = job.bicubic || job.channels == 1
                      ? pixel_blend(&job, pixels, x, y, job.bicubic, job.channels == 1)
                      : pixel_blend(&job, pixels, x, y, 0, 0);
        unsigned char *to = row + pixel * job.channels;
        to[0] = (unsigned char)sum.red;
        if (job.channels == 3) {
            to[1] = (unsigned char)sum.green;
            to[2] = (unsigned char)sum.blue;
        }
    }
}
