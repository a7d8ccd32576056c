/* The two ways in which a tokenizer's files are refused. Each takes a literal format and its arguments. */
#pragma once

#include "base/error.h"

#define FAIL_DAMAGED(error, ...)                                                                             \
    (error_set(error, SL_ERROR_FORMAT, __VA_ARGS__), refuse_damaged(error), false)
#define FAIL_UNSUPPORTED(error, ...)                                                                         \
    (error_set(error, SL_ERROR_UNSUPPORTED, __VA_ARGS__), refuse_unsupported(error), false)

/* The arguments for "%.*s" that quote a slice, cut short so that the remedy still fits. */
#define QUOTED(slice) (int)((slice).length < 80 ? (slice).length : 80), (slice).length ? (slice).bytes : ""

static inline void refuse_damaged(sl_error *error)
{
    sl_error cause = *error;
    error_set(error, cause.status, "the tokenizer is damaged: %s; download the model again", cause.message);
}

static inline void refuse_unsupported(sl_error *error)
{
    sl_error cause = *error;
    error_set(error, cause.status, "%s is not supported; use another model or a newer Sluice", cause.message);
}
