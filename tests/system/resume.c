/* Saved state and seeking lead to the batches of an unbroken run. */
#include <stdlib.h>

#include "tests/system/consumer.h"

enum {
    SAMPLES = 50,
    EPOCHS = 4,
    BATCH = 6,
    SLOTS = 4
};

#define ORDER SMALL_DATA ", 'shuffle': true, 'seed': 3"

static int64_t orders[EPOCHS][SAMPLES]; /* Of an unbroken run. */

static struct process unbroken_run(void) {
    data_write_small(SAMPLES);
    struct process daemon = daemon_start(NULL);
    loaderd_stream *stream = stream_open(ORDER ", 'batch_size': 7");
    for (int epoch = 0; epoch < EPOCHS; epoch++)
        REQUIRE_EQ(epoch_read(stream, orders[epoch]), SAMPLES);
    REQUIRE(!samples_equal(orders[0], orders[1], SAMPLES));
    loaderd_close(stream);
    return daemon;
}

/* Resumes under another batch size, and with `seek` first asks for the place where it already is. */
static void state_check(loaderd_stream *saved, uint64_t epoch, uint64_t position, bool seek) {
    char state[LOADERD_STATE_BYTES];
    REQUIRE_OK(loaderd_state(saved, state, sizeof state));
    loaderd_stream *stream = stream_open(TEXT(ORDER ", 'batch_size': 4, 'state': %s", state));
    if (seek)
        REQUIRE_OK(loaderd_seek(stream, epoch, position));
    int64_t samples[SAMPLES];
    REQUIRE_EQ(epoch_read(stream, samples), SAMPLES - position);
    REQUIRE(samples_equal(samples, orders[epoch] + position, SAMPLES - position));
    loaderd_close(stream);
}

SCENARIO(resume, a_state_saved_at_any_step_goes_on_from_there) {
    struct process daemon = unbroken_run();
    loaderd_stream *stream = stream_open(ORDER ", 'batch_size': 10");
    for (uint64_t position = 0; position < 40; position += 10) {
        state_check(stream, 0, position, false);
        stream_step(stream);
    }
    stream_step(stream);
    state_check(stream, 1, 0, true);
    loaderd_batch *batch;
    REQUIRE_EQ(loaderd_acquire(stream, 0, &batch), -ENODATA);
    state_check(stream, 1, 0, true);
    state_check(stream, 1, 0, false);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

SCENARIO(resume, refused_calls_leave_the_stream_where_it_was) {
    struct process daemon = unbroken_run();
    loaderd_stream *stream = stream_open(ORDER ", 'batch_size': 10"), *other;
    stream_step(stream);
    char state[LOADERD_STATE_BYTES];
    REQUIRE(loaderd_state(stream, state, 8) < 0);
    REQUIRE(loaderd_seek(stream, 0, SAMPLES + 1) < 0);
    REQUIRE(loaderd_seek(stream, UINT64_MAX, 0) < 0);
    REQUIRE_OK(loaderd_state(stream, state, sizeof state));
    const char *reseeded =
        TEXT(SMALL_DATA ", 'shuffle': true, 'seed': 4, 'batch_size': 10, 'state': %s", state);
    REQUIRE_EQ(stream_try_open(reseeded, &other), -ESTALE);
    REQUIRE_TEXT(loaderd_error(), "seed");
    state_check(stream, 0, 10, false);
    loaderd_close(stream);
    daemon_stop(&daemon);
}

/* What the stream should do next. */
struct model {
    loaderd_stream *stream;
    uint64_t epoch, position;
    bool epoch_ended; /* And acquire has not said so yet. */
    struct held {
        loaderd_batch *batch;
        uint64_t epoch, position;
    } held[SLOTS];
    unsigned held_count;
};

static void held_check(const struct model *model, const struct held *held) {
    const loaderd_batch_info *info = loaderd_batch_describe(held->batch);
    REQUIRE_EQ(info->epoch, held->epoch);
    REQUIRE_EQ(info->position, held->position);
    REQUIRE_EQ(info->last != 0, held->position + BATCH >= SAMPLES);
    int64_t samples[BATCH];
    size_t count = batch_samples(model->stream, held->batch, samples);
    REQUIRE_EQ(count, min_u64(BATCH, SAMPLES - held->position));
    REQUIRE(samples_equal(samples, orders[held->epoch] + held->position, count));
    batch_check(model->stream, held->batch);
}

static void model_acquire(struct model *model) {
    loaderd_batch *batch;
    int rc = loaderd_acquire(model->stream, DEADLINE_MS, &batch);
    REQUIRE_EQ(rc, model->epoch_ended ? -ENODATA : model->held_count == SLOTS ? -ENOBUFS : 0);
    model->epoch_ended = false;
    if (rc < 0)
        return;
    struct held *held = &model->held[model->held_count++];
    *held = (struct held){.batch = batch, .epoch = model->epoch, .position = model->position};
    held_check(model, held);
    model->position += BATCH;
    if (model->position >= SAMPLES) {
        model->epoch++;
        model->position = 0;
        model->epoch_ended = true;
    }
}

static void model_release(struct model *model, unsigned which, bool ordered) {
    held_check(model, &model->held[which]);
    REQUIRE_OK(loaderd_release(model->held[which].batch, ordered ? (CUstream[]){NULL, NULL} : NULL));
    model->held[which] = model->held[--model->held_count];
}

static void model_seek(struct model *model, uint64_t epoch, uint64_t position) {
    REQUIRE_OK(loaderd_seek(model->stream, epoch, position));
    model->epoch = epoch;
    model->position = position;
    model->epoch_ended = false;
}

static unsigned draw(unsigned *seed, unsigned limit) {
    return (unsigned)rand_r(seed) % limit;
}

static void model_act(struct model *model, unsigned *seed) {
    unsigned action = draw(seed, 20);
    if (action < 2 || model->epoch == EPOCHS) {
        uint64_t epoch = draw(seed, EPOCHS);
        model_seek(model, epoch, draw(seed, SAMPLES));
    } else if (action == 2) {
        model_seek(model, model->epoch, model->position);
    } else if (action < 12 || model->held_count == 0) {
        model_acquire(model);
    } else {
        model_release(model, draw(seed, model->held_count), action % 2);
    }
}

static void model_run(const char *devices, int actions) {
    struct process daemon = unbroken_run();
    unsigned seed = scenario_seed();
    struct model model = {.stream =
                              stream_open(TEXT(ORDER ", 'batch_size': %d, 'prefetch': %d, 'devices': %s",
                                               BATCH, SLOTS - 1, devices))};
    for (int action = 0; action < actions; action++) {
        model_act(&model, &seed);
        uint64_t epoch, position;
        loaderd_tell(model.stream, &epoch, &position);
        REQUIRE_EQ(epoch, model.epoch);
        REQUIRE_EQ(position, model.position);
    }
    while (model.held_count > 0)
        model_release(&model, 0, false);
    loaderd_close(model.stream);
    daemon_stop(&daemon);
}

SCENARIO(resume, random_calls_agree_with_a_model_on_the_host) {
    model_run("['cpu', 'cpu']", 3000);
}

SCENARIO(resume, random_calls_agree_with_a_model_on_gpus) {
    model_run("['cuda:4', 'cuda:5']", 400);
}
