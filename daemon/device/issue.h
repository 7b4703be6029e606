/* Turns transfers into the driver's copy calls. */
#pragma once

#include "daemon/device/gpu.h"

/* Queues the copies of a chain of transfers on `cu_stream`, under the current context, and sets each one's
 * `result`. Some copies of one that failed may be in flight. */
void transfers_issue(struct transfer *first, CUstream cu_stream);
