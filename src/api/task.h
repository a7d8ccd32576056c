/* A task is one request, from its conversation to the reply that the engine generates. Any thread may prepare
 * one. From session_admit until on_done it belongs to the thread that steps the session. */
#pragma once

#include "chat/reply/parser.h"
#include "protocol/request.h"

/* Any may be NULL. One that returns false cancels the task. */
struct task_callbacks {
    void *context;
    bool (*on_progress)(void *context, const sl_progress *progress);
    bool (*on_token)(void *context, sl_token token, const float *logits, uint32_t vocab_size);
    bool (*on_output)(void *context); /* the parser has read a token, and the reply goes on */
    void (*on_done)(void *context);
};

struct task {
    sl_request params;               /* the settings, but not the prompt */
    struct task_callbacks callbacks; /* set them before task_prepare */
    bool no_drafts, one_call;

    /* The prompt is one of these three. */
    struct conversation conversation;
    const char *raw;
    size_t raw_length;
    const json_object *token_ids;

    /* Set by task_prepare. */
    size_t prompt_count;
    bool is_prefaced; /* an earlier try has added the Modelfile's messages */
    struct ARRAY_OF(char *) stops;
    struct generation *generation;
};

/* Moves a request into a task, which then points into the request and its body. `thinking` and `effort` are
 * the defaults. */
void task_take_request(struct task *task, struct api_request *api, enum thinking thinking,
                       enum reasoning_effort effort);

/* The most memory that task_prepare holds at once. */
struct task_memory {
    uint64_t objects; /* the template's variables, and the generation */
    uint64_t text;    /* rendering and tokenizing */
};
struct task_memory task_estimate(const struct task *task, const sl_model *model);

/* Makes the prompt's tokens, and sets how the reply starts and ends. The task then has no messages, and
 * points to nothing of the caller's but contexts. If the template exceeds the conversation's room, this fails
 * with SL_ERROR_BUDGET and may be tried again with more. */
bool task_prepare(struct task *task, const struct sl_session *session, sl_error *error);

/* What a prepared task and the engine hold before the reply's first token. */
uint64_t task_prepared_bytes(const struct task *task);

/* What a prepared task has generated so far. */
struct task_state {
    const struct reply_parser *parser;
    size_t token_count, token_capacity;
    /* Once it is done. */
    const sl_result *result;
    const sl_error *error; /* NULL unless it failed, which includes SL_FINISH_BUDGET_FULL */
    size_t fork;           /* where the prompt diverges from a longer text in the prefix cache, or 0 */
};
struct task_state task_state(const struct task *task);

/* A paused task is left out of the passes. Call this between steps. */
void task_pause(struct task *task, bool paused);

void task_clear(struct task *task);
