/* Growable arrays and strings, and helpers for C strings and spans. A zeroed array or string is empty. */
#pragma once

#include "base/error.h"

#include <string.h>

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

/* Text that belongs to another, and has no terminator. */
struct text_span {
    const char *start, *end;
};

static inline struct text_span string_span(const struct string *text)
{
    return (struct text_span){text->items, text->items + text->count};
}

static inline size_t span_length(struct text_span span)
{
    return (size_t)(span.end - span.start);
}

static inline struct text_span span_of(const char *text)
{
    return (struct text_span){text, text + strlen(text)};
}

static inline bool span_equals(struct text_span a, struct text_span b)
{
    return span_length(a) == span_length(b) && memcmp(a.start, b.start, span_length(a)) == 0;
}

static inline bool span_is(struct text_span span, const char *text)
{
    return span_equals(span, span_of(text));
}

static inline bool span_starts_with(struct text_span span, const char *prefix)
{
    return span_length(span) >= strlen(prefix) && memcmp(span.start, prefix, strlen(prefix)) == 0;
}

static inline const char *span_find(struct text_span span, const char *text)
{
    return memmem(span.start, span_length(span), text, strlen(text));
}
