#include "engine/utf8.h"

#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"

/* Zero if no character starts with this byte. */
static size_t character_length(uint8_t lead)
{
    if (lead < 0x80)
        return 1;
    if (lead < 0xc2 || lead >= 0xf5)
        return 0;
    if (lead < 0xe0)
        return 2;
    return lead < 0xf0 ? 3 : 4;
}

/* The range of a second byte also rules out overlong forms, surrogates, and anything past U+10FFFF. */
static bool continues(const struct utf8_stream *stream, uint8_t byte)
{
    switch (stream->partial_length == 1 ? stream->partial[0] : 0) {
    case 0xe0: return byte >= 0xa0 && byte <= 0xbf;
    case 0xed: return byte >= 0x80 && byte <= 0x9f;
    case 0xf0: return byte >= 0x90 && byte <= 0xbf;
    case 0xf4: return byte >= 0x80 && byte <= 0x8f;
    default: return byte >= 0x80 && byte <= 0xbf;
    }
}

static bool replace_partial(struct utf8_stream *stream, sl_error *error)
{
    stream->partial_length = 0;
    return string_append(&stream->text, REPLACEMENT, strlen(REPLACEMENT), error);
}

static bool add_byte(struct utf8_stream *stream, uint8_t byte, sl_error *error)
{
    if (stream->partial_length && !continues(stream, byte) && !replace_partial(stream, error))
        return false;
    stream->partial[stream->partial_length++] = byte;
    size_t length = character_length(stream->partial[0]);
    if (!length)
        return replace_partial(stream, error);
    if (stream->partial_length < length)
        return true;
    stream->partial_length = 0;
    return string_append(&stream->text, stream->partial, length, error);
}

bool utf8_stream_add(struct utf8_stream *stream, const char *bytes, size_t length, sl_error *error)
{
    stream->text.count = 0;
    for (size_t i = 0; i < length; i++)
        if (!add_byte(stream, (uint8_t)bytes[i], error))
            return false;
    return true;
}

bool utf8_stream_finish(struct utf8_stream *stream, sl_error *error)
{
    stream->text.count = 0;
    return !stream->partial_length || replace_partial(stream, error);
}
