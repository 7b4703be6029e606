/* Where dump's files go: inside the folder, each under a name of its own, and never over the data. */
#pragma once

#include <limits.h>

#include "ctl/spec_input.h"

#define DUMP_INDEX "_index"

/* The file of the field with this name and number. A NULL `name` means the sample indices. */
int dump_path(char path[PATH_MAX], const char *folder, const char *name, uint32_t number, struct error *err);

/* Fails if `path` is a file that the spec reads. */
int dump_path_check(const char *path, const struct spec_input *spec, struct error *err);
