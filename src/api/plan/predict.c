/* Predictions: for a model that is open, and as a preview from the headers alone. */
#include "api/plan/planning.h"
#include "api/resolve.h"
#include "hub/hub.h"
#include "plan/placement.h"
#include "plan/prediction.h"

#include <stdlib.h>

static bool predict(struct planner *planner, const sl_engine_options *options, uint32_t tokens,
                    const sl_speeds *speeds, sl_prediction *out, sl_error *error)
{
    planner->machine = speeds->machine;
    machine_limit(&planner->machine, options->read_limit, options->link_limit);
    return prediction_make(planner, tokens, out, error);
}

sl_prediction *sl_predict(const sl_model *model, const sl_engine_options *given_options, const sl_plan *plan,
                          const sl_speeds *speeds, sl_error *error)
{
    sl_engine_options options;
    if (!planning_options(&options, given_options, error))
        return NULL;
    options.observer = NULL; /* making the plan gave its notices */
    options.device = plan->device;
    struct planner planner = {0};
    sl_prediction prediction = {0};
    bool ok = planning_start(model, &options, &planner, error);
    /* Default budgets follow free memory, which may have changed since the plan was made. */
    planner.budget = planner.gpu ? plan->host_budget : plan->budget;
    planner.gpu_budget = planner.gpu ? plan->budget : 0;
    ok = ok && predict(&planner, &options, plan->tokens, speeds, &prediction, error);
    planner_free(&planner);
    return ok ? planning_result(&prediction, sizeof prediction, error) : NULL;
}

/* Previews */

enum { TEXT_BYTES = MIB }; /* for the template, and the part of a tokenizer that does not grow */

struct preview_block {
    sl_preview preview;
    sl_plan plan;
    sl_prediction prediction, gpu_prediction;
};

/* The GPU is the one that the speeds describe, as if no other program used it. The driver is never loaded,
 * since that alone would break a small budget. */
static bool predict_for_gpu(struct planner planner, const sl_engine_options *options, uint32_t tokens,
                            const sl_speeds *speeds, sl_prediction *out)
{
    const struct machine *machine = &speeds->machine;
    struct gpu_info gpu = {.name = "GPU",
                           .memory = machine->gpu_memory,
                           .integrated = machine->gpu_integrated,
                           .context_bytes = machine->gpu_context_bytes,
                           .available = machine->gpu_memory};
    planner.gpu = &gpu;
    planner.gpu_budget = placement_gpu_budget(&gpu, options->gpu_budget);
    sl_error ignored;
    return gpu.memory && planner_init(&planner, options, &ignored) &&
           predict(&planner, options, tokens, speeds, out, &ignored);
}

static bool fill_preview(struct planner *planner, const sl_engine_options *options, uint32_t tokens,
                         const sl_speeds *speeds, struct preview_block *out, sl_error *error)
{
    const struct catalog *catalog = planner->layout->catalog;
    uint64_t fixed = catalog_bytes(catalog) + TEXT_BYTES, vocab_size = planner->layout->vocab_size;
    planner->text_bytes = fixed + vocab_size * TOKEN_BYTES;
    planner->text_load_bytes = fixed + vocab_size * TOKEN_LOAD_BYTES;
    if (!planner_init(planner, options, error))
        return false;
    out->preview = (sl_preview){.fits = planner_plan(planner, tokens, &out->plan, error),
                                .download_bytes = catalog->headers_only ? catalog_file_bytes(catalog) : 0,
                                .plan = &out->plan};
    if (!out->preview.fits) {
        planner->budget = out->plan.smallest_budget;
        if (error->status != SL_ERROR_BUDGET || !planner_plan(planner, tokens, &out->plan, error))
            return false;
    }
    if (!speeds)
        return true;
    if (predict_for_gpu(*planner, options, tokens, speeds, &out->gpu_prediction))
        out->preview.gpu_prediction = &out->gpu_prediction;
    out->preview.prediction = &out->prediction;
    return predict(planner, options, tokens, speeds, &out->prediction, error);
}

sl_preview *sl_model_preview(const char *name, const sl_engine_options *given_options, uint32_t tokens,
                             uint64_t set_aside, uint64_t room, const sl_speeds *speeds, sl_error *error)
{
    sl_engine_options options;
    if (!planning_options(&options, given_options, error))
        return NULL;
    char *path = NULL;
    struct catalog *catalog = api_peek(name, room, options.observer, &path, error);
    struct planner planner = {.layout = catalog ? layout_create(catalog, error) : NULL,
                              .host_bytes = set_aside};
    struct preview_block *block = planner.layout ? allocate(1, sizeof *block, error) : NULL;
    if (block && !fill_preview(&planner, &options, tokens, speeds, block, error)) {
        free(block);
        block = NULL;
    }
    if (catalog && !block)
        hub_name_in_error(error, path, name);
    free(path);
    planner_free(&planner);
    catalog_close(catalog);
    return block ? &block->preview : NULL;
}
