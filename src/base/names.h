/* The public enums' names, as reports and JSON spell them. */
#pragma once

#include "sluice.h"

static const char *const finish_names[] = {
    [SL_FINISH_END_OF_TEXT] = "end_of_text", [SL_FINISH_STOP_STRING] = "stop_string",
    [SL_FINISH_MAX_TOKENS] = "max_tokens",   [SL_FINISH_CONTEXT_FULL] = "context_full",
    [SL_FINISH_BUDGET_FULL] = "budget_full", [SL_FINISH_CANCELLED] = "cancelled",
};

static const char *const limit_names[] = {[SL_LIMIT_DISK] = "disk",
                                          [SL_LIMIT_MEMORY] = "memory",
                                          [SL_LIMIT_ARITHMETIC] = "arithmetic",
                                          [SL_LIMIT_LINK] = "link"};
