/* Where a model runs: on the CPU, or on a GPU with the host's memory as a cache for it. */
#pragma once

#include "plan/memory_plan.h"

/* Sets the planner's GPU and GPU budget. Call it before planner_init, and close the GPU even after a failure.
 *
 * The device decides the bits. So "auto" goes only by the model and by what the machine is built of, and
 * never by a budget, a setting, a measurement or what is free. */
bool placement_choose(struct planner *planner, const sl_engine_options *options, sl_error *error);

/* The GPU budget that applies when `asked` is asked for. Zero asks for the default. */
uint64_t placement_gpu_budget(const struct gpu_info *gpu, uint64_t asked);
