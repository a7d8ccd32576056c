/* A chat's messages, and the Markdown file that /save writes and /load reads. */
#pragma once

#include "sluice_chat.h"

/* A zeroed one is empty. Its strings are its own. */
struct dialogue {
    char *system;         /* or NULL */
    sl_message *messages; /* the user's and the model's in turn */
    size_t count;
};

void dialogue_free(struct dialogue *dialogue);

/* NULL removes it. */
bool dialogue_set_system(struct dialogue *dialogue, const char *text, sl_error *error);

/* Puts a question and its reply in place of the messages from `at` on. */
bool dialogue_put(struct dialogue *dialogue, size_t at, const char *question, const char *answer,
                  const char *reasoning, sl_error *error);

/* Keeps the first `count` messages. */
void dialogue_cut(struct dialogue *dialogue, size_t count);

uint64_t dialogue_bytes(const struct dialogue *dialogue);

/* The file has no reasoning. A failed load leaves the dialogue as it was. */
bool dialogue_save(const struct dialogue *dialogue, const char *path, sl_error *error);
bool dialogue_load(struct dialogue *dialogue, const char *path, sl_error *error);
