#include "chat/template/markup.h"

#include <stdlib.h>
#include <string.h>

bool markup_learn(const struct tool_format *format, const struct tokenizer *tokenizer, struct markup *all,
                  struct markup *shown, sl_error *error)
{
    struct tokens tokens = {0};
    struct marked_text marks = {.bytes = format->markup, .length = strlen(format->markup)};
    bool ok = tokenizer_encode(tokenizer, marks, &tokens, error);
    for (size_t i = 0; ok && i < tokens.count && all->count < MARKUP_LIMIT; i++) {
        size_t length;
        const char *piece = tokenizer_piece(tokenizer, tokens.items[i], &length);
        if (!length || !tokenizer_is_control(tokenizer, tokens.items[i]))
            continue;
        struct text_span spelling = {piece, piece + length};
        all->spellings[all->count++] = spelling;
        if (!tokenizer_is_hidden(tokenizer, tokens.items[i]))
            shown->spellings[shown->count++] = spelling;
    }
    free(tokens.items);
    return ok;
}

size_t markup_at(const struct markup *markup, const char *text, size_t length)
{
    for (const struct text_span *mark = markup->spellings; mark < markup->spellings + markup->count; mark++)
        if (span_length(*mark) <= length && *text == *mark->start &&
            memcmp(text, mark->start, span_length(*mark)) == 0)
            return span_length(*mark);
    return 0;
}

bool markup_find_literal(const struct markup *markup, const char *text, struct text_range range,
                         struct text_ranges *literal, sl_error *error)
{
    for (size_t at = range.start; at < range.end;) {
        struct text_range words = {at, at};
        size_t mark = 0;
        while (words.end < range.end && !(mark = markup_at(markup, text + words.end, range.end - words.end)))
            words.end++;
        if (words.end > words.start && !ARRAY_PUSH(literal, words, error))
            return false;
        at = words.end + mark;
    }
    return true;
}
