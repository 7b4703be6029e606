/* Decodes the regions of JPEGs (ITU-T T.81, annexes A and F). The kernels run in the order of this file, each
 * with a row of blocks for each image_job. Whatever the files hold, they stay within the job's memory. */

#define JOB_LOAD(jobs)                                                                                       \
    (*(const struct image_job *)DEVICE_POINTER((jobs) + blockIdx.y * sizeof job, sizeof job))
#define FOR_EACH_ITEM(item, count)                                                                           \
    for (unsigned item = blockIdx.x * BLOCK_THREADS + threadIdx.x; item < (count);                           \
         item += gridDim.x * BLOCK_THREADS)

/* The alignments let a thread move each of these in few instructions. */
struct __attribute__((aligned(16))) coefficients {
    short each[PROTO_BLOCK_VALUES];
};
struct __attribute__((aligned(16))) coefficient_line {
    short each[8];
};
struct __attribute__((aligned(8))) sample_line {
    unsigned char each[8];
};

HELPER unsigned luma_blocks(const struct image_job *job) {
    return 1U << (job->across.shift + job->down.shift);
}

HELPER unsigned region_blocks(const struct image_job *job) {
    return job->across.count * job->down.count * job->blocks;
}

HELPER unsigned decoded_rows(const struct image_job *job) {
    return job->down.first + job->down.count;
}

HELPER const struct proto_tables *tables_of(const struct image_job *job) {
    return (const struct proto_tables *)DEVICE_POINTER(job->file, job->file_bytes);
}

HELPER struct coefficients *coefficients_of(const struct image_job *job) {
    return (struct coefficients *)DEVICE_POINTER(job->pixels,
                                                 region_blocks(job) * sizeof(struct coefficients));
}

HELPER short *dcs_of(const struct image_job *job) {
    return (short *)DEVICE_POINTER(job->dcs,
                                   sizeof(short) * decoded_rows(job) * job->row_groups * job->blocks);
}

HELPER unsigned char *samples_of(const struct image_job *job) {
    return (unsigned char *)DEVICE_POINTER(job->samples, region_blocks(job) * PROTO_BLOCK_VALUES);
}

/* A component's place among the region's samples. */
struct plane {
    unsigned first, stride;
};

HELPER struct plane plane_of(const struct image_job *job, unsigned component) {
    unsigned before = component ? luma_blocks(job) + component - 1 : 0;
    struct plane plane = {before * job->across.count * job->down.count * PROTO_BLOCK_VALUES,
                          8 * job->across.count << (component ? 0 : job->across.shift)};
    return plane;
}

HELPER float level_from(float value) {
    return fminf(fmaxf(floorf(value + 0.5F), 0), 255);
}

KERNEL void clear(unsigned long long jobs) {
    const struct image_job job = JOB_LOAD(jobs);
    struct coefficient_line *lines = (struct coefficient_line *)coefficients_of(&job), zeros = {{0}};
    FOR_EACH_ITEM (line, 8 * region_blocks(&job)) {
        lines[line] = zeros;
    }
}

struct bit_reader {
    const unsigned *words;
    unsigned word_count, next;
    unsigned long long held; /* From its top. */
    unsigned held_count;
};

/* Leaves at least 32 bits, which is more than a code and its value take. */
HELPER void bits_refill(struct bit_reader *bits) {
    if (bits->held_count >= 32)
        return;
    unsigned word = bits->next < bits->word_count ? bits->words[bits->next++] : 0;
    word = word << 24 | (word << 8 & 0xff0000) | (word >> 8 & 0xff00) | word >> 24;
    bits->held |= (unsigned long long)word << (32 - bits->held_count);
    bits->held_count += 32;
}

HELPER unsigned bits_take(struct bit_reader *bits, unsigned count) {
    unsigned taken = (unsigned)(bits->held >> 32 >> (32 - count));
    bits->held <<= count;
    bits->held_count -= count;
    return taken;
}

HELPER unsigned symbol_take(struct bit_reader *bits, const struct proto_huffman *table) {
    unsigned window = (unsigned)(bits->held >> (64 - PROTO_LONGEST_CODE)), reached = 0;
    UNROLLED for (unsigned step = PROTO_LONGEST_CODE / 2; step; step /= 2) {
        reached += window >= table->limits[reached + step - 1] ? step : 0;
    }
    return table->symbols[(bits_take(bits, reached + 1) + table->offsets[reached]) % 256];
}

/* The lower half of the numbers of so many bits stands for the negative ones. */
HELPER short value_take(struct bit_reader *bits, unsigned count) {
    int value = (int)bits_take(bits, count), range = 1 << count;
    return (short)(value < range / 2 ? value - range + 1 : value);
}

HELPER void segment_decode(const struct image_job *job, struct bit_reader bits, unsigned value,
                           unsigned end) {
    const struct proto_tables *tables = tables_of(job);
    struct coefficients *region = coefficients_of(job);
    short *dcs = dcs_of(job);
    unsigned group = value / PROTO_BLOCK_VALUES / job->blocks,
             member = value / PROTO_BLOCK_VALUES % job->blocks;
    /* Counted from the region's first, so those before it wrap round and lie outside too. */
    unsigned row = group / job->row_groups - job->down.first,
             column = group % job->row_groups - job->across.first;
    while (value < end) {
        unsigned block = value / PROTO_BLOCK_VALUES, place = value % PROTO_BLOCK_VALUES;
        bits_refill(&bits);
        unsigned symbol = symbol_take(&bits, &tables->huffman[place > 0][member >= luma_blocks(job)]);
        short coefficient = value_take(&bits, symbol % 16);
        if (!place)
            dcs[block] = coefficient;
        else
            place = symbol && place + symbol / 16 < PROTO_BLOCK_VALUES ? place + symbol / 16
                                                                       : PROTO_BLOCK_VALUES - 1;
        if (coefficient && row < job->down.count && column < job->across.count)
            region[(row * job->across.count + column) * job->blocks + member].each[place] = coefficient;
        value = block * PROTO_BLOCK_VALUES + place + 1;
        if (value % PROTO_BLOCK_VALUES || ++member < job->blocks)
            continue;
        member = 0;
        if (++column + job->across.first == job->row_groups) {
            column = -job->across.first;
            row++;
        }
    }
}

/* An item decodes the codes from one mark to the next. */
KERNEL void codes_decode(unsigned long long jobs) {
    const struct image_job job = JOB_LOAD(jobs);
    const struct proto_mark *marks = (const struct proto_mark *)(tables_of(&job) + 1);
    const unsigned *words = (const unsigned *)(marks + job.marks);
    unsigned word_count =
        (unsigned)((job.file_bytes - sizeof(struct proto_tables) - job.marks * sizeof *marks) /
                   sizeof *words);
    unsigned last = decoded_rows(&job) * job.row_groups * job.blocks * PROTO_BLOCK_VALUES;
    FOR_EACH_ITEM (mark, job.marks - 1) {
        struct bit_reader bits = {words, word_count, marks[mark].bit / 32, 0, 0};
        bits_refill(&bits);
        bits_take(&bits, marks[mark].bit % 32);
        unsigned end = marks[mark + 1].value;
        segment_decode(&job, bits, marks[mark].value, end < last ? end : last);
    }
}

/* A DC value is stored as its difference from the one before. An item sums one component's along one row. */
KERNEL void dcs_sum(unsigned long long jobs) {
    const struct image_job job = JOB_LOAD(jobs);
    short *dcs = dcs_of(&job);
    unsigned components = job.blocks - luma_blocks(&job) + 1;
    FOR_EACH_ITEM (item, decoded_rows(&job) * components) {
        unsigned component = item % components, group = item / components * job.row_groups;
        unsigned end = luma_blocks(&job) + component, first = component ? end - 1 : 0;
        short sum = 0;
        for (unsigned column = 0; column < job.row_groups; column++, group++) {
            if (group % job.interval == 0)
                sum = 0;
            for (unsigned block = group * job.blocks + first; block < group * job.blocks + end; block++)
                dcs[block] = sum = (short)(sum + dcs[block]);
        }
    }
}

/* Adds the sums of the rows above, back to the last restart. */
HELPER short dc_find(const struct image_job *job, unsigned row, unsigned column, unsigned member) {
    const short *dcs = dcs_of(job);
    unsigned group = row * job->row_groups + column;
    unsigned last = member < luma_blocks(job) ? luma_blocks(job) - 1 : member;
    int sum = dcs[group * job->blocks + member];
    for (unsigned above = (group - group % job->interval) / job->row_groups; above < row; above++)
        sum += dcs[((above + 1) * job->row_groups - 1) * job->blocks + last];
    return (short)sum;
}

/* What a frequency adds at a position. Both are known once the loops are unrolled. */
HELPER float basis(unsigned frequency, unsigned position) {
    /* Half the cosines of 0 to 7 sixteenths of pi, the first divided by the root of 2. */
    const float cosines[8] = {0.353553391F, 0.490392640F, 0.461939766F, 0.415734806F,
                              0.353553391F, 0.277785117F, 0.191341716F, 0.097545161F};
    unsigned turn = (2 * position + 1) * frequency % 32, angle = turn > 16 ? 32 - turn : turn;
    return angle > 8 ? -cosines[(16 - angle) % 8] : cosines[angle % 8];
}

/* The inverse cosine transform of 8 values, in place. Mirrored positions share their products. */
HELPER void line_transform(float *values, unsigned stride) {
    float sums[4][2] = {{0}}; /* Over the even frequencies, and the odd ones. */
    UNROLLED for (unsigned i = 0; i < 32; i++) {
        sums[i / 8][i % 2] += values[i % 8 * stride] * basis(i % 8, i / 8);
    }
    UNROLLED for (unsigned i = 0; i < 4; i++) {
        values[i * stride] = sums[i][0] + sums[i][1];
        values[(7 - i) * stride] = sums[i][0] - sums[i][1];
    }
}

HELPER void block_transform(const struct coefficients *block, const unsigned char *quantization,
                            unsigned char *to, unsigned stride) {
    const unsigned char zigzag[PROTO_BLOCK_VALUES] = {
        0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
        41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
        30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
    float values[PROTO_BLOCK_VALUES];
    UNROLLED for (unsigned i = 0; i < PROTO_BLOCK_VALUES; i++) {
        values[zigzag[i]] = (float)(block->each[i] * quantization[i]);
    }
    UNROLLED for (unsigned x = 0; x < 8; x++) {
        line_transform(values + x, 8);
    }
    UNROLLED for (unsigned y = 0; y < 8; y++) {
        line_transform(values + 8 * y, 1);
        struct sample_line line;
        UNROLLED for (unsigned x = 0; x < 8; x++) {
            line.each[x] = (unsigned char)level_from(values[8 * y + x] + 128);
        }
        *(struct sample_line *)(to + y * stride) = line;
    }
}

/* An item turns a block's coefficients into samples. */
KERNEL void blocks_transform(unsigned long long jobs) {
    const struct image_job job = JOB_LOAD(jobs);
    FOR_EACH_ITEM (item, region_blocks(&job)) {
        unsigned member = item % job.blocks, group = item / job.blocks;
        unsigned x = group % job.across.count, y = group / job.across.count;
        struct coefficients block = coefficients_of(&job)[item];
        block.each[0] = dc_find(&job, job.down.first + y, job.across.first + x, member);
        unsigned component = member < luma_blocks(&job) ? 0 : member - luma_blocks(&job) + 1;
        if (!component) {
            x = x << job.across.shift | (member & job.across.shift);
            y = y << job.down.shift | member >> job.across.shift;
        }
        struct plane plane = plane_of(&job, component);
        block_transform(&block, tables_of(&job)->quantization[component],
                        samples_of(&job) + plane.first + 8 * (y * plane.stride + x), plane.stride);
    }
}

/* The two chroma samples that lie nearest to a pixel in one direction. They are the same at an edge, and
 * where chroma has a sample for each pixel. */
struct neighbours {
    unsigned near, far;
};

HELPER struct neighbours neighbours_of(unsigned pixel, unsigned pixels, unsigned shift) {
    unsigned near = pixel >> shift, far = pixel % 2 ? near + shift : near - shift;
    struct neighbours both = {near, far > (pixels - 1) >> shift ? near : far};
    return both;
}

HELPER int chroma_at(const unsigned char *samples, struct plane plane, struct neighbours x,
                     struct neighbours y, unsigned rounding) {
    const unsigned char *near = samples + plane.first + y.near * plane.stride,
                        *far = samples + plane.first + y.far * plane.stride;
    return (int)((9U * near[x.near] + 3U * (near[x.far] + far[x.near]) + far[x.far] + rounding) / 16) - 128;
}

#define FIXED(factor) ((int)((factor)*65536 + 0.5))

/* Integers spare the GPU its slow conversions. */
HELPER unsigned channel_from(int luma, int fixed_difference) {
    int level = luma + ((fixed_difference + FIXED(0.5)) >> 16);
    return level < 0 ? 0 : level > 255 ? 255 : (unsigned)level;
}

/* An item makes a pixel, by JFIF's formulas. The pixels take the place of the coefficients. */
KERNEL void pixels_colour(unsigned long long jobs) {
    const struct image_job job = JOB_LOAD(jobs);
    unsigned width = (unsigned)job.x.decoded, height = (unsigned)job.y.decoded;
    const unsigned char *samples = samples_of(&job);
    unsigned *pixels = (unsigned *)DEVICE_POINTER(job.pixels, sizeof *pixels * width * height);
    FOR_EACH_ITEM (pixel, width * height) {
        unsigned x = pixel % width, y = pixel / width;
        int luma = samples[y * plane_of(&job, 0).stride + x], blue = 0, red = 0;
        if (job.blocks > 1) {
            struct neighbours across = neighbours_of(x, width, job.across.shift),
                              down = neighbours_of(y, height, job.down.shift);
            /* Halves go up and down in turn, as in the CPU's decoder. */
            unsigned rounding = job.down.shift ? 8 - x % 2 : 4U << x % 2;
            blue = chroma_at(samples, plane_of(&job, 1), across, down, rounding);
            red = chroma_at(samples, plane_of(&job, 2), across, down, rounding);
        }
        pixels[pixel] = channel_from(luma, FIXED(1.402) * red) |
                        channel_from(luma, -FIXED(0.344136) * blue - FIXED(0.714136) * red) << 8 |
                        channel_from(luma, FIXED(1.772) * blue) << 16;
    }
}
