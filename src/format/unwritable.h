/* How a model is refused that Sluice can run but not write. The format and its arguments name the obstacle.
 */
#pragma once

#include "base/error.h"

#define UNWRITABLE(error, ...)                                                                               \
    (error_set(error, SL_ERROR_UNSUPPORTED, __VA_ARGS__), explain_unwritable(error), false)

static inline void explain_unwritable(sl_error *error)
{
    sl_error cause = *error;
    error_set(error, cause.status, "%s cannot be written to GGUF; run the checkpoint as it is",
              cause.message);
}
