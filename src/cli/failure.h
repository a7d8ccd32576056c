/* The program reports its own failures in the library's error type, and in the same form: the cause, a
 * semicolon, the remedy. */
#pragma once

#include "sluice.h"

__attribute__((format(printf, 3, 4))) void failure_set(sl_error *error, sl_status status, const char *format,
                                                       ...);

/* For `return FAIL(...)`. Macros, so that static analysis sees the false. */
#define FAIL(error, ...) (failure_set(error, __VA_ARGS__), false)
#define FAIL_USAGE(error, ...) FAIL(error, SL_ERROR_ARGUMENT, __VA_ARGS__)
#define FAIL_MEMORY(error) FAIL(error, SL_ERROR_MEMORY, "the system is out of memory; close other programs")
#define FAIL_CANCELLED(error) FAIL(error, SL_ERROR_CANCELLED, "cancelled")
