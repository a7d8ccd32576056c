/* The questions that are put to the cost model: how fast a plan would run, what a drafter would gain, and
 * what speculation should expect before its first pass. Nothing here measures anything. */
#pragma once

#include "plan/cost_model.h"
#include "plan/memory_plan.h"
#include "plan/probe.h"
#include "sluice_discovery.h"

/* Marks the kernels that must be measured to predict for the planner's models. */
void prediction_order(const struct planner *planner, struct probe_order *order);

/* For a conversation of `tokens`, on the planner's machine. Fails if the plan does not fit, or if that
 * machine lacks a cost that the models need. */
bool prediction_make(const struct planner *planner, uint32_t tokens, sl_prediction *out, sl_error *error);

/* The seconds for a usual request once the weights have been read, to compare devices by. */
double prediction_usual_request(const struct planner *planner, const sl_plan *plan);

/* The prior for speculation, from the planner's models. */
struct spec_prior prediction_spec_prior(const struct planner *planner, const sl_plan *plan);

/* The prior for a target and a draft model, which may be NULL. */
struct spec_prior prediction_prior_for(const struct cost_model *target, const struct workload *drafter);

/* Stands for all that speculation's statistics depend on: the machine, the models' files and the settings. */
uint64_t prediction_spec_key(const struct planner *planner, const sl_plan *plan, const char *kernels,
                             struct reader_options reading);
