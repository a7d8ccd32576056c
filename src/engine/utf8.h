/* Turns tokens' bytes into whole UTF-8 characters. Bytes that are not UTF-8 become U+FFFD. */
#pragma once

#include "base/array.h"

/* A zeroed one is ready. Release it with free(stream.text.items). */
struct utf8_stream {
    struct string text; /* the characters that the last call completed */
    uint8_t partial[4]; /* the start of the next */
    size_t partial_length;
};

bool utf8_stream_add(struct utf8_stream *stream, const char *bytes, size_t length, sl_error *error);
bool utf8_stream_finish(struct utf8_stream *stream, sl_error *error);
