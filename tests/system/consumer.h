/* Uses streams as a trainer would, and checks every byte that they deliver. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "client/loaderd.h"
#include "common/util.h"
#include "tests/system/daemon.h"
#include "tests/system/data.h"
#include "tests/system/gpu.h"
#include "tests/system/scenario.h"

/* `members` is a spec without its braces, and may have ' for ". */
char *spec_print(char *spec, const char *members);
int stream_try_open(const char *members, loaderd_stream **stream);
loaderd_stream *stream_open(const char *members);

loaderd_batch *batch_acquire(loaderd_stream *stream);

/* Every row of every shard must be the sample that its index names. `stream` only describes the batch. */
void batch_check(const loaderd_stream *stream, const loaderd_batch *batch);
void batch_check_and_release(const loaderd_stream *stream, loaderd_batch *batch);

/* Whether `rows`, in host memory, are that field of these samples. */
bool rows_match(const loaderd_field *field, const int64_t *samples, uint64_t count, const void *rows);

/* Writes the valid rows' samples in order, replicas once, and returns their number. */
size_t batch_samples(const loaderd_stream *stream, const loaderd_batch *batch, int64_t *samples);

/* Acquires, checks and releases a batch, going on into the next epoch if need be. */
void stream_step(loaderd_stream *stream);

/* Checks the rest of the epoch and notes its samples, for which `samples` has room for epoch_samples. */
size_t epoch_read(loaderd_stream *stream, int64_t *samples);

/* The next epoch must be every sample exactly once. */
void epoch_check(loaderd_stream *stream);

bool samples_equal(const int64_t *a, const int64_t *b, size_t count);
