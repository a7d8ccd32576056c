#include "engine/reply.h"

#include "base/arith.h"

#include <stdlib.h>
#include <string.h>

#define REPLACEMENT "\xef\xbf\xbd"

/* Zero if no character starts with this byte. */
static size_t character_length(uint8_t lead)
{
    return lead < 0x80 ? 1 : lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
}

/* A second byte also rules out overlong forms, surrogates, and anything past U+10FFFF. */
static bool continues(const struct reply *reply, uint8_t byte)
{
    uint8_t lead = reply->partial_length == 1 ? reply->partial[0] : 0;
    uint8_t least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return byte >= least && byte <= most;
}

static bool replace_partial(struct reply *reply, sl_error *error)
{
    reply->partial_length = 0;
    return string_append(&reply->text, REPLACEMENT, strlen(REPLACEMENT), error);
}

static bool add_byte(struct reply *reply, uint8_t byte, sl_error *error)
{
    if (reply->partial_length && !continues(reply, byte) && !replace_partial(reply, error))
        return false;
    reply->partial[reply->partial_length++] = byte;
    size_t length = character_length(reply->partial[0]);
    if (!length)
        return replace_partial(reply, error);
    if (reply->partial_length < length)
        return true;
    reply->partial_length = 0;
    return string_append(&reply->text, reply->partial, length, error);
}

static void drop_ready(struct reply *reply)
{
    reply->text.count -= reply->ready;
    if (reply->ready)
        memmove(reply->text.items, reply->text.items + reply->ready, reply->text.count);
    reply->ready = 0;
}

/* Text is ready up to the first whole stop string, or else up to the first that the text breaks off in. */
static void find_ready(struct reply *reply, bool more_may_come)
{
    reply->ready = reply->text.count;
    for (size_t at = 0; at < reply->text.count; at++)
        for (size_t i = 0; i < reply->stop_count; i++) {
            size_t length = strlen(reply->stops[i]), left = reply->text.count - at;
            if (memcmp(reply->text.items + at, reply->stops[i], MIN(length, left)) != 0)
                continue;
            if (length <= left) {
                reply->ready = at;
                reply->stopped = reply->stops[i];
                return;
            }
            if (more_may_come)
                reply->ready = MIN(reply->ready, at);
        }
}

bool reply_add(struct reply *reply, const char *bytes, size_t length, sl_error *error)
{
    drop_ready(reply);
    for (size_t i = 0; i < length; i++)
        if (!add_byte(reply, (uint8_t)bytes[i], error))
            return false;
    find_ready(reply, true);
    return true;
}

bool reply_finish(struct reply *reply, sl_error *error)
{
    drop_ready(reply);
    if (reply->stopped)
        return true;
    if (reply->partial_length && !replace_partial(reply, error))
        return false;
    find_ready(reply, false);
    return true;
}

void reply_free(struct reply *reply)
{
    free(reply->text.items);
}
