/* What stands behind sl_session and sl_engine: the one way into the engine, whoever asks.
 *
 * A request is a task (task.h), which is prepared, admitted, and done after some steps. The library's calls
 * queue theirs as turns (turn.h). The server carries its own between threads as tickets. */
#pragma once

#include "api/model.h"
#include "engine/engine.h"
#include "sluice_chat.h"

#include <pthread.h>

struct sl_session {
    const sl_model *model;
    sl_observer observer;
    struct planner planner;
    struct engine *engine;

    uint64_t held;      /* bytes outside the engine: the tasks' and the caller's */
    uint64_t allowance; /* so many of them are set aside from the start; the weights make room for the rest */
    bool pressure_told;

    /* The caller may stay away for hours, so a thread watches the memory meanwhile. The functions below take
     * the lock. */
    pthread_mutex_t lock;
    pthread_cond_t closed;
    pthread_t watcher;
    bool watched, closing;

    /* turn.c's. */
    struct turn *turns; /* queued, and not handed out yet; oldest first */
    struct turn *given; /* whose reply the caller has */
    uint64_t reserved;  /* the caller's part of `held` */
};

/* It takes its memory at session_start, or else with its first task. `host_bytes` of the budget are left to
 * the caller. */
sl_session *session_create(const sl_model *model, const sl_engine_options *options, uint64_t host_bytes,
                           sl_error *error);

/* No task may be under way. */
void session_free(sl_session *session);

/* Takes the memory for a short conversation, and gives the plan of that. `prefixes` is NULL for no prefix
 * cache. */
bool session_start(sl_session *session, uint32_t max_batch, const struct prefix_options *prefixes,
                   sl_plan *plan, sl_error *error);

/* Starts the watcher, for a caller that does not step while it is idle. */
bool session_watch(sl_session *session, sl_error *error);

/* Queues a task's generation, which must stay where it is until it is done. */
bool session_admit(sl_session *session, struct generation *generation, sl_error *error);

/* Runs one pass, and says whether there was one to run. */
bool session_step(sl_session *session);

/* Memory outside the engine, if there is room for it now. */
bool session_charge(sl_session *session, uint64_t bytes, sl_error *error);

/* The same, but it runs passes until there is room, since tasks give theirs back as they end. So what fits
 * does not depend on the neighbours. */
bool session_hold(sl_session *session, uint64_t bytes, sl_error *error);

void session_let_go(sl_session *session, uint64_t bytes);
