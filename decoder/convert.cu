/* Casts and normalizes a batch, and puts its channels first. */

/* An index that varies would move the array out of the registers. */
HELPER float channel_value(const float values[CONVERT_MAX_CHANNELS], unsigned channel) {
    if (channel < 2)
        return channel ? values[1] : values[0];
    return channel == 2 ? values[2] : values[3];
}

/* To the nearest, and to even from halfway. */
HELPER unsigned short bfloat16_from(float value) {
    unsigned bits;
    memcpy(&bits, &value, sizeof bits);
    return (unsigned short)((bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
}

HELPER unsigned char uint8_from(float value) {
    return (unsigned char)value;
}

/* All of a thread's values go in one wide store, but for the last thread's. */
#define VALUES_STORE(type, make)                                                                             \
    do {                                                                                                     \
        struct __attribute__((aligned(CONVERT_THREAD_ELEMENTS * sizeof(type)))) group {                      \
            type each[CONVERT_THREAD_ELEMENTS];                                                              \
        } made, *to = (struct group *)DEVICE_POINTER(job.to + first * sizeof(type), count * sizeof(type));   \
        UNROLLED for (unsigned i = 0; i < CONVERT_THREAD_ELEMENTS; i++) made.each[i] = make(values[i]);      \
        if (count == CONVERT_THREAD_ELEMENTS)                                                                \
            *to = made;                                                                                      \
        else                                                                                                 \
            UNROLLED for (unsigned i = 0; i < CONVERT_THREAD_ELEMENTS; i++) if (i < count) to->each[i] =     \
                made.each[i];                                                                                \
    } while (0)

/* A thread for each few elements of the result. */
KERNEL void convert(const struct convert_job job) {
    unsigned first = (blockIdx.x * BLOCK_THREADS + threadIdx.x) * CONVERT_THREAD_ELEMENTS;
    if (first >= job.elements)
        return;
    unsigned left = job.elements - first,
             count = left < CONVERT_THREAD_ELEMENTS ? left : CONVERT_THREAD_ELEMENTS;
    const unsigned char *from = (const unsigned char *)DEVICE_POINTER(job.from, job.elements);
    /* Keeping the layout is putting the channels first in images of one pixel. */
    unsigned pixels = job.plane_elements ? job.plane_elements : 1;
    unsigned plane = first / pixels, pixel = first - plane * pixels, channel = plane % job.channels;
    unsigned image = (plane - channel) * pixels;
    float values[CONVERT_THREAD_ELEMENTS];
    UNROLLED for (unsigned i = 0; i < CONVERT_THREAD_ELEMENTS; i++) {
        float byte = i < count ? (float)from[image + pixel * job.channels + channel] : 0;
        float scale = channel_value(job.scale, channel), shift = channel_value(job.shift, channel);
        /* The compiler would fuse a plain product with the sum. */
        values[i] = job.fused ? fmaf(byte, scale, shift) : fmaf(byte, scale, 0) + shift;
        if (++pixel < pixels)
            continue;
        pixel = 0;
        if (++channel < job.channels)
            continue;
        channel = 0;
        image += pixels * job.channels;
    }
    if (job.type == CONVERT_FLOAT16)
        VALUES_STORE(unsigned short, float16_from);
    else if (job.type == CONVERT_BFLOAT16)
        VALUES_STORE(unsigned short, bfloat16_from);
    else if (job.type == CONVERT_FLOAT32)
        VALUES_STORE(float, (float));
    else
        VALUES_STORE(unsigned char, uint8_from);
}
