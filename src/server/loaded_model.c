#include "server/loaded_model.h"

#include "base/arith.h"
#include "base/os/os.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Prefill passes aim at this length, so that other requests can join and a cancelled one loses little. */
static const double PASS_SECONDS = 10;

/* The flags were given for the default model, so an on-demand model drops those that do not suit it. */
static bool drop_unsuitable_options(const sl_model *files, sl_engine_options *engine, sl_error *error)
{
    uint32_t context_limit;
    if (!api_model_context_limit(files, &context_limit, error))
        return false;
    engine->context_window = MIN(engine->context_window, context_limit);
    if (!text_equals(engine->mode, "baseline") && !text_equals(engine->mode, "lookup"))
        engine->mode = NULL;
    engine->confidence_threshold = 0;
    return true;
}

static bool open_files(struct loaded_model *model, const struct load_options *load, sl_engine_options *engine,
                       sl_error *error)
{
    model->files = sl_model_open(load->path, engine->observer, error);
    if (!model->files || (load->on_demand && !drop_unsuitable_options(model->files, engine, error)))
        return false;
    if (!*load->drafter_path)
        return sl_drafter_find(model->files, engine, &model->drafter, error);
    model->drafter = sl_drafter_open(load->drafter_path, engine->observer, error);
    return model->drafter != NULL;
}

/* The budget has room for measuring only before the session starts. A small model gets a short measurement.
 */
static bool measure(struct loaded_model *model, sl_engine_options engine, uint64_t server_bytes,
                    sl_error *error)
{
    double seconds = fmin(fmax((double)api_model_bytes(model->files) / 1e10, 0.005), 0.6);
    if (engine.budget)
        engine.budget = MAX(saturating_sub(engine.budget, server_bytes), 1);
    model->ceilings = sl_measure(model->files, &engine, seconds, error);
    if (!model->ceilings && error->status == SL_ERROR_CANCELLED)
        return false;
    if (!model->ceilings && error->status != SL_ERROR_BUDGET)
        observer_notice(engine.observer, "the machine's limits are unknown: %s", error->message);
    return true;
}

static bool start_session(struct loaded_model *model, const sl_server_options *options,
                          const sl_engine_options *engine, uint64_t server_bytes, sl_error *error)
{
    struct session_settings settings = {.max_batch = options->max_batch,
                                        .pass_seconds = PASS_SECONDS,
                                        .keep_free = options->keep_free,
                                        .prefix_cache = !options->no_prefix_cache,
                                        .cache_dir = options->cache_dir,
                                        .disk_limit = options->no_disk_cache ? 0 : options->cache_size};
    uint64_t fingerprint, cache_bytes = settings.prefix_cache ? session_prefix_cache_bytes() : 0;
    model->session = session_create(model->files, engine, server_bytes + cache_bytes, error);
    if (!model->session || !session_fingerprint(model->session, &fingerprint, error) ||
        !session_start(model->session, settings, error))
        return false;
    snprintf(model->fingerprint, sizeof model->fingerprint, "%016" PRIx64, fingerprint);
    model->info = session_info(model->session);
    if (model->info.prompt_limit + 1 < model->info.context_window)
        observer_notice(
            engine->observer,
            "the budget holds prompts of up to %u tokens, of a context window of %u; for more, use "
            "--kv-budget or --kv-bits, or raise the budget",
            model->info.prompt_limit, model->info.context_window);
    model->monitor = monitor_open(model->session, error);
    return model->monitor != NULL;
}

struct loaded_model *loaded_model_open(const struct load_options *load, const sl_server_options *options,
                                       uint64_t server_bytes, const sl_observer *observer, sl_error *error)
{
    struct loaded_model *model = allocate(1, sizeof *model, error);
    if (!model)
        return NULL;
    sl_engine_options engine = load->engine;
    engine.observer = observer;
    if (*load->mode)
        engine.mode = load->mode;
    bool ok = open_files(model, load, &engine, error);
    engine.drafter = model->drafter;
    ok = ok && measure(model, engine, server_bytes, error) &&
         start_session(model, options, &engine, server_bytes, error);
    os_trim_heap();
    if (!ok) {
        loaded_model_close(model);
        return NULL;
    }
    model->load = *load;
    model->load.loaded_at = time(NULL);
    model->load.prompt_limit = model->info.prompt_limit;
    return model;
}

void loaded_model_close(struct loaded_model *model)
{
    session_free(model->session);
    sl_model_close(model->drafter);
    sl_model_close(model->files);
    monitor_close(model->monitor);
    free(model->ceilings);
    free(model);
    os_trim_heap();
}
