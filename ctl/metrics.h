/* Daemons' statuses in Prometheus's text format. The names and labels are public. */
#pragma once

#include <jansson.h>

void metrics_print(const json_t *daemons);
