/* What stands behind sl_model. */
#pragma once

#include "chat/prompt.h"

struct sl_model {
    struct catalog *catalog;
    struct tokenizer *tokenizer;
    struct chat_template *chat;
};

/* Appends the tokens of a text, as sl_tokenize gives them. */
bool api_tokenize(const sl_model *model, const char *text, size_t length, unsigned flags, struct tokens *out,
                  sl_error *error);

/* The same for a prompt with no template: it may spell control tokens, and has a BOS if the model wants one.
 */
bool api_raw_prompt(const sl_model *model, const char *text, size_t length, struct tokens *out,
                    sl_error *error);
