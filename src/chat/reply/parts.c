#include "chat/reply/parts.h"

#include "base/arith.h"
#include "chat/reply/stops.h"

#include <string.h>

#define SPACES " \n"

static struct part *last_if_open(const struct parser *parser)
{
    struct part *last = parser->parts.count ? &parser->parts.items[parser->parts.count - 1] : NULL;
    return last && last->state == PART_OPEN ? last : NULL;
}

struct part *parts_growing(const struct parser *parser, enum part_kind kind)
{
    struct part *part = last_if_open(parser);
    return part && part->kind == kind ? part : NULL;
}

struct part *parts_open(struct parser *parser, enum part_kind kind, sl_error *error)
{
    if (parts_growing(parser, kind))
        return last_if_open(parser);
    parts_close(parser, PART_DONE);
    return ARRAY_PUSH(&parser->parts, (struct part){.kind = kind}, error) ? last_if_open(parser) : NULL;
}

void parts_close(struct parser *parser, enum part_state state)
{
    struct part *part = last_if_open(parser);
    if (part)
        part->state = state;
}

/* Moves the first `count` of the held bytes into a part. */
static bool release(struct parser *parser, enum part_kind kind, size_t count, sl_error *error)
{
    struct string *held = &parser->held;
    if (!count)
        return true;
    struct part *part = parts_open(parser, kind, error);
    if (!part || !string_append(&part->text, held->items, count, error))
        return false;
    held->count -= count;
    memmove(held->items, held->items + count, held->count);
    parser->stop_start = saturating_sub(parser->stop_start, count);
    return true;
}

/* Moves `end` back over these spaces, as far as `start`. */
static size_t trim(const struct string *text, size_t start, size_t end, const char *spaces)
{
    while (end > start && text->items[end - 1] && strchr(spaces, text->items[end - 1]))
        end--;
    return end;
}

static bool release_all_but(struct parser *parser, enum part_kind kind, const char *spaces, sl_error *error)
{
    bool ok = release(parser, kind, trim(&parser->held, 0, parser->held.count, spaces), error);
    parser->held.count = parser->stop_start = 0;
    return ok;
}

/* A stop that starts a line of an answer takes the newlines before it, as markup does. */
bool parts_hold(struct parser *parser, enum part_kind kind, struct text_span words, bool may_stop,
                sl_error *error)
{
    size_t searched = parser->stop_start;
    if (parser->stopped)
        return true;
    if (!string_append(&parser->held, words.start, span_length(words), error))
        return false;
    parser->stopped =
        stops_search(parser->stops, may_stop ? parser->stop_count : 0, &parser->held, &parser->stop_start);
    if (parser->stopped) {
        parser->held.count = parser->stop_start;
        return release_all_but(parser, kind, parser->format ? "\n" : "", error);
    }
    size_t end = trim(&parser->held, searched, parser->stop_start, parser->format ? SPACES : "");
    return release(parser, kind, end > searched ? end : 0, error);
}

bool parts_add(struct parser *parser, enum part_kind kind, struct text_span words, sl_error *error)
{
    while (parser->after_markup && words.start < words.end && *words.start == '\n')
        words.start++;
    if (words.start == words.end)
        return true;
    parser->after_markup = false;
    const char *own = MAX(words.start, MIN(parser->input.items + parser->dictated, words.end));
    return (own == words.start || parser->continues ||
            parts_hold(parser, kind, (struct text_span){words.start, own}, false, error)) &&
           parts_hold(parser, kind, (struct text_span){own, words.end}, kind == PART_TEXT, error);
}

bool parts_end_words(struct parser *parser, enum part_kind kind, sl_error *error)
{
    return release_all_but(parser, kind, SPACES, error);
}

bool parts_end_text(struct parser *parser, sl_error *error)
{
    bool has_words = !parser->parts.count || parts_growing(parser, PART_TEXT);
    return release_all_but(parser, PART_TEXT, has_words ? "" : SPACES, error);
}
