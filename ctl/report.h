/* Reads the daemon's replies and prints them. A missing member reads as nothing, since the daemon may be of
 * another version. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "common/error.h"

const char *member_text(const json_t *object, const char *key);
uint64_t member_count(const json_t *object, const char *key);
double member_number(const json_t *object, const char *key);

/* Prints one line, escaped as a whole, so users' text may be passed as it is. */
void report_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The same on standard error, after the program's name. */
void report_note(const char *format, ...) __attribute__((format(printf, 1, 2)));

int report_json(const json_t *value, struct error *err);

/* Joins an array's strings or whole numbers with commas; a null is "?". The result lives until the end of the
 * full expression. */
struct list_text {
    char text[1024];
};
struct list_text report_list(const json_t *array);

/* A budget's or a device's memory, as "1.0 GiB of 8.0 GiB". The result lives as report_list's does. */
struct usage_text {
    char text[64];
};
struct usage_text report_usage(const json_t *budget);

/* The ending of a noun for this many. */
const char *plural(uint64_t count);
