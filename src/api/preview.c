/* A plan and a prediction from the headers alone, without the memory that loading a tokenizer takes. */
#include "api/resolve.h"
#include "api/speeds.h"
#include "hub/hub.h"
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
static bool make_plan(struct budget *budget, uint32_t tokens, struct whole_preview *out, sl_error *error)
{
    out->preview.fits = budget_plan(budget, tokens, &out->plan, error);
    if (out->preview.fits || error->status != SL_ERROR_BUDGET)
        return out->preview.fits;
    budget->bytes = out->plan.smallest_budget;
    return budget_plan(budget, tokens, &out->plan, error);
}

static bool fill(struct budget *budget, const sl_engine_options *options, uint32_t tokens,
                 const sl_speeds *speeds, struct whole_preview *out, sl_error *error)
{
    const struct catalog *catalog = budget->blueprint->catalog;
    uint64_t fixed = catalog_bytes(catalog) + TEXT_BYTES, vocabulary = budget->blueprint->vocabulary;
    budget->text_bytes = fixed + vocabulary * TOKEN_BYTES;
    budget->text_load_bytes = fixed + vocabulary * TOKEN_LOAD_BYTES;
    out->preview.download_bytes = catalog->headers_only ? catalog_file_bytes(catalog) : 0;
    out->preview.plan = &out->plan;
    out->preview.prediction = speeds ? &out->prediction : NULL;
    return budget_init(budget, options, error) && make_plan(budget, tokens, out, error) &&
           (!speeds || prediction_make(budget->blueprint, &out->plan, speeds, options->read_limit,
                                       &out->prediction, error));
}

sl_preview *sl_model_preview(const char *name, const sl_engine_options *options, uint32_t tokens,
                             uint64_t set_aside, uint64_t room, const sl_speeds *speeds, sl_error *error)
{
    struct settled settled;
    char *path = NULL;
    struct catalog *catalog =
        api_settle(&settled, options, error) ? api_peek(name, room, &settled.observer, &path, error) : NULL;
    struct budget budget = {.blueprint = catalog ? blueprint_create(catalog, error) : NULL,
                            .host_bytes = set_aside};
    struct whole_preview *whole = budget.blueprint ? allocate(1, sizeof *whole, error) : NULL;
    if (whole && !fill(&budget, &settled.options, tokens, speeds, whole, error)) {
        free(whole);
        whole = NULL;
    }
    if (catalog && !whole)
        hub_retell(error, path, name);
    free(path);
    blueprint_free(budget.blueprint);
    catalog_close(catalog);
    return whole ? &whole->preview : NULL;
}
