/* What the engine can tell the speculator before it has run anything. */
#pragma once

#include "plan/memory_plan.h"

/* The bytes of a model's weights. */
struct footprint {
    double dense, experts, active_experts;
    bool floats;
};

/* With no drafter, its footprint is zero. */
struct spec_prior forecast_costs(const sl_plan *plan, struct footprint target, struct footprint drafter);

/* The same for the budget's own models. */
struct spec_prior forecast_for(const struct planner *planner, const sl_plan *plan);

/* Rough seconds for a usual request without drafts, to compare devices by. */
double forecast_usual_request(const struct planner *planner, const sl_plan *plan);

/* Stands for all that the lessons depend on: the machine, the models' files and the settings. */
uint64_t forecast_key(const struct planner *planner, const sl_plan *plan, const char *kernels,
                      struct reader_options reading);
