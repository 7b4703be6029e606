/* Arrays in the consumer's memory, as a stream holds and sends them. */
#pragma once

#include "client/loaderd.h"
#include "common/error.h"

/* Seals the array and takes a reference, which loaderd_array_destroy drops. */
int array_hold(loaderd_array *array, struct error *err);

int array_descriptor(const loaderd_array *array);
