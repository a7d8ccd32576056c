/* Filling in the one error type. A message is a single line that gives the cause and then, after a
 * semicolon, the remedy. It starts in lower case and has no full stop. */
#pragma once

#include "sluice.h"

/* Control characters in the result become spaces, since names come from untrusted files. */
__attribute__((format(printf, 3, 4))) void error_set(sl_error *error, sl_status status, const char *format,
                                                     ...);

/* Puts "context: " in front of the message. */
__attribute__((format(printf, 2, 3))) void error_prefix(sl_error *error, const char *format, ...);

/* For `return FAIL(...)`. Macros, so that static analysis sees the false. */
#define FAIL(error, ...) (error_set(error, __VA_ARGS__), false)
#define FAIL_MEMORY(error) FAIL(error, SL_ERROR_MEMORY, OUT_OF_MEMORY)
#define OUT_OF_MEMORY "the system is out of memory; close other programs or lower the budget"

/* calloc that sets the error when it fails. A count of zero gives a valid pointer. */
void *allocate(size_t count, size_t size, sl_error *error);
