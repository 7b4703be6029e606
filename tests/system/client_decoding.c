/* The library's decoding threads, with a decoder that only dawdles or fails. Python's tests compare pixels.
 */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/bindings.h"
#include "client/decoder.h"
#include "tests/system/consumer.h"

enum {
    SAMPLES = 40,
    BATCH_ROWS = 4,
    SIDE = 64
};

static atomic_uint runs, decoders, failing_run;

/* A grey square. Each table has the one code 0, so each block takes two zero bits. */
static void jpeg_write(const char *path) {
    static const uint8_t frame[] = {0xff, 0xc0, 0, 11, 8, 0, SIDE, 0, SIDE, 1, 1, 0x11, 0};
    static const uint8_t dc[22] = {0xff, 0xc4, 0, 20, 0, 1}, ac[22] = {0xff, 0xc4, 0, 20, 0x10, 1};
    static const uint8_t scan[10 + SIDE * SIDE / 64 / 4] = {0xff, 0xda, 0, 8, 1, 1, 0, 0, 63, 0};
    uint8_t start[7 + 64] = {0xff, 0xd8, 0xff, 0xdb, 0, 67, 0};
    memset(start + 7, 1, 64);
    FILE *file = fopen(path, "w");
    REQUIRE(file && fwrite(start, sizeof start, 1, file) && fwrite(frame, sizeof frame, 1, file) &&
            fwrite(dc, sizeof dc, 1, file) && fwrite(ac, sizeof ac, 1, file) &&
            fwrite(scan, sizeof scan, 1, file) && fwrite("\xff\xd9", 2, 1, file));
    REQUIRE_OK(fclose(file));
}

static int decoder_create(int ordinal, void **out, struct error *err) {
    (void)ordinal, (void)err;
    *out = &decoders;
    decoders++;
    return 0;
}

static void decoder_destroy(void *decoder) {
    decoders -= decoder != NULL;
}

static int decoder_run(void *decoder, const struct decoder_job *jobs, size_t count, struct error *err) {
    (void)decoder;
    unsigned run = ++runs;
    usleep(run * 7919 % 1000);
    for (size_t i = 0; i < count; i++)
        REQUIRE(jobs[i].width == SIDE && jobs[i].file[0] == 1 && jobs[i].file[jobs[i].jpeg.bytes - 1] == 0);
    if (run != failing_run)
        return 0;
    *err = (struct error){.code = -EIO, .text = "the GPU has failed"};
    return -EIO;
}

/* On two GPUs. */
static loaderd_stream *decoding_open(void) {
    static const struct decoder_ops ops = {decoder_create, decoder_destroy, decoder_run};
    REQUIRE_OK(mkdir("data", 0700) || mkdir("data/class", 0700));
    for (int i = 0; i < SAMPLES; i++)
        jpeg_write(TEXT("data/class/%02d.jpg", i));
    loaderd_stream *stream;
    const char *spec =
        TEXT("{\"data\": \"data\", \"batch_size\": %d, \"prefetch\": 5, \"fields\": {\"image\": "
             "{\"image\": {\"decoder\": \"gpu\"}}}, \"devices\": [\"cuda:%d\", \"cuda:%d\"]}",
             BATCH_ROWS, gpu_ordinal(0), gpu_ordinal(1));
    REQUIRE_OK(loaderd_open_decoding(spec, NULL, &ops, &stream));
    return stream;
}

SCENARIO(decoding, batches_keep_their_order_through_seeks_and_a_new_daemon) {
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = decoding_open();
    unsigned seed = scenario_seed();
    for (int step = 0, position = 0; step < 300; step++, position += BATCH_ROWS) {
        if (step == 20) {
            daemon_stop(&daemon);
            daemon = daemon_start(NULL);
        }
        if (position == SAMPLES || rand_r(&seed) % 16 == 0) {
            position = rand_r(&seed) % (SAMPLES / BATCH_ROWS) * BATCH_ROWS;
            REQUIRE_OK(loaderd_seek(stream, step, position));
        }
        loaderd_batch *batch = batch_acquire(stream);
        int64_t samples[BATCH_ROWS];
        REQUIRE_EQ(batch_samples(stream, batch, samples), BATCH_ROWS);
        REQUIRE_EQ(samples[0], position);
        REQUIRE_OK(loaderd_release(batch, NULL));
    }
    loaderd_close(stream);
    REQUIRE(runs >= 600 && decoders == 0);
    daemon_stop(&daemon);
}

SCENARIO(decoding, a_failure_in_one_shard_ends_the_stream_without_that_batch) {
    struct process daemon = daemon_start(NULL);
    failing_run = 1;
    loaderd_stream *stream = decoding_open();
    loaderd_batch *batch;
    REQUIRE_EQ(loaderd_acquire(stream, DEADLINE_MS, &batch), -EIO);
    REQUIRE_TEXT(loaderd_error(), "the GPU has failed");
    REQUIRE_EQ(loaderd_seek(stream, 1, 0), -EIO);
    loaderd_close(stream);
    REQUIRE_EQ(decoders, 0);
    daemon_stop(&daemon);
}
