/* The gather loop, built once for each width of non-temporal store. */
#include "daemon/collate/gather.h"

#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "common/util.h"

#define LINE_BYTES UINT64_C(64)
#define STREAM_MIN_BYTES 256U /* Below it, too many of the lines are shared between rows. */
#define AHEAD_BYTES 2048U     /* How far the prefetch runs ahead of the copy, */
#define AHEAD_SPANS 16U       /* or how many rows, if they are tiny. */
#define WALK_SPANS 8U         /* How many rows have their pages looked up together. */
#define SHORT_ROW_BYTES (2 * KIB)
#define HUGE_ROW_BYTES (64 * KIB) /* From here the processor's own prefetcher does better alone. */

#define INLINE static inline __attribute__((always_inline))

typedef void line_fn(uint8_t *to, const uint8_t *from);

/* Runs through the spans ahead of the copy. The processor's own prefetcher stops at each page and cannot
 * guess the next row, and a row of a few KiB is over before it has got going. */
struct lookahead {
    const struct span *span, *end;
    const uint8_t *next, *stop;
    bool short_rows; /* They come faster past the second-level cache; longer ones through it. */
};

INLINE void lookahead_step(struct lookahead *ahead) {
    if (__builtin_expect(ahead->next >= ahead->stop, 0)) {
        if (ahead->span == ahead->end)
            return;
        ahead->next = ahead->span->from - (uintptr_t)ahead->span->from % LINE_BYTES;
        ahead->stop = ahead->span->from + ahead->span->bytes;
        ahead->span++;
    }
    if (ahead->short_rows)
        __builtin_prefetch(ahead->next, 0, 0);
    else
        __builtin_prefetch(ahead->next, 0, 2);
    ahead->next += LINE_BYTES;
}

/* Each shuffled row misses the TLB. Page walks that start together overlap, whereas one at a time each would
 * stall the copy. */
INLINE void walk_pages(const struct span *spans, size_t first, size_t count) {
    for (size_t i = first; i < min_u64(first + WALK_SPANS, count); i++) {
        __builtin_prefetch(spans[i].from, 0, 2);
        __builtin_prefetch(spans[i].from + spans[i].bytes - 1, 0, 2);
    }
}

/* Labels are the commonest short rows, and a call would cost more than their copy. */
INLINE void copy_short(uint8_t *to, const uint8_t *from, uint64_t bytes) {
    if (bytes == 8)
        memcpy(to, from, 8);
    else if (bytes == 4)
        memcpy(to, from, 4);
    else if (bytes == 1)
        *to = *from;
    else if (bytes)
        memcpy(to, from, bytes);
}

/* Whole lines of the destination go through `copy_line`, and the ragged ends through the cache. */
INLINE void copy_long(const struct span *span, struct lookahead *ahead, line_fn *copy_line) {
    const uint8_t *from = span->from;
    uint8_t *to = span->to;
    uint64_t bytes = span->bytes, done = -(uintptr_t)to % LINE_BYTES;
    copy_short(to, from, done);
    for (; done + LINE_BYTES <= bytes; done += LINE_BYTES) {
        lookahead_step(ahead);
        copy_line(to + done, from + done);
    }
    copy_short(to + done, from + done, bytes - done);
    /* The lookahead takes a step for each line of the source, which may be up to two more. */
    uint64_t source_lines = div_up((uintptr_t)from % LINE_BYTES + bytes, LINE_BYTES);
    for (uint64_t lines = done / LINE_BYTES; lines < source_lines; lines++)
        lookahead_step(ahead);
}

INLINE void gather_with(const struct span *spans, size_t count, const struct file *_Atomic *reading,
                        line_fn *copy_line) {
    uint64_t row_bytes = count ? spans[0].bytes : 0;
    struct lookahead ahead = {.span = spans,
                              .end = spans + (row_bytes < HUGE_ROW_BYTES ? count : 0),
                              .short_rows = row_bytes < SHORT_ROW_BYTES};
    if (row_bytes >= STREAM_MIN_BYTES)
        for (unsigned i = 0; i < AHEAD_BYTES / LINE_BYTES; i++)
            lookahead_step(&ahead);
    for (size_t i = 0; i < count; i++) {
        atomic_store_explicit(reading, spans[i].file, memory_order_release);
        atomic_signal_fence(memory_order_seq_cst); /* A bus error must find the store done. */
        if (spans[i].bytes >= STREAM_MIN_BYTES) {
            if (i % WALK_SPANS == 0)
                walk_pages(spans, i + WALK_SPANS, count);
            copy_long(&spans[i], &ahead, copy_line);
            continue;
        }
        const struct span *later = &spans[min_u64(i + AHEAD_SPANS, count - 1)];
        for (uint64_t at = 0; at < min_u64(later->bytes, STREAM_MIN_BYTES); at += LINE_BYTES)
            __builtin_prefetch(later->from + at);
        copy_short(spans[i].to, spans[i].from, spans[i].bytes);
    }
}

INLINE void line_cached(uint8_t *to, const uint8_t *from) {
    memcpy(to, from, LINE_BYTES);
}

void gather_cached(const struct span *spans, size_t count, const struct file *_Atomic *reading) {
    gather_with(spans, count, reading, line_cached);
}

#ifdef __x86_64__

/* Non-temporal stores are weakly ordered: without the fence, the GPU could be told of rows not yet there. */
#define STREAMING_GATHER(isa, vector, load, store)                                                           \
    __attribute__((target(#isa))) INLINE void line_##isa(uint8_t *to, const uint8_t *from) {                 \
        _Pragma("GCC unroll 4") for (size_t at = 0; at < LINE_BYTES; at += sizeof(vector))                   \
            store((void *)(to + at), load((const void *)(from + at)));                                       \
    }                                                                                                        \
    __attribute__((target(#isa))) static void gather_##isa(const struct span *spans, size_t count,           \
                                                           const struct file *_Atomic *reading) {            \
        gather_with(spans, count, reading, line_##isa);                                                      \
        _mm_sfence();                                                                                        \
    }

STREAMING_GATHER(avx512f, __m512i, _mm512_loadu_si512, _mm512_stream_si512)
STREAMING_GATHER(avx2, __m256i, _mm256_loadu_si256, _mm256_stream_si256)
STREAMING_GATHER(sse2, __m128i, _mm_loadu_si128, _mm_stream_si128)

gather_fn *const *gather_supported(void) {
    static gather_fn *const gathers[] = {gather_avx512f, gather_avx2, gather_sse2, gather_cached, NULL};
    if (__builtin_cpu_supports("avx512f"))
        return &gathers[0];
    return __builtin_cpu_supports("avx2") ? &gathers[1] : &gathers[2];
}

#else

gather_fn *const *gather_supported(void) {
    static gather_fn *const gathers[] = {gather_cached, NULL};
    return gathers;
}

#endif
