/* What stands behind sl_model. */
#pragma once

#include "chat/prompt.h"

struct sl_model {
    char *name, *path; /* the name that was given, and the path that it led to */
    struct catalog *catalog;
    struct tokenizer *tokenizer; /* NULL for a trained head, as is the template */
    struct chat_template *chat;
    uint64_t stamp; /* api_stamp, when the headers were read */
    bool unasked;   /* a head that sl_drafter_find chose, which must never make a run fail */

    /* From an Ollama model's Modelfile. */
    const char **stops; /* these end every reply, and may spell control tokens */
    size_t stop_count;
    uint32_t max_tokens;                    /* for a request that sets none; or zero */
    size_t preface_messages, preface_bytes; /* the most that api_add_preface adds */
};

/* Replaces the model's path in an error's message with the name that the user gave. */
void api_retell(const sl_model *model, sl_error *error);

/* A hash of the sizes and modification times of a model's files. */
uint64_t api_stamp(const struct catalog *catalog);

/* Refuses a trained head. */
bool api_check_whole(const sl_model *model, sl_error *error);

/* Refuses a model that was only peeked at, or whose files have been written to since it was opened. */
bool api_check_weights(const sl_model *model, sl_error *error);

/* Appends the tokens of a prompt with no template. It may spell control tokens, and has a BOS if the model
 * wants one. */
bool api_raw_prompt(const sl_model *model, const char *text, size_t length, struct tokens *out,
                    sl_error *error);

/* Puts a Modelfile's messages after the conversation's opening system messages, and its system text first if
 * there are none. Most models have neither. */
bool api_add_preface(const sl_model *model, struct conversation *conversation, sl_error *error);
