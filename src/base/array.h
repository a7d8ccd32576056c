/* Growable arrays, growable strings, and helpers for C strings. A zeroed array or string is empty. */
#pragma once

#include "base/error.h"

/* Declares an array type, as in `struct tokens ARRAY_OF(sl_token);`. Release it with free(array.items). */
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

/* A string may contain NUL bytes. After any append, items[count] is a NUL. */
struct string ARRAY_OF(char);

bool string_append(struct string *string, const void *bytes, size_t length, sl_error *error);
bool string_append_text(struct string *string, const char *text, sl_error *error);

/* Returns a formatted C string that the caller frees, or NULL. */
__attribute__((format(printf, 2, 3))) char *string_format(sl_error *error, const char *format, ...);

/* `text` may be NULL, which equals nothing. */
bool text_equals(const char *text, const char *other);
bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, size_t length, const char *suffix);
