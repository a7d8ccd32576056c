/* The memory that opening a model may still take, for a caller with a budget. NULL is no limit. */
#pragma once

#include "base/error.h"

static inline bool room_take(uint64_t *room, uint64_t bytes, sl_error *error)
{
    if (room && bytes > *room)
        return FAIL(error, SL_ERROR_BUDGET,
                    "the model's headers need more memory than the budget can spare; unload the running "
                    "model, or raise the budget");
    if (room)
        *room -= bytes;
    return true;
}

/* For what is held only until the next thing is read. */
static inline bool room_has(const uint64_t *room, uint64_t bytes, sl_error *error)
{
    return !room || room_take(&(uint64_t){*room}, bytes, error);
}
