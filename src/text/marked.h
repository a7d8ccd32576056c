/* Text with its literal ranges. Literal bytes came from a user or a tool, so they must never be tokenized as
 * a control token. Templates produce marked text, and tokenizers consume it. */
#pragma once

#include "base/array.h"

struct text_range {
    size_t start, end;
};

struct text_ranges ARRAY_OF(struct text_range);

struct marked_text {
    const char *bytes;
    size_t length;
    const struct text_range *literal; /* ascending, not overlapping */
    size_t literal_count;
};
