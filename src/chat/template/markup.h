/* Which control tokens an assistant's earlier words may spell. A model can quote what a user or a tool wrote,
 * so its words are literal, but for the marks of reasoning and calls that a reply can show, such as <think>.
 */
#pragma once

#include "chat/tool_format.h"
#include "text/tokenizer.h"

enum { MARKUP_LIMIT = 16 };

/* The spellings are the tokenizer's. */
struct markup {
    struct text_span spellings[MARKUP_LIMIT];
    size_t count;
};

/* Finds the syntax's marks that are control tokens: all, and those that a reply can show. */
bool markup_learn(const struct tool_format *format, const struct tokenizer *tokenizer, struct markup *all,
                  struct markup *shown, sl_error *error);

/* The length of the mark that the text starts with, or zero. */
size_t markup_at(const struct markup *markup, const char *text, size_t length);

/* Appends the parts of a range of `text` that are not markup. */
bool markup_find_literal(const struct markup *markup, const char *text, struct text_range range,
                         struct text_ranges *literal, sl_error *error);
