/* A folder that Hugging Face's save_to_disk wrote: its state.json lists its Arrow files in order. */
#pragma once

#include "daemon/store/open_context.h"

/* Also true for the folder above several splits, which saved_dataset_list refuses. */
bool saved_dataset_is(const char *path, const struct open_context *context);

/* Refuses the files that describe such a folder, which a pattern over its contents finds. */
int saved_dataset_stray_check(const char *path, const struct open_context *context, struct error *err);

int saved_dataset_list(const char *folder, const struct open_context *context,
                       int (*each)(void *user, const char *path), void *user, struct error *err);
