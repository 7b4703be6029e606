/* Copies scattered rows as fast as memory allows. Every gather is right for any alignment and size. */
#pragma once

#include "daemon/source/reader.h"

/* Ordinary stores, for rows that a processor is about to read. */
gather_fn gather_cached;

/* The gathers that this processor can run, best first and gather_cached last; ends with NULL. The others
 * store past the cache, which saves reading each line before it is overwritten. */
gather_fn *const *gather_supported(void);
