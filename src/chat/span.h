/* Comparing and searching spans of text, which have no terminator. */
#pragma once

#include "base/json/scan.h"

#include <string.h>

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
