/* From a model and the caller's options to a planner, and what the other planning calls share. */
#pragma once

#include "api/model.h"
#include "plan/memory_plan.h"

/* Chooses the device and the drafter, and counts what their headers hold. The planner starts zeroed but for
 * host_bytes, and needs design_free even after a failure. */
bool design_planner(const sl_model *model, const sl_engine_options *options, struct planner *planner,
                    sl_error *error);
void design_free(struct planner *planner);

/* Copies the caller's options, which may be NULL, and fills in the number of threads. */
bool design_options(sl_engine_options *options, const sl_engine_options *given, sl_error *error);

/* Refuses a time to measure for that makes no sense. */
bool design_check_seconds(double seconds, sl_error *error);

struct sl_speeds {
    struct machine machine;
};
