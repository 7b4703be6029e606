/* Turns a transfer into the driver's copy calls. */
#pragma once

#include "daemon/device/gpu.h"

/* Queues the copies on `cu_stream` under the current context, and adds their size to `bytes`. After a
 * failure some may be in flight. */
CUresult transfer_issue(const struct transfer *transfer, CUstream cu_stream, uint64_t *bytes);
