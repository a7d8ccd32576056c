/* Growable arrays, and the growable string made from one. A zeroed one is empty. */
#pragma once

#include "base/error.h"

/* Declares one, as in `struct tokens ARRAY_OF(sl_token);`. Release it with free(array.items). */
#define ARRAY_OF(type)                                                                                       \
    {                                                                                                        \
        type *items; /* NOLINT(bugprone-macro-parentheses): a type */                                        \
        size_t count, capacity;                                                                              \
    }

/* Makes room for `extra` more items. */
#define ARRAY_RESERVE(array, extra, error)                                                                   \
    array_reserve(&(array)->items, &(array)->capacity, (array)->count, extra, sizeof *(array)->items, error)

#define ARRAY_PUSH(array, item, error)                                                                       \
    (ARRAY_RESERVE(array, 1, error) && ((array)->items[(array)->count++] = (item), true))

bool array_reserve(void *items_pointer, size_t *capacity, size_t count, size_t extra, size_t item_size,
                   sl_error *error);

struct tokens ARRAY_OF(sl_token);

/* May hold zero bytes. After any append, items[count] is a terminator. */
struct string ARRAY_OF(char);

bool string_append(struct string *string, const void *bytes, size_t length, sl_error *error);

bool text_ends_with(const char *text, size_t length, const char *suffix);

/* A new formatted string for the caller to free, or NULL. */
__attribute__((format(printf, 2, 3))) char *string_format(sl_error *error, const char *format, ...);
