/* The public calls on a session: opening it, and queueing turns and waiting for their replies. */
#include "api/sized.h"
#include "api/turn.h"

enum {
    USUAL_BATCH = 32,
    /* Set aside from the start, so that a short turn which the plan admits is sure to fit. */
    ALLOWANCE = 2 * MIB,
    CACHE_BYTES = PREFIX_CACHE_BYTES - PREFIX_DISK_BYTES, /* it keeps nothing on disk */
};

/* Takes over the session, which may be NULL. */
static sl_session *watched(sl_session *session, sl_error *error)
{
    if (!session)
        return NULL;
    session->allowance = ALLOWANCE;
    if (session_watch(session, error))
        return session;
    session_free(session);
    return NULL;
}

/* With one turn at a time, the program's own share of the budget covers the allowance. */
sl_engine *sl_engine_open(const sl_model *model, const sl_engine_options *options, sl_error *error)
{
    return watched(session_create(model, options, 0, error), error);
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
    bool caches = !adopted.no_prefix_cache;
    sl_session *session = session_create(model, engine, ALLOWANCE + (caches ? CACHE_BYTES : 0), error);
    if (!session)
        return NULL;
    struct prefix_options prefixes = {.observer = &session->observer};
    uint32_t max_batch = adopted.max_batch ? adopted.max_batch : USUAL_BATCH;
    if (session_start(session, max_batch, caches ? &prefixes : NULL, &(sl_plan){0}, error))
        return watched(session, error);
    session_free(session);
    return NULL;
}

static void take_back_reply(sl_session *session)
{
    turn_free(session->given);
    session->given = NULL;
}

void sl_session_close(sl_session *session)
{
    if (!session)
        return;
    session->closing = true;
    while (sl_session_next(session)) {
    }
    take_back_reply(session);
    session_free(session);
}

void sl_engine_close(sl_engine *engine)
{
    sl_session_close(engine);
}

uint64_t sl_session_budget(const sl_session *session)
{
    return session->planner.budget;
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

static struct turn *submit(sl_session *session, const sl_turn *given, sl_error *error)
{
    struct turn *turn = turn_create(session, given, error);
    if (turn && turn_read_conversation(turn, error))
        return turn_queue(turn, error) ? turn : NULL;
    turn_free(turn);
    return NULL;
}

bool sl_session_submit(sl_session *session, const sl_turn *turn, sl_error *error)
{
    return submit(session, turn, error) != NULL;
}

/* For the one that is wanted, or for NULL any. There must be such a turn. */
static const sl_reply *wait_for(sl_session *session, const struct turn *wanted)
{
    take_back_reply(session);
    for (;; session_step(session))
        for (struct turn **link = &session->turns, *turn; (turn = *link); link = &turn->next)
            if (turn->done && (!wanted || turn == wanted)) {
                *link = turn->next;
                session->given = turn;
                return &turn->reply;
            }
}

const sl_reply *sl_session_next(sl_session *session)
{
    return session->turns ? wait_for(session, NULL) : NULL;
}

const sl_reply *sl_chat(sl_session *session, const sl_turn *turn, sl_error *error)
{
    const struct turn *queued = submit(session, turn, error);
    const sl_reply *reply = queued ? wait_for(session, queued) : NULL;
    if (!reply || !reply->error)
        return reply;
    *error = *reply->error;
    return NULL;
}

const sl_result *sl_generate(sl_engine *engine, const sl_request *request, sl_error *error)
{
    sl_request adopted = SL_REQUEST_INIT;
    if (!api_adopt(&adopted, request, "sl_request", error))
        return NULL;
    if (!adopted.prompt) {
        adopted.prompt = "";
        adopted.prompt_length = 0;
    }
    const sl_reply *reply = sl_chat(engine, &(sl_turn){sizeof(sl_turn), .request = &adopted}, error);
    return reply ? reply->result : NULL;
}
