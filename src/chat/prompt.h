/* Turns a conversation into the tokens of a prompt, with the model's own chat template. The steps are in
 * template/: normalize the messages to the template's capabilities, render, and append the reply's prefix. */
#pragma once

#include "chat/reply/parser.h"
#include "text/tokenizer.h"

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
                 struct tokens *out, struct parser *parser, sl_error *error);

/* The control token with which the template closes an assistant's turn, or NO_TOKEN. */
sl_token chat_template_terminator(const struct chat_template *chat);

/* Appends the template's text for a JSON object of variables. The model's special tokens are defaults. */
bool chat_template_render(const struct chat_template *chat, json_object *variables, struct string *out,
                          sl_error *error);
