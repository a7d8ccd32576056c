/* Where a prompt ends and its reply begins: the words that are put in the model's mouth, and the state in
 * which they leave the parser. */
#pragma once

#include "chat/reply/parser.h"
#include "text/jinja.h"

/* Appends the conversation's opening reasoning and words, and the start of a forced call, to a rendered
 * prompt. It sets up a parser that has had no input for what follows them. */
bool reply_prefix_apply(const struct tool_format *format, const struct conversation *conversation,
                        struct jinja_output *prompt, struct parser *parser, sl_error *error);
