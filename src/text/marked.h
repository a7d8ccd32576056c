/* Text that knows which of its bytes are literal: written by a user or a tool, and so never to be read as a
 * control token. Templates produce it and tokenizers consume it. */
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
