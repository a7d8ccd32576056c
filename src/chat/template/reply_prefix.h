/* The seam between a prompt and its reply. A request can supply the start of the reply, by continuing the
 * assistant's last message (Anthropic's prefill) or by forcing a call with tool_choice. That prefix goes at
 * the end of the prompt, and the parser starts in the state that it leaves. */
#pragma once

#include "chat/reply/parser.h"
#include "chat/template/caps.h"

/* Appends the reply's prefix, if any, to a rendered prompt. Sets up a parser that has had no input. */
bool reply_prefix_apply(const struct template_caps *caps, const struct conversation *conversation,
                        struct jinja_output *prompt, struct parser *parser, sl_error *error);
