/* One request, from what is asked to the generation that the engine runs. Any thread may prepare one. */
#pragma once

#include "api/model.h"
#include "engine/generation.h"

struct task {
    sl_request params; /* its settings; the prompt is in the members below */

    /* Fill in a conversation, a raw text, or else the generation's tokens. */
    struct conversation conversation;
    const char *raw;
    size_t raw_length;
    bool is_tokenized;
    bool is_prefaced; /* with the model's own messages, by an earlier try */

    /* Its observer and its callbacks are for whoever carries the task. */
    struct generation generation;
    struct ARRAY_OF(char *) stops;
};

/* The most that preparing holds at once. */
struct task_work {
    uint64_t variables, text; /* the first as JSON for the template, and the second for all the rest */
};
struct task_work task_estimate(const struct task *task, const sl_model *model);

/* Makes the generation's prompt, and sets how its reply starts and ends. After it the task refers to nothing
 * of the caller's but the request's context, and has no messages. If the template runs out of the
 * conversation's room, it may be tried again with more. */
bool task_prepare(struct task *task, const sl_model *model, sl_error *error);

/* What a prepared task and the engine hold of its prompt. */
uint64_t task_prompt_bytes(const struct task *task);

/* Frees what it holds. */
void task_clear(struct task *task);
