/* A chat's messages, and the Markdown file that /save writes and /load reads. */
#pragma once

#include "sluice_chat.h"

/* A zeroed dialogue is empty. It owns its strings. */
struct dialogue {
    char *system;      /* or NULL */
    sl_message *items; /* the user's and the model's in turn */
    size_t count, capacity;
};

void dialogue_free(struct dialogue *dialogue);

/* NULL removes the system message. */
bool dialogue_set_system(struct dialogue *dialogue, const char *text, sl_error *error);

/* Replaces the messages from `at` on with a question and its reply. */
bool dialogue_put(struct dialogue *dialogue, size_t at, const char *question, const char *answer,
                  const char *reasoning, sl_error *error);

/* Keeps the first `count` messages. */
void dialogue_truncate(struct dialogue *dialogue, size_t count);

uint64_t dialogue_bytes(const struct dialogue *dialogue);

/* The file leaves out the reasoning. A failed load leaves the dialogue as it was. */
bool dialogue_save(const struct dialogue *dialogue, const char *path, sl_error *error);
bool dialogue_load(struct dialogue *dialogue, const char *path, sl_error *error);
