/* What the engine's three callers share in making a prompt: sl_generate, sessions and the server. */
#pragma once

#include "api/model.h"
#include "engine/generation.h"

/* The most that rendering and tokenizing hold at once, for a conversation or for so much raw text. */
struct prompt_work {
    uint64_t variables, text; /* the first as JSON for the template, and the second for all the rest */
};
struct prompt_work prompt_estimate(const struct conversation *conversation, uint64_t raw_bytes);

/* Both parts of that. */
uint64_t prompt_work_bytes(const struct conversation *conversation, uint64_t raw_bytes);

/* For when a budget has no room for that. Always false. */
bool prompt_refuse(uint64_t work_bytes, uint64_t budget, sl_error *error);

/* Adds a message, which stays in place until the next, or returns NULL. */
struct message *prompt_say(struct conversation *conversation, enum role role, const char *text, size_t length,
                           sl_error *error);

/* Sets the generation's prompt, and how its reply starts and ends. The parser may be NULL. */
bool prompt_render(const sl_model *model, const struct conversation *conversation, struct parser *parser,
                   struct generation *generation, sl_error *error);
