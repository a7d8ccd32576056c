#include "engine/utf8.h"

#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"

/* Zero if no character starts with this byte. */
static size_t character_length(uint8_t lead)
{
    return lead < 0x80 ? 1 : lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
}

/* A second byte also rules out overlong forms, surrogates, and anything past U+10FFFF. */
static bool continues(const struct utf8_stream *stream, uint8_t byte)
{
    uint8_t lead = stream->partial_length == 1 ? stream->partial[0] : 0;
    uint8_t least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= least && byte <= most;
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
