/* Where a model runs: on the CPU, or on a GPU with the host's memory as a cache for it. */
#pragma once

#include "engine/budget.h"

/* Sets the budget's card and its share of it, if the options and the costs call for one. It goes by the
 * model alone, before budget_init. */
bool placement_choose(struct budget *budget, const sl_engine_options *options, sl_error *error);
