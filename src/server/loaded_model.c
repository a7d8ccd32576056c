#include "server/loaded_model.h"

#include "base/observer.h"
#include "base/os/os.h"
#include "base/path.h"
#include "sluice_batch.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static const double PASS_SECONDS = 10;

void load_options_name(struct load_options *order, const char *model)
{
    size_t end = strlen(model);
    while (end > 1 && model[end - 1] == '/')
        end--;
    size_t start = end;
    while (start && model[start - 1] != '/')
        start--;
    end -= path_ends_with(model, ".gguf") ? strlen(".gguf") : 0;
    snprintf(order->name, sizeof order->name, "%.*s", (int)(end - start), model + start);
}

void load_options_free(struct load_options *order)
{
    free(order->path);
    free(order->drafter_path);
    order->path = order->drafter_path = NULL;
}

/* Now is the only time at which the budget has room for it. A small model is not kept waiting. */
static bool measure(struct loaded_model *loaded, sl_engine_options options, uint64_t host_bytes,
                    sl_error *error)
{
    double bytes = (double)catalog_file_bytes(loaded->model->catalog);
    options.budget = options.budget ? MAX(saturating_sub(options.budget, host_bytes), 1) : 0;
    loaded->ceilings = sl_measure(loaded->model, &options, fmin(fmax(bytes / 1e10, 0.005), 0.6), error);
    if (!loaded->ceilings && error->status == SL_ERROR_CANCELLED)
        return false;
    if (!loaded->ceilings && error->status != SL_ERROR_BUDGET)
        observer_notice(options.observer, "the machine's limits are unknown: %s", error->message);
    return true;
}

static bool start(struct loaded_model *loaded, const sl_server_options *options, const sl_observer *observer,
                  sl_error *error)
{
    struct engine *engine = loaded->engine = loaded->session->engine;
    sl_plan plan;
    engine->pressure = pressure_create(planner_host_budget(&engine->planner), options->keep_free);
    engine->scheduler.pass_seconds = PASS_SECONDS;
    if (!session_start(loaded->session, options->max_batch, NULL, &plan, error) ||
        !monitor_init(&loaded->monitor, engine, error))
        return false;
    loaded->prompt_limit = engine_prompt_limit(engine);
    loaded->spare_bytes =
        plan.host_budget ? plan.host_budget - plan.smallest_host_budget : plan.budget - plan.smallest_budget;
    loaded->since = time(NULL);
    if (loaded->prompt_limit + 1 < engine->planner.context_window)
        observer_notice(
            observer,
            "the budget holds prompts of up to %u tokens, of a context window of %u; for more, use "
            "--kv-budget or --kv-bits, or raise the budget",
            loaded->prompt_limit, engine->planner.context_window);
    struct prefix_options prefixes = {options->cache_dir, options->no_disk_cache ? 0 : options->cache_size,
                                      .observer = observer};
    return options->no_prefix_cache || engine_open_prefix_cache(engine, &plan, prefixes, error);
}

/* The flags were given for the server's own model, and a guest takes of them what it can. */
static bool suit_guest(const sl_model *model, sl_engine_options *engine, sl_error *error)
{
    struct model_layout *layout = layout_create(model->catalog, error);
    if (!layout)
        return false;
    engine->context_window = MIN(engine->context_window, layout->config.max_positions);
    layout_free(layout);
    if (engine->mode && strcmp(engine->mode, "baseline") != 0 && strcmp(engine->mode, "lookup") != 0)
        engine->mode = NULL;
    engine->confidence_threshold = 0;
    return true;
}

/* A client that keeps replies can tell by this when they have gone stale. */
static bool take_fingerprint(struct loaded_model *loaded, const sl_engine_options *options, sl_error *error)
{
    const struct planner *planner = &loaded->session->planner;
    const char *device = planner->gpu ? planner->gpu->name : "cpu";
    uint64_t template, metadata;
    if (!sl_model_hash(loaded->model, SL_PART_TEMPLATE, NULL, &template, error) ||
        !sl_model_hash(loaded->model, SL_PART_METADATA, NULL, &metadata, error))
        return false;
    uint64_t facts[] = {template,
                        metadata,
                        catalog_fingerprint(loaded->model->catalog, 0),
                        XXH3_64bits(device, strlen(device)),
                        options->kv_bits ? options->kv_bits : 16,
                        planner->spec.accept_top_k};
    snprintf(loaded->fingerprint, sizeof loaded->fingerprint, "%016" PRIx64,
             XXH3_64bits(facts, sizeof facts));
    return true;
}

struct loaded_model *loaded_model_open(struct load_options *order, const sl_server_options *options,
                                       uint64_t host_bytes, const sl_observer *observer, sl_error *error)
{
    struct loaded_model *loaded = allocate(1, sizeof *loaded, error);
    if (!loaded)
        return NULL;
    sl_engine_options engine = order->engine;
    engine.observer = observer;
    engine.mode = *order->mode ? order->mode : engine.mode;
    bool ok = (loaded->model = sl_model_open(order->path, observer, error)) &&
              (!order->is_guest || suit_guest(loaded->model, &engine, error)) &&
              (order->drafter_path
                   ? (loaded->drafter = sl_drafter_open(order->drafter_path, observer, error)) != NULL
                   : sl_drafter_find(loaded->model, &engine, &loaded->drafter, error));
    engine.drafter = loaded->drafter;
    ok = ok && measure(loaded, engine, host_bytes, error) &&
         (loaded->session =
              session_create(loaded->model, &engine,
                             host_bytes + (options->no_prefix_cache ? 0 : PREFIX_CACHE_BYTES), error)) &&
         take_fingerprint(loaded, &engine, error) && start(loaded, options, observer, error);
    os_trim_heap();
    if (!ok) {
        loaded_model_close(loaded);
        return NULL;
    }
    loaded->order = *order;
    order->path = order->drafter_path = NULL;
    return loaded;
}

struct load_options loaded_model_close(struct loaded_model *loaded)
{
    struct load_options order = loaded->order;
    session_free(loaded->session);
    sl_model_close(loaded->drafter);
    sl_model_close(loaded->model);
    monitor_free(&loaded->monitor);
    free(loaded->ceilings);
    free(loaded);
    os_trim_heap();
    return order;
}
