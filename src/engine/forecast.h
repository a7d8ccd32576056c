/* What the engine can tell the speculator before it has run anything. */
#pragma once

#include "engine/budget.h"

/* The bytes of a model's weights. */
struct footprint {
    double dense, experts, active_experts;
    bool floats;
};

struct footprint footprint_of(const struct blueprint *blueprint);

/* With no drafter, its footprint is zero. */
struct forecast forecast_costs(const sl_plan *plan, struct footprint target, struct footprint drafter);

/* Stands for all that the lessons depend on: the machine, the models' files and the settings. */
uint64_t forecast_key(const struct budget *budget, const sl_plan *plan, const char *kernels,
                      struct reader_options reading);
