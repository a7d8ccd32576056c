#include "api/session.h"

#include "api/plan/planning.h"
#include "base/os/os.h"
#include "base/os/thread.h"
#include "engine/engine.h"
#include "sluice_batch.h"

#include <stdlib.h>
#include <xxhash.h>

_Static_assert((int)SESSION_BATCH_LIMIT <= (int)BATCH_LIMIT, "a pass must hold a whole batch");

/* Opening and closing */

uint64_t session_prefix_cache_bytes(void)
{
    return PREFIX_CACHE_BYTES;
}

sl_session *session_create(const sl_model *model, const sl_engine_options *given_options, uint64_t host_bytes,
                           sl_error *error)
{
    sl_engine_options options;
    if (!api_check_weights(model, error) || !planning_options(&options, given_options, error))
        return NULL;
    sl_session *session = allocate(1, sizeof *session, error);
    if (!session)
        return NULL;
    *session = (sl_session){.model = model,
                            .drafter = options.drafter,
                            .kv_bits = options.kv_bits,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .closed = PTHREAD_COND_INITIALIZER};
    if (options.observer)
        session->observer = *options.observer;
    options.observer = &session->observer;
    options.budget = budget_within_limit(options.budget, options.observer);
    struct planner planner = {.host_bytes = host_bytes};
    if (planning_start(model, &options, &planner, error))
        session->engine = engine_open(&planner, model->tokenizer, &options, error);
    if (session->engine)
        return session;
    planner_free(&planner);
    free(session);
    return NULL;
}

bool session_start(sl_session *session, struct session_settings settings, sl_error *error)
{
    struct engine *engine = session->engine;
    sl_plan plan;
    engine->scheduler.max_batch = settings.max_batch;
    engine->scheduler.pass_seconds = settings.pass_seconds;
    engine_keep_free(engine, settings.keep_free);
    if (!planner_plan(&engine->planner, 0, &plan, error) || !engine_start(engine, &plan, error))
        return false;
    session->spare_bytes =
        plan.host_budget ? plan.host_budget - plan.smallest_host_budget : plan.budget - plan.smallest_budget;
    struct prefix_options prefixes = {
        .folder = settings.cache_dir, .disk_limit = settings.disk_limit, .observer = &session->observer};
    return !settings.prefix_cache || engine_open_prefix_cache(engine, &plan, prefixes, error);
}

static void *watch(void *context)
{
    sl_session *session = context;
    struct engine *engine = session->engine;
    pthread_mutex_lock(&session->lock);
    while (session->watched) {
        if (engine->model)
            engine_relieve_pressure(engine);
        thread_timed_wait(&session->closed, &session->lock, engine_seconds_to_pressure_check(engine));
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
    struct planner planner = session->engine->planner;
    engine_close(session->engine);
    planner_free(&planner);
    pthread_cond_destroy(&session->closed);
    pthread_mutex_destroy(&session->lock);
    free(session);
}

/* Facts */

struct session_info session_info(const sl_session *session)
{
    const struct engine *engine = session->engine;
    return (struct session_info){.tokenizer = engine->tokenizer,
                                 .context_window = engine->planner.context_window,
                                 .prompt_limit = engine_prompt_limit(engine),
                                 .budget = engine->planner.budget,
                                 .spare_bytes = session->spare_bytes};
}

bool session_fingerprint(const sl_session *session, uint64_t *fingerprint, sl_error *error)
{
    const struct planner *planner = &session->engine->planner;
    const char *device = planner->gpu ? planner->gpu->name : "cpu";
    uint64_t template, metadata;
    if (!sl_model_hash(session->model, SL_PART_TEMPLATE, NULL, &template, error) ||
        !sl_model_hash(session->model, SL_PART_METADATA, NULL, &metadata, error))
        return false;
    uint64_t files = catalog_fingerprint(session->model->catalog, 0),
             device_hash = XXH3_64bits(device, strlen(device));
    uint64_t facts[] = {template, metadata, files, device_hash, session->kv_bits, planner->spec.accept_top_k};
    *fingerprint = XXH3_64bits(facts, sizeof facts);
    return true;
}

bool session_files_changed(const sl_session *session)
{
    sl_error error;
    return !api_check_weights(session->model, &error) ||
           (session->drafter && !api_check_weights(session->drafter, &error));
}

bool session_check(const sl_session *session, const struct task *task, sl_error *error)
{
    return engine_check(session->engine, &task->generation, error);
}

/* Running. The lock only keeps the watcher out. A server has no watcher, and calls with its own lock held. */

static void lock(sl_session *session)
{
    if (session->watched)
        pthread_mutex_lock(&session->lock);
}

static void unlock(sl_session *session)
{
    if (session->watched)
        pthread_mutex_unlock(&session->lock);
}

bool session_admit(sl_session *session, struct task *task)
{
    struct engine *engine = session->engine;
    struct generation *g = &task->generation;
    lock(session);
    /* The reader notices changed files, but an engine that starts now reads its norms without the reader. */
    bool ok = (engine->model || api_check_weights(session->model, &g->error)) && engine_submit(engine, g);
    unlock(session);
    g->failed = !ok;
    return ok;
}

static uint64_t beyond_allowance(const sl_session *session, uint64_t held)
{
    return saturating_sub(held, session->allowance);
}

bool session_step(sl_session *session, bool memory_returns)
{
    struct engine *engine = session->engine;
    lock(session);
    engine->scheduler.held_for_requests = beyond_allowance(session, session->held) > 0;
    engine->scheduler.held_briefly = memory_returns;
    bool ran = engine_step(engine);
    bool short_of_memory = engine->ledger.withheld > 0;
    unlock(session);
    if (ran && short_of_memory && !session->pressure_told) {
        session->pressure_told = true;
        observer_notice(&session->observer, "the system is short of memory, so caches were given back");
    }
    return ran;
}

double session_idle_seconds(const sl_session *session)
{
    return engine_seconds_to_pressure_check(session->engine);
}

/* Memory outside the engine */

bool session_try_hold(sl_session *session, uint64_t bytes, sl_error *error)
{
    struct engine *engine = session->engine;
    uint64_t charge =
        beyond_allowance(session, session->held + bytes) - beyond_allowance(session, session->held);
    lock(session);
    bool ok = ledger_charge(&engine->ledger, charge, error) ||
              (engine_rest_drafter(engine) && ledger_charge(&engine->ledger, charge, error));
    unlock(session);
    if (ok)
        session->held += bytes;
    return ok;
}

bool session_hold(sl_session *session, uint64_t bytes, sl_error *error)
{
    while (!session_try_hold(session, bytes, error)) {
        if (!session->engine->scheduler.requests || bytes > session->engine->planner.budget)
            return false;
        session_step(session, false);
    }
    return true;
}

void session_release(sl_session *session, uint64_t bytes)
{
    uint64_t charged = beyond_allowance(session, session->held);
    session->held -= bytes;
    if (!charged || !bytes)
        return;
    os_trim_heap();
    lock(session);
    ledger_credit(&session->engine->ledger, charged - beyond_allowance(session, session->held));
    unlock(session);
}

uint64_t session_take_from_weights(sl_session *session, uint64_t had, uint64_t wanted)
{
    struct ledger *ledger = &session->engine->ledger;
    lock(session);
    ledger_credit(ledger, had);
    /* Withholding shrinks only the weight cache, where a plain charge would evict prefixes too. */
    uint64_t withheld = ledger->withheld;
    if (wanted > ledger_room(ledger))
        ledger_withhold(ledger, wanted - ledger_room(ledger));
    ledger_restore(ledger, ledger->withheld - withheld);
    uint64_t bytes = MIN(wanted, ledger_room(ledger));
    bool ok = ledger_charge(ledger, bytes, &(sl_error){0});
    unlock(session);
    return ok ? bytes : 0;
}
