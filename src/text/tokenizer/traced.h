/* Text with a mark on each byte that says where it came from. Marks survive normalizing; offsets do not. */
#pragma once

#include "base/array.h"
#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <string.h>

enum {
    MARK_LITERAL = 1,
    MARK_FIRST = 2, /* made from the first character of the whole text */
};

struct traced {
    struct slice text;
    const char *marks;
};

struct traced_buffer {
    struct string text, marks;
};

static inline struct traced traced_between(struct traced traced, size_t start, size_t end)
{
    return (struct traced){slice_between(traced.text, start, end), traced.marks + start};
}

static inline bool traced_append(struct traced_buffer *out, struct traced traced, sl_error *error)
{
    return string_append(&out->text, traced.text.bytes, traced.text.length, error) &&
           string_append(&out->marks, traced.marks, traced.text.length, error);
}

static inline bool traced_append_marked(struct traced_buffer *out, struct slice text, char mark,
                                        sl_error *error)
{
    if (!ARRAY_RESERVE(&out->marks, text.length, error))
        return false;
    memset(out->marks.items + out->marks.count, mark, text.length);
    out->marks.count += text.length;
    return string_append(&out->text, text.bytes, text.length, error);
}

static inline void traced_free(struct traced_buffer *buffer)
{
    free(buffer->text.items);
    free(buffer->marks.items);
}
