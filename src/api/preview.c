/* A plan and a prediction from the headers alone, without the memory that loading a tokenizer takes. */
#include "api/plan/preview.h"

#include "api/resolve.h"
#include "api/speeds.h"
#include "hub/hub.h"
#include "kv/prefix/prefix_cache.h"
#include "plan/memory_plan.h"
#include "plan/prediction.h"

#include <stdlib.h>

enum { TEXT_BYTES = MIB }; /* for the template, and the part of a tokenizer that does not grow */

struct whole_preview {
    sl_preview preview;
    sl_plan plan;
    sl_prediction prediction;
};

/* A budget that does not fit gives way to the smallest that does. */
static bool make_plan(struct planner *planner, uint32_t tokens, struct whole_preview *out, sl_error *error)
{
    out->preview.fits = planner_plan(planner, tokens, &out->plan, error);
    if (out->preview.fits || error->status != SL_ERROR_BUDGET)
        return out->preview.fits;
    planner->budget = out->plan.smallest_budget;
    return planner_plan(planner, tokens, &out->plan, error);
}

static bool fill(struct planner *planner, const sl_engine_options *options, uint32_t tokens,
                 const sl_speeds *speeds, struct whole_preview *out, sl_error *error)
{
    const struct catalog *catalog = planner->layout->catalog;
    uint64_t fixed = catalog_bytes(catalog) + TEXT_BYTES, vocabulary = planner->layout->vocab_size;
    planner->text_bytes = fixed + vocabulary * TOKEN_BYTES;
    planner->text_load_bytes = fixed + vocabulary * TOKEN_LOAD_BYTES;
    out->preview.download_bytes = catalog->headers_only ? catalog_file_bytes(catalog) : 0;
    out->preview.plan = &out->plan;
    out->preview.prediction = speeds ? &out->prediction : NULL;
    return planner_init(planner, options, error) && make_plan(planner, tokens, out, error) &&
           (!speeds || prediction_make(planner->layout, &out->plan, speeds, options->read_limit,
                                       &out->prediction, error));
}

sl_preview *sl_model_preview(const char *name, const sl_engine_options *options, uint32_t tokens,
                             uint64_t set_aside, uint64_t room, const sl_speeds *speeds, sl_error *error)
{
    struct settled settled;
    char *path = NULL;
    struct catalog *catalog =
        api_settle(&settled, options, error) ? api_peek(name, room, &settled.observer, &path, error) : NULL;
    struct planner planner = {.layout = catalog ? layout_create(catalog, error) : NULL,
                              .host_bytes = set_aside};
    struct whole_preview *whole = planner.layout ? allocate(1, sizeof *whole, error) : NULL;
    if (whole && !fill(&planner, &settled.options, tokens, speeds, whole, error)) {
        free(whole);
        whole = NULL;
    }
    if (catalog && !whole)
        hub_retell(error, path, name);
    free(path);
    layout_free(planner.layout);
    catalog_close(catalog);
    return whole ? &whole->preview : NULL;
}

uint64_t preview_prefix_cache_bytes(void)
{
    return PREFIX_CACHE_BYTES;
}
