/* What stands behind sl_model. */
#pragma once

#include "chat/prompt.h"

struct sl_model {
    char *name, *path; /* as it was given, and where that led */
    struct catalog *catalog;
    struct tokenizer *tokenizer; /* NULL for a trained head, as is the template */
    struct chat_template *chat;
    uint64_t stamp; /* of its files, when their headers had been read */
    bool unasked;   /* a head that was found for a model, and must not be the reason that it fails */

    /* From an Ollama model's Modelfile. */
    const char **stops; /* these end every reply, and may spell control tokens */
    size_t stop_count;
    uint32_t max_tokens;                    /* for a request that sets none; or zero */
    size_t preface_messages, preface_bytes; /* the most that it puts before a conversation */
};

/* Has a message call the model by the name that it was given, and not by its path in a cache. */
void api_retell(const sl_model *model, sl_error *error);

/* Of the sizes and modification times of its files. */
uint64_t api_stamp(const struct catalog *catalog);

/* Refuses a trained head. */
bool api_check_whole(const sl_model *model, sl_error *error);

/* Refuses a model that was only peeked at, or whose files have been written to since it was opened. */
bool api_check_weights(const sl_model *model, sl_error *error);

/* Appends the tokens of a prompt with no template. It may spell control tokens, and has a BOS if the model
 * wants one. */
bool api_raw_prompt(const sl_model *model, const char *text, size_t length, struct tokens *out,
                    sl_error *error);
