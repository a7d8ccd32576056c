#include "base/array.h"

#include "base/arith.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool array_reserve(void *items_pointer, size_t *capacity, size_t count, size_t extra, size_t item_size,
                   sl_error *error)
{
    if (*capacity && extra <= *capacity - count)
        return true;
    uint64_t needed, bytes;
    if (!checked_add(count, extra, &needed))
        return FAIL_MEMORY(error);
    uint64_t grown = MAX(needed, *capacity + *capacity / 2 + 8);
    if (!checked_mul(grown, item_size, &bytes))
        return FAIL_MEMORY(error);

    void *items;
    memcpy(&items, items_pointer, sizeof items);
    items = realloc(items, bytes);
    if (!items)
        return FAIL_MEMORY(error);
    memcpy(items_pointer, &items, sizeof items);
    *capacity = grown;
    return true;
}

bool string_append(struct string *string, const void *bytes, size_t length, sl_error *error)
{
    if (length == SIZE_MAX)
        return FAIL_MEMORY(error);
    if (!ARRAY_RESERVE(string, length + 1, error))
        return false;
    if (length)
        memcpy(string->items + string->count, bytes, length);
    string->count += length;
    string->items[string->count] = '\0';
    return true;
}

bool string_append_text(struct string *string, const char *text, sl_error *error)
{
    return string_append(string, text, strlen(text), error);
}

char *string_format(sl_error *error, const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length >= 0)
        return text;
    error_set(error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
    return NULL;
}

bool text_equals(const char *text, const char *other)
{
    return text && strcmp(text, other) == 0;
}

bool text_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends_with(const char *text, size_t length, const char *suffix)
{
    return length >= strlen(suffix) && memcmp(text + length - strlen(suffix), suffix, strlen(suffix)) == 0;
}
