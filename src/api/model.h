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
};

/* A hash of the sizes and modification times of a model's files. */
uint64_t api_stamp(const struct catalog *catalog);

/* What the model's catalog, tokenizer and template hold. */
uint64_t api_text_bytes(const sl_model *model);

/* Refuses a trained head. */
bool api_check_whole(const sl_model *model, sl_error *error);

/* Refuses a model that was only peeked at, or whose files have been written to since it was opened. */
bool api_check_weights(const sl_model *model, sl_error *error);

/* Appends a text's tokens. The flags are those of sl_tokenize. */
bool api_tokenize(const sl_model *model, const char *text, size_t length, unsigned flags, struct tokens *out,
                  sl_error *error);
