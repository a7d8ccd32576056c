/* What stands behind sl_session. session.c queues and runs tasks within the budget; task.c turns one into a
 * prompt, and its tokens into a reply. */
#pragma once

#include "api/engine.h"
#include "base/json_write.h"
#include "sluice_chat.h"

struct sl_session {
    sl_engine *handle;
    struct task *tasks; /* queued, and not handed out yet; oldest first */
    struct task *given; /* whose reply the caller has */
    uint64_t held;      /* bytes outside the engine: the tasks' and the caller's */
    uint64_t reserved;  /* the caller's part of those */
    bool closing;
};

/* A turn, from its conversation to its reply. */
struct task {
    struct task *next;
    sl_session *session;
    sl_turn turn;
    sl_request request; /* the caller's */

    /* What is asked. Fill in one of these two. */
    struct conversation conversation;
    const char *raw;
    size_t raw_length;

    sl_request relayed; /* the engine's: the same settings, with callbacks that come here */
    struct ARRAY_OF(char *) stops;
    sl_observer observer;
    struct generation generation;
    uint64_t held;

    struct parser parser;
    size_t part, part_seen; /* how much of the parser's output is in the three below */
    struct string text, reasoning;
    struct json_writer calls;
    sl_error trouble; /* why the text could not be kept */
    bool done;
    sl_reply reply;
};

/* Takes the turn's settings and callbacks, and none of its conversation. */
struct task *task_create(sl_session *session, const sl_turn *turn, sl_error *error);
void task_free(struct task *task);

bool task_read_turn(struct task *task, sl_error *error);

/* Makes the generation. After it the task refers to nothing of the caller's but the context. */
bool task_prepare(struct task *task, sl_error *error);

/* Memory outside the engine. It runs passes until there is room, since turns give theirs back as they end: so
 * what fits does not depend on the neighbours. */
bool session_hold(sl_session *session, uint64_t bytes, sl_error *error);
void session_let_go(sl_session *session, uint64_t bytes);

/* Prepares a task and queues it. It is the session's from then on, even after a failure. */
bool session_queue(struct task *task, sl_error *error);
