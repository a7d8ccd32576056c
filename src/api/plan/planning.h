/* From a model and the caller's options to a planner, and what the other planning calls share. */
#pragma once

#include "api/model.h"
#include "plan/memory_plan.h"

/* Copies the caller's options, which may be NULL. It fills in the threads and the KV cache's bits, and
 * refuses too many threads. */
bool planning_options(sl_engine_options *options, const sl_engine_options *given, sl_error *error);

/* Chooses the device and the drafter, and counts what their headers hold. The options come from
 * planning_options. The planner starts zeroed but for host_bytes, and needs planner_free even after a
 * failure. */
bool planning_start(const sl_model *model, const sl_engine_options *options, struct planner *planner,
                    sl_error *error);

/* Refuses a time to measure for that makes no sense. */
bool planning_check_seconds(double seconds, sl_error *error);

/* A copy of a result, for the caller to own. */
void *planning_result(const void *result, size_t bytes, sl_error *error);

struct sl_speeds {
    struct machine machine;
};
