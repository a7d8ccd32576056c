#include "api/session.h"

#include "api/prompt.h"
#include "api/sized.h"
#include "base/os.h"

#include <stdlib.h>

enum {
    USUAL_BATCH = 32,
    /* Set aside from the start, so that a short turn which the plan admits is sure to fit. */
    ALLOWANCE = 2 * MIB,
    CACHE_BYTES = PREFIXES_BYTES - SHELF_BYTES, /* it keeps nothing on disk */
};

static struct engine *engine_of(const sl_session *session)
{
    return session->handle->engine;
}

static uint64_t beyond_allowance(const sl_session *session)
{
    return saturating_sub(session->held, ALLOWANCE);
}

bool session_hold(sl_session *session, uint64_t bytes, sl_error *error)
{
    struct engine *engine = engine_of(session);
    uint64_t charge = MIN(bytes, saturating_sub(session->held + bytes, ALLOWANCE));
    while (!ledger_charge(&engine->ledger, charge, error)) {
        if (!engine->scheduler.jobs || bytes > engine->budget.bytes)
            return false;
        engine_step(engine);
    }
    session->held += bytes;
    return true;
}

void session_let_go(sl_session *session, uint64_t bytes)
{
    uint64_t charged = beyond_allowance(session);
    if (charged)
        os_trim_heap();
    session->held -= bytes;
    ledger_credit(&engine_of(session)->ledger, charged - beyond_allowance(session));
}

bool sl_session_reserve(sl_session *session, uint64_t bytes, sl_error *error)
{
    if (bytes < session->reserved)
        session_let_go(session, session->reserved - bytes);
    else if (!session_hold(session, bytes - session->reserved, error))
        return false;
    session->reserved = bytes;
    return true;
}

static void discard(struct task *task)
{
    if (!task)
        return;
    sl_session *session = task->session;
    uint64_t held = task->held;
    task_free(task);
    session_let_go(session, held);
}

static bool prepare(struct task *task, sl_error *error)
{
    sl_session *session = task->session;
    uint64_t work = sizeof *task + prompt_work_bytes(&task->conversation, task->raw_length);
    if (!session_hold(session, work, error))
        return prompt_refuse(work, engine_of(session)->budget.bytes, error);
    bool ok = task_prepare(task, error);
    /* The engine has a copy of the tokens. */
    task->held = MIN(work, sizeof *task + 2 * sizeof(sl_token) * task->generation.prompt.capacity);
    session_let_go(session, work - task->held);
    return ok;
}

bool session_queue(struct task *task, sl_error *error)
{
    sl_session *session = task->session;
    if (!prepare(task, error) || !engine_submit(engine_of(session), &task->generation, error)) {
        discard(task);
        return false;
    }
    struct task **link = &session->tasks;
    while (*link)
        link = &(*link)->next;
    *link = task;
    return true;
}

static struct task *submit(sl_session *session, const sl_turn *turn, sl_error *error)
{
    struct task *task = task_create(session, turn, error);
    if (task && task_read_turn(task, error))
        return session_queue(task, error) ? task : NULL;
    task_free(task);
    return NULL;
}

bool sl_session_submit(sl_session *session, const sl_turn *turn, sl_error *error)
{
    return submit(session, turn, error) != NULL;
}

/* For the one that is wanted, or for NULL any. There must be such a task. */
static const sl_reply *wait_for(sl_session *session, const struct task *wanted)
{
    discard(session->given);
    for (;; engine_step(engine_of(session)))
        for (struct task **link = &session->tasks, *task; (task = *link); link = &task->next)
            if (task->done && (!wanted || task == wanted)) {
                *link = task->next;
                session->given = task;
                return &task->reply;
            }
}

const sl_reply *sl_session_next(sl_session *session)
{
    return session->tasks ? wait_for(session, NULL) : NULL;
}

const sl_reply *sl_chat(sl_session *session, const sl_turn *turn, sl_error *error)
{
    const struct task *task = submit(session, turn, error);
    const sl_reply *reply = task ? wait_for(session, task) : NULL;
    if (!reply || !reply->error)
        return reply;
    *error = *reply->error;
    return NULL;
}

static bool start(sl_session *session, const sl_session_options *options, sl_error *error)
{
    struct engine *engine = engine_of(session);
    struct prefix_options prefixes = {.observer = &session->handle->observer};
    sl_plan plan;
    engine->scheduler.max_batch = options->max_batch ? options->max_batch : USUAL_BATCH;
    return budget_plan(&engine->budget, 0, &plan, error) && engine_start(engine, &plan, error) &&
           (options->no_prefix_cache || engine_cache_prefixes(engine, &plan, prefixes, error));
}

static bool check(const sl_session_options *options, sl_error *error)
{
    return options->max_batch <= BATCH_LIMIT ||
           FAIL(error, SL_ERROR_ARGUMENT, "a batch of %u is too large; give at most %d", options->max_batch,
                BATCH_LIMIT);
}

sl_session *sl_session_open(const sl_model *model, const sl_engine_options *engine,
                            const sl_session_options *options, sl_error *error)
{
    sl_session_options adopted = SL_SESSION_OPTIONS_INIT;
    if (!api_adopt(&adopted, options, "sl_session_options", error) || !check(&adopted, error))
        return NULL;
    sl_session *session = allocate(1, sizeof *session, error);
    if (!session)
        return NULL;
    session->handle =
        api_engine_open(model, engine, ALLOWANCE + (adopted.no_prefix_cache ? 0 : CACHE_BYTES), error);
    if (session->handle && start(session, &adopted, error))
        return session;
    sl_engine_close(session->handle);
    free(session);
    return NULL;
}

void sl_session_close(sl_session *session)
{
    if (!session)
        return;
    session->closing = true;
    while (sl_session_next(session)) {
    }
    discard(session->given);
    sl_engine_close(session->handle);
    free(session);
}
