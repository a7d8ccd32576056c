#include "api/session.h"

#include "api/design.h"
#include "api/sized.h"
#include "base/observer.h"
#include "base/os/thread.h"
#include "base/os/timed_wait.h"

#include <stdlib.h>

/* Opening and closing */

static bool open_engine(sl_session *session, const sl_engine_options *given, sl_error *error)
{
    sl_engine_options options = SL_ENGINE_OPTIONS_INIT;
    if (!api_adopt(&options, given, "sl_engine_options", error) ||
        !api_adopt(&session->observer, options.observer, "sl_observer", error))
        return false;
    options.observer = &session->observer;
    options.budget = budget_within_limit(options.budget, options.observer);
    if (design_planner(session->model, &options, &session->planner, error))
        session->engine = engine_open(&session->planner, session->model->tokenizer, &options, error);
    return session->engine != NULL;
}

sl_session *session_create(const sl_model *model, const sl_engine_options *options, uint64_t host_bytes,
                           sl_error *error)
{
    sl_session *session = api_check_weights(model, error) ? allocate(1, sizeof *session, error) : NULL;
    if (!session)
        return NULL;
    *session = (sl_session){.model = model,
                            .observer = SL_OBSERVER_INIT,
                            .planner.host_bytes = host_bytes,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .closed = PTHREAD_COND_INITIALIZER};
    if (open_engine(session, options, error))
        return session;
    session_free(session);
    return NULL;
}

bool session_start(sl_session *session, uint32_t max_batch, const struct prefix_options *prefixes,
                   sl_plan *plan, sl_error *error)
{
    struct engine *engine = session->engine;
    engine->scheduler.max_batch = max_batch;
    return planner_plan(&engine->planner, 0, plan, error) && engine_start(engine, plan, error) &&
           (!prefixes || engine_open_prefix_cache(engine, plan, *prefixes, error));
}

static void *watch(void *context)
{
    sl_session *session = context;
    struct engine *engine = session->engine;
    pthread_mutex_lock(&session->lock);
    while (session->watched) {
        if (engine->model)
            pressure_relieve(engine);
        timed_wait(&session->closed, &session->lock, pressure_pause(&engine->pressure));
    }
    pthread_mutex_unlock(&session->lock);
    return NULL;
}

bool session_watch(sl_session *session, sl_error *error)
{
    session->watched = true;
    if (thread_start(&session->watcher, watch, session, error))
        return true;
    session->watched = false;
    return false;
}

static void stop_watching(sl_session *session)
{
    pthread_mutex_lock(&session->lock);
    session->watched = false;
    pthread_cond_signal(&session->closed);
    pthread_mutex_unlock(&session->lock);
    pthread_join(session->watcher, NULL);
}

void session_free(sl_session *session)
{
    if (!session)
        return;
    if (session->watched)
        stop_watching(session);
    engine_close(session->engine);
    design_free(&session->planner);
    pthread_cond_destroy(&session->closed);
    pthread_mutex_destroy(&session->lock);
    free(session);
}

/* Running */

bool session_admit(sl_session *session, struct generation *generation, sl_error *error)
{
    struct engine *engine = session->engine;
    pthread_mutex_lock(&session->lock);
    /* Starting reads the norms, and not through the reader, which watches the files from then on. */
    bool ok = (engine->model || api_check_weights(session->model, error)) &&
              engine_submit(engine, generation, error);
    pthread_mutex_unlock(&session->lock);
    return ok;
}

static uint64_t beyond_allowance(const sl_session *session, uint64_t held)
{
    return saturating_sub(held, session->allowance);
}

bool session_step(sl_session *session)
{
    struct engine *engine = session->engine;
    pthread_mutex_lock(&session->lock);
    engine->scheduler.held_for_requests = beyond_allowance(session, session->held) > 0;
    bool ran = engine_step(engine);
    bool short_of_memory = engine->ledger.withheld > 0;
    pthread_mutex_unlock(&session->lock);
    if (ran && short_of_memory && !session->pressure_told) {
        session->pressure_told = true;
        observer_notice(&session->observer, "the system is short of memory, so caches were given back");
    }
    return ran;
}

/* Memory outside the engine */

bool session_charge(sl_session *session, uint64_t bytes, sl_error *error)
{
    struct engine *engine = session->engine;
    uint64_t charge =
        beyond_allowance(session, session->held + bytes) - beyond_allowance(session, session->held);
    pthread_mutex_lock(&session->lock);
    bool ok = ledger_charge(&engine->ledger, charge, error) ||
              (engine_rest_drafter(engine) && ledger_charge(&engine->ledger, charge, error));
    pthread_mutex_unlock(&session->lock);
    session->held += ok ? bytes : 0;
    return ok;
}

bool session_hold(sl_session *session, uint64_t bytes, sl_error *error)
{
    while (!session_charge(session, bytes, error)) {
        if (!session->engine->scheduler.requests || bytes > session->planner.budget)
            return false;
        session_step(session);
    }
    return true;
}

void session_let_go(sl_session *session, uint64_t bytes)
{
    uint64_t charged = beyond_allowance(session, session->held);
    session->held -= bytes;
    if (!charged || !bytes)
        return;
    os_trim_heap();
    pthread_mutex_lock(&session->lock);
    ledger_credit(&session->engine->ledger, charged - beyond_allowance(session, session->held));
    pthread_mutex_unlock(&session->lock);
}
