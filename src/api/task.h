/* A task is one request, from its conversation to the reply that the engine generates. Any thread may prepare
 * one. From session_admit until on_done it belongs to the thread that steps the session. */
#pragma once

#include "chat/generation.h"
#include "protocol/request.h"

struct task {
    sl_request params;            /* the settings, but not the prompt */
    struct generation generation; /* the caller sets its callbacks, and task_prepare the rest of its input */

    /* The prompt is one of these three. */
    struct conversation conversation;
    const char *raw;
    size_t raw_length;
    const json_object *token_ids;

    /* Set by task_prepare. */
    bool is_prefaced; /* an earlier try has added the Modelfile's messages */
    struct ARRAY_OF(char *) stops;
};

/* Moves a request into a task, which then points into the request and its body. `thinking` and `effort` are
 * the defaults. */
void task_take_request(struct task *task, struct api_request *api, enum thinking thinking,
                       enum reasoning_effort effort);

/* The most memory that task_prepare holds at once, besides the task itself. */
struct task_memory {
    uint64_t objects; /* the template's variables */
    uint64_t text;    /* rendering and tokenizing */
};
struct task_memory task_estimate(const struct task *task, const sl_model *model);

/* Makes the prompt's tokens, and sets how the reply starts and ends. The task then has no messages, and
 * points to nothing of the caller's but contexts. If the template exceeds the conversation's room, this fails
 * with SL_ERROR_BUDGET and may be tried again with more. */
bool task_prepare(struct task *task, const struct sl_session *session, sl_error *error);

/* What a prepared task and the engine hold before the reply's first token, besides the task itself. */
uint64_t task_prepared_bytes(const struct task *task);

void task_clear(struct task *task);
