/* From a model and the engine's options to a budget: the device, the drafter, and what their headers hold. */
#pragma once

#include "api/model.h"
#include "plan/memory_plan.h"

/* The budget starts zeroed but for host_bytes, and needs design_free even after a failure. */
bool design_planner(const sl_model *model, const sl_engine_options *options, struct planner *planner,
                    sl_error *error);
void design_free(struct planner *planner);
