#include "rig.h"

#include "base/file.h"
#include "support.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

int rig_setup(void **state)
{
    struct rig_models *models = *state = calloc(1, sizeof *models);
    if (folder_setup(&models->folder) != 0)
        return -1;
    models->prefix_folder = strdup(path_join(models->folder, "prefixes").text);
    return setenv("XDG_CACHE_HOME", models->folder, true);
}

int rig_teardown(void **state)
{
    struct rig_models *models = *state;
    for (size_t kind = 0; kind < TINY_KINDS; kind++)
        for (size_t i = 0; i < (size_t)2 * RIG_DRAFTERS; i++)
            sl_model_close(models->models[kind][i % 2][i / 2]);
    int result = folder_teardown(&models->folder);
    free(models->prefix_folder);
    free(models);
    return result;
}

const sl_model *rig_model(struct rig_models *models, struct tiny_recipe recipe, enum rig_drafter drafter)
{
    sl_model **model = &models->models[recipe.kind][recipe.large][drafter];
    if (*model)
        return *model;
    sl_error error;
    char *folder =
        string_format(&error, "%s/%d-%d-%d", (char *)models->folder, recipe.kind, recipe.large, drafter);
    assert_int_equal(mkdir(folder, 0700), 0);
    recipe.noise = drafter ? 0.02F : 0;
    if (drafter > RIG_DRAFT_MODEL)
        tiny_write_head(folder, drafter == RIG_EAGLE);
    else
        tiny_write(folder, recipe);
    *model = sl_drafter_open(folder, NULL, &error);
    free(folder);
    assert_ok(*model, &error);
    return *model;
}

/* Engines */

static uint64_t host_bytes(const struct rig_options *options)
{
    return options->caches ? round_up(PREFIX_CACHE_BYTES, MIB) : 0;
}

void rig_add_smallest_budgets(const sl_model *model, struct rig_options *options)
{
    enum { KV_STEP = 16 * KIB };
    sl_error error;
    sl_engine_options trial = options->engine;
    trial.budget = GIB;
    trial.kv_budget = trial.kv_budget ? KV_STEP : 0;
    sl_plan *plan;
    while (!(plan = sl_model_plan(model, &trial, options->tokens, &error))) {
        assert_failed(false, &error, SL_ERROR_BUDGET, "--kv-budget");
        trial.kv_budget += KV_STEP;
    }
    free(plan);
    trial.kv_budget = options->engine.kv_budget += trial.kv_budget;
    plan = sl_model_plan(model, &trial, options->tokens, &error);
    assert_ok(plan, &error);
    options->engine.budget += plan->smallest_budget + host_bytes(options);
    free(plan);
}

bool rig_open(struct rig *rig, const sl_model *model, const struct rig_options *options, sl_error *error)
{
    *rig = (struct rig){.handle = session_create(model, &options->engine, host_bytes(options), error)};
    if (!rig->handle)
        return false;
    struct engine *engine = rig->engine = rig->handle->engine;
    struct prefix_options prefixes = {options->prefix_folder, .disk_limit = 64 * MIB};
    sl_plan plan;
    engine->scheduler.max_batch = options->max_batch;
    if (!planner_plan(&engine->planner, options->tokens, &plan, error) ||
        !engine_start(engine, &plan, error) ||
        (options->caches && !engine_open_prefix_cache(engine, &plan, prefixes, error))) {
        session_free(rig->handle);
        return false;
    }
    rig->charged = engine->ledger.used;
    return true;
}

void rig_close(struct rig *rig)
{
    struct engine *engine = rig->engine;
    engine_rest_drafter(engine);
    if (engine->prefix_cache)
        prefix_cache_drop_idle(engine->prefix_cache);
    spill_close(engine->model->kv.spill);
    engine->model->kv.spill = NULL;
    for (uint64_t before = UINT64_MAX; engine->ledger.withheld != before;) {
        before = engine->ledger.withheld;
        ledger_withhold(&engine->ledger, GIB);
    }
    assert_int_equal(engine->ledger.used - engine->ledger.withheld, rig->charged);
    assert_int_equal(engine->model->kv.resident_bytes, 0);
    session_free(rig->handle);
}

/* Requests */

static bool on_progress(void *context, const sl_progress *progress)
{
    struct rig_request *req = context;
    if (progress && req->withholds_memory && req->callbacks % 7 == 0)
        ledger_withhold(req->ledger, 2 * MIB);
    if (progress && req->withholds_memory && req->callbacks % 17 == 0)
        ledger_restore(req->ledger, GIB);
    return ++req->callbacks != req->cancel_at;
}

static bool on_logits(void *context, const float *logits, size_t count)
{
    struct rig_request *req = context;
    uint64_t hash = XXH3_64bits(logits, count * sizeof *logits);
    if (req->learning)
        req->hashes[req->rows] = hash;
    req->logits_differ |= req->hashes[req->rows++] != hash;
    return on_progress(req, NULL);
}

void rig_submit(struct rig *rig, struct rig_request *req)
{
    struct generation *g = &req->generation;
    req->request.context = req;
    req->request.on_logits = on_logits;
    req->callbacks = req->rows = 0;
    req->ledger = &rig->engine->ledger;
    *g = (struct generation){.params = &req->request,
                             .prompt = {req->text, .count = req->prompt_count},
                             .terminator = NO_TOKEN,
                             .context = req,
                             .on_progress = on_progress};
    g->failed = !engine_submit(rig->engine, g);
}

void rig_drain(struct rig *rig)
{
    while (rig->engine->scheduler.requests)
        engine_step(rig->engine);
}

const sl_error *rig_check(struct rig_request *req)
{
    struct generation *g = &req->generation;
    if (req->logits_differ)
        fail_msg("the logits are not the baseline's");
    for (size_t i = 0; i < g->tokens.count; i++) {
        if (req->learning)
            req->text[req->prompt_count + i] = g->tokens.items[i];
        assert_int_equal(g->tokens.items[i], req->text[req->prompt_count + i]);
    }
    free(g->tokens.items);
    parser_free(&g->parser);
    if (g->failed)
        return &g->error;
    bool cancelled = req->cancel_at && req->callbacks >= req->cancel_at;
    assert_int_equal(g->result.finish, cancelled ? SL_FINISH_CANCELLED : SL_FINISH_MAX_TOKENS);
    assert_true(cancelled || req->rows == req->request.max_tokens);
    return NULL;
}

void rig_run_baseline(const sl_model *model, uint32_t kv_bits, struct rig_request *requests, size_t count,
                      void (*compose)(void *context, struct rig_request *requests, size_t index),
                      void *context)
{
    sl_error error;
    struct rig rig;
    struct rig_options baseline = {
        {sizeof baseline.engine, GIB, .threads = 1, .kv_bits = kv_bits, .mode = "baseline"}, .max_batch = 1};
    if (!rig_open(&rig, model, &baseline, &error)) {
        assert_ok(false, &error);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        requests[i] = (struct rig_request){SL_REQUEST_INIT, .learning = true};
        compose(context, requests, i);
        rig_submit(&rig, &requests[i]);
        rig_drain(&rig);
        const sl_error *failure = rig_check(&requests[i]);
        assert_ok(!failure, failure);
        requests[i].learning = false;
    }
    rig_close(&rig);
}
