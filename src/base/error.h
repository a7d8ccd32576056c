/* How the library reports to its caller: errors, notices and progress. It never prints.
 *
 * An error's message is one line that gives the cause and then, after a semicolon, the remedy. It starts in
 * lower case and has no full stop. */
#pragma once

#include "sluice.h"

/* Control characters in the message become spaces, since names come from untrusted files. Preserves errno. */
__attribute__((format(printf, 3, 4))) void error_set(sl_error *error, sl_status status, const char *format,
                                                     ...);

/* Puts "context: " in front of the message. */
__attribute__((format(printf, 2, 3))) void error_prefix(sl_error *error, const char *format, ...);

/* For `return FAIL(...)`. These are macros so that static analysis sees the false. */
#define FAIL(error, ...) (error_set(error, __VA_ARGS__), false)
#define FAIL_MEMORY(error) FAIL(error, SL_ERROR_MEMORY, OUT_OF_MEMORY)
#define FAIL_CANCELLED(error) FAIL(error, SL_ERROR_CANCELLED, "cancelled")
#define OUT_OF_MEMORY "the system is out of memory; close other programs or lower the budget"

/* calloc that sets the error when it fails. A count of zero gives a valid pointer. */
void *allocate(size_t count, size_t size, sl_error *error);

/* The observer, and any of its callbacks, may be NULL. observer_progress fails with SL_ERROR_CANCELLED when
 * the callback asks to stop. */
bool observer_progress(const sl_observer *observer, sl_progress progress, sl_error *error);
__attribute__((format(printf, 2, 3))) void observer_notice(const sl_observer *observer, const char *format,
                                                           ...);

/* A formatted text, cut at the length of a message. It is returned by value, so that `phrase(...).text` can
 * be an argument. */
struct phrase {
    char text[sizeof(sl_error)];
};
__attribute__((format(printf, 1, 2))) struct phrase phrase(const char *format, ...);
