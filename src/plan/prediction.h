/* How fast a plan would run. It is arithmetic alone: the model's demand, at the machine's speeds. */
#pragma once

#include "model/layout.h"
#include "plan/probe/speeds.h"
#include "sluice_discovery.h"

/* Marks what must be measured for this model. */
void prediction_order(const struct model_layout *layout, struct speeds_order *order);

/* Fails for a GPU, or if the speeds were measured for another model. A `read_limit` of zero is none. */
bool prediction_make(const struct model_layout *layout, const sl_plan *plan, const struct sl_speeds *speeds,
                     uint64_t read_limit, sl_prediction *out, sl_error *error);

/* The share of uses that miss a cache of a share `cached` of the experts, when a token takes `active`. */
double prediction_miss_rate(double cached, double active);

/* The seconds for arithmetic and reads that start together. */
double prediction_overlap(struct disk_speeds disk, double compute_seconds, double bytes);
