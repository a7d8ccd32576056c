/* Conversations, and many requests at once.
 *
 * An sl_session is an engine with a prefix cache and continuous batching. Neither changes a reply. The caller
 * keeps the conversation and hands all of it over with each turn, and the session works out what it can
 * reuse. One thread uses a session at a time, and not from within its callbacks. */
#ifndef SLUICE_CHAT_H
#define SLUICE_CHAT_H

#include "sluice.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sl_session sl_session;

/* Zero chooses the default. */
typedef struct sl_session_options {
    size_t size;
    bool no_prefix_cache; /* compute every prompt whole, which leaves the weights more memory */
    uint32_t max_batch;   /* most turns that share a pass, up to 64; default: 32 */
} sl_session_options;
#define SL_SESSION_OPTIONS_INIT                                                                              \
    {                                                                                                        \
        .size = sizeof(sl_session_options)                                                                   \
    }

/* Takes the budget at once, or refuses it. The model must outlive the session. Options may be NULL. */
sl_session *sl_session_open(const sl_model *model, const sl_engine_options *engine,
                            const sl_session_options *options, sl_error *error);

/* Drops the turns that are under way, without calling them back. */
void sl_session_close(sl_session *session);

typedef enum sl_role { SL_ROLE_SYSTEM, SL_ROLE_USER, SL_ROLE_ASSISTANT } sl_role;

typedef struct sl_message {
    size_t size;
    sl_role role;
    const char *text;
    const char *reasoning; /* the assistant's, or NULL; the chat template decides whether it is shown */
} sl_message;
#define SL_MESSAGE_INIT                                                                                      \
    {                                                                                                        \
        .size = sizeof(sl_message)                                                                           \
    }

/* The conversation is the request's `system`, the history, and the request's `prompt` as the user's next
 * message. Any of the three may be NULL. All is copied. */
typedef struct sl_turn {
    size_t size;
    const sl_request *request; /* its on_text gets the answer without the reasoning */
    const sl_message *history;
    size_t history_count;
    const char *reasoning_effort; /* "none", "minimal", "low", "medium", "high", "xhigh", "max" or NULL */
    /* Like the request's callbacks, and with its context. Without on_progress, the engine's observer is told.
     */
    bool (*on_reasoning)(void *context, const char *text, size_t length);
    bool (*on_progress)(void *context, const sl_progress *progress);
} sl_turn;
#define SL_TURN_INIT                                                                                         \
    {                                                                                                        \
        .size = sizeof(sl_turn)                                                                              \
    }

/* A reply is valid until the session returns the next one, or is closed. */
typedef struct sl_reply {
    void *context;                /* the request's */
    const sl_error *error;        /* NULL unless the turn failed, or the budget cut it short */
    const sl_result *result;      /* its reads and work count whole passes, which other turns may share */
    const char *text, *reasoning; /* terminated, and never NULL */
    size_t text_length, reasoning_length;
    const char *tool_calls; /* a JSON array of objects with `name` and `arguments`, or NULL for none */
    uint64_t seed;
} sl_reply;

/* Runs one turn to its end. Returns NULL if it failed, after which the session is still usable. A cancelled
 * turn has not failed. */
const sl_reply *sl_chat(sl_session *session, const sl_turn *turn, sl_error *error);

/* Queues a turn. It runs passes only if the turns under way hold memory that it needs. */
bool sl_session_submit(sl_session *session, const sl_turn *turn, sl_error *error);

/* Queues a line of an OpenAI batch file: a JSON object with the `url` of one of the server's APIs and the
 * `body` of a request to it. The turn gives the callbacks and the settings that the body leaves out, but none
 * of the conversation. */
bool sl_session_submit_json(sl_session *session, const char *line, size_t length, const sl_turn *turn,
                            sl_error *error);

/* Runs passes until a queued turn has ended, well or not. NULL when there is none left. */
const sl_reply *sl_session_next(sl_session *session);

/* The session's budget of host memory, in bytes: what was asked for, or else the default that it took. */
uint64_t sl_session_budget(const sl_session *session);

/* Leaves the caller this much of the budget, in place of any earlier amount. It may run passes to make room.
 */
bool sl_session_reserve(sl_session *session, uint64_t bytes, sl_error *error);

/* Tells models apart by their tensors' names and types and a sample of their weights. It is the same for
 * every copy of the files, so it can mark results that outlive a session. */
bool sl_model_fingerprint(const sl_model *model, uint64_t *fingerprint, sl_error *error);

#ifdef __cplusplus
}
#endif

#endif
