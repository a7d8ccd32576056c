#include "protocol/transcript.h"

#include "base/arith.h"

#include <stdlib.h>

static bool add_part(struct transcript *transcript, const struct reply_part *part, sl_error *error)
{
    if (!ARRAY_PUSH(&transcript->parts, (struct reply_part){.kind = part->kind}, error))
        return false;
    struct reply_part *copy = &transcript->parts.items[transcript->closed];
    return string_append(&copy->name, part->name.items, part->name.count, error);
}

/* The first place from `at` on where a character starts. */
static size_t character_boundary(const struct string *text, size_t at)
{
    while (at < text->count && (text->items[at] & 0xc0) == 0x80)
        at++;
    return at;
}

bool transcript_catch_up(struct transcript *transcript, const struct reply_part *parts, size_t count,
                         size_t byte_limit, sl_error *error)
{
    for (; transcript->closed < count; transcript->closed++) {
        const struct reply_part *part = &parts[transcript->closed];
        if (transcript->closed == transcript->parts.count && !add_part(transcript, part, error))
            return false;
        struct reply_part *copy = &transcript->parts.items[transcript->closed];
        size_t start = copy->text.count, room = saturating_sub(byte_limit, transcript->bytes);
        size_t end = character_boundary(&part->text, start + MIN(part->text.count - start, room));
        if (!string_append(&copy->text, end > start ? part->text.items + start : "", end - start, error))
            return false;
        transcript->bytes += end - start;
        if (end < part->text.count || part->state == PART_OPEN)
            break;
        copy->state = part->state;
        if (part->kind == PART_CALL && part->state == PART_DONE)
            transcript->calls++;
    }
    return true;
}

bool transcript_is_behind(const struct transcript *copy, const struct transcript *original)
{
    return copy->bytes < original->bytes || copy->parts.count < original->parts.count ||
           copy->closed < original->closed;
}

void transcript_free(struct transcript *transcript)
{
    for (size_t i = 0; i < transcript->parts.count; i++) {
        free(transcript->parts.items[i].name.items);
        free(transcript->parts.items[i].text.items);
    }
    free(transcript->parts.items);
}
