/* Turns a conversation into the tokens of a prompt: normalizes the messages to the capabilities of the
 * model's chat template, renders it, appends the reply's prefix, and tokenizes. */
#pragma once

#include "chat/reply/parser.h"
#include "chat/template/caps.h"

/* A model's template with its special tokens. It is read-only once loaded, so any thread may use it. */
struct chat_template;

/* Succeeds even if the template is missing or broken, since raw prompts need none. Rendering then reports the
 * error. The tokenizer must outlive the result. */
struct chat_template *chat_template_load(const struct catalog *catalog, const struct tokenizer *tokenizer,
                                         sl_error *error);
void chat_template_free(struct chat_template *chat);

/* The heap memory that the template holds. The same files always give the same figure. */
uint64_t chat_template_bytes(const struct chat_template *chat);

/* Appends the prompt for the assistant's next turn. Only the template's own text, and the format's marks in
 * the assistant's text, can become control tokens. `parser` is NULL, or a zeroed parser to set up for the
 * reply. It then points to the conversation's tools, and needs parser_free even after a failure. */
bool chat_prompt(const struct chat_template *chat, const struct conversation *conversation,
                 struct tokens *out, struct reply_parser *parser, sl_error *error);

/* The step of chat_prompt between rendering and tokenizing. A request can supply the start of the reply, by
 * continuing the assistant's last message (Anthropic's prefill) or by forcing a call with tool_choice. This
 * appends that prefix to the prompt, and starts a fresh parser in the state that the prompt leaves. */
bool reply_prefix_apply(const struct template_caps *caps, const struct conversation *conversation,
                        struct jinja_output *prompt, struct reply_parser *parser, sl_error *error);

/* The control token with which the template closes an assistant's turn, or NO_TOKEN. */
sl_token chat_template_terminator(const struct chat_template *chat);

/* Appends the template's text for a JSON object of variables. The model's special tokens are defaults. */
bool chat_template_render(const struct chat_template *chat, json_object *variables, struct string *out,
                          sl_error *error);
