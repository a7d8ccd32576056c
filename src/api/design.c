#include "api/design.h"

#include "api/sized.h"
#include "base/observer.h"
#include "plan/placement.h"

#include <stdlib.h>
#include <string.h>

/* A drafter is opened after the model, so its peak comes on top of what that holds. */
static void count_text(struct budget *budget, const sl_model *model)
{
    if (!model->tokenizer) {
        budget->text_bytes += catalog_bytes(model->catalog);
        return;
    }
    uint64_t others = budget->text_bytes + catalog_bytes(model->catalog) + chat_template_bytes(model->chat);
    budget->text_bytes = others + tokenizer_bytes(model->tokenizer);
    budget->text_load_bytes = MAX(budget->text_load_bytes, others + tokenizer_load_bytes(model->tokenizer));
}

static bool design_sibling(struct budget *budget, const sl_model *model, const sl_model *drafter,
                           sl_error *error)
{
    if (budget->drafting.kind)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is a whole model and no %s head; use --mode draft or auto",
                    drafter->catalog->path, budget->drafting.kind);
    budget->sibling = sibling_design(drafter->catalog, drafter->tokenizer, model->tokenizer, error);
    if (budget->sibling)
        budget->text_bytes += narrowing_bytes(&budget->sibling->narrowing);
    return budget->sibling != NULL;
}

static bool design_head(struct budget *budget, const struct catalog *catalog, sl_error *error)
{
    const char *kind = budget->drafting.kind;
    budget->head = head_design(catalog, budget->blueprint, budget->drafting.head, error);
    if (!budget->head)
        return false;
    struct head_summary head = head_summary(budget->head);
    budget->text_bytes += head.heap_bytes;
    return !kind || strcmp(kind, head.mode) == 0 ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s is no %s head; use --mode %s or auto",
                head.blueprint->catalog->path, kind, head.mode);
}

/* Unless it is asked for, the model's own layer is never a reason to fail. */
static bool design_built_in(struct budget *budget, sl_error *error)
{
    bool present = head_built_in(budget->blueprint);
    if (!budget->drafting.kind) {
        budget->head_optional = present && design_head(budget, NULL, &(sl_error){0});
        return true;
    }
    return present ? design_head(budget, NULL, error)
                   : FAIL(error, SL_ERROR_ARGUMENT,
                          "%s has no MTP layer; use a copy that keeps it, or give its assistant as --drafter",
                          budget->blueprint->catalog->path);
}

static bool design_unasked(struct budget *budget, const sl_model *head, const sl_engine_options *options,
                           sl_error *error)
{
    sl_error cause;
    sl_observer observer = SL_OBSERVER_INIT;
    budget->head_optional = design_head(budget, head->catalog, &cause);
    if (!budget->head_optional && api_adopt(&observer, options->observer, "sl_observer", error))
        observer_notice(&observer, "not drafting with the published head: %s", cause.message);
    return budget->head_optional || design_built_in(budget, error);
}

static bool design_drafter(struct budget *budget, const sl_model *model, const sl_engine_options *options,
                           sl_error *error)
{
    const sl_model *drafter = options->drafter;
    if (drafter && drafter != model)
        count_text(budget, drafter);
    if (!budget->drafting.model)
        return true;
    bool ok = !drafter             ? design_built_in(budget, error)
              : drafter->unasked   ? design_unasked(budget, drafter, options, error)
              : drafter->tokenizer ? design_sibling(budget, model, drafter, error)
                                   : design_head(budget, drafter->catalog, error);
    return ok &&
           (budget->head || !budget->drafting.head.threshold ||
            FAIL(error, SL_ERROR_ARGUMENT,
                 "--confidence-threshold is for a DSpark head; give one as --drafter, or leave it out"));
}

static bool place(struct budget *budget, sl_engine_options options, sl_error *error)
{
    sl_observer observer = SL_OBSERVER_INIT;
    if (!api_adopt(&observer, options.observer, "sl_observer", error))
        return false;
    options.observer = &observer;
    if (!placement_choose(budget, &options, error))
        return false;
    if (budget->card) {
        const struct catalog *catalog = budget->blueprint->catalog;
        blueprint_free(budget->blueprint);
        budget->blueprint = blueprint_create_for_gpu(catalog, error);
    }
    return budget->blueprint != NULL;
}

bool design_budget(const sl_model *model, const sl_engine_options *options, struct budget *budget,
                   sl_error *error)
{
    if (!api_check_whole(model, error) || !drafting_init(&budget->drafting, options, error))
        return false;
    count_text(budget, model);
    budget->blueprint = blueprint_create(model->catalog, error);
    if (!budget->blueprint)
        api_retell(model, error);
    return budget->blueprint && place(budget, *options, error) &&
           design_drafter(budget, model, options, error) && budget_init(budget, options, error);
}

void design_free(struct budget *budget)
{
    card_close(budget->card);
    sibling_design_free(budget->sibling);
    head_design_free(budget->head);
    blueprint_free(budget->blueprint);
}

sl_plan *sl_model_plan(const sl_model *model, const sl_engine_options *options, uint32_t tokens,
                       sl_error *error)
{
    sl_engine_options adopted = SL_ENGINE_OPTIONS_INIT;
    struct budget budget = {0};
    bool designed = api_adopt(&adopted, options, "sl_engine_options", error) &&
                    design_budget(model, &adopted, &budget, error);
    sl_plan *plan = designed ? allocate(1, sizeof *plan, error) : NULL;
    if (plan && !budget_plan(&budget, tokens, plan, error)) {
        free(plan);
        plan = NULL;
    }
    if (plan && budget.head_optional)
        plan->smallest_budget = budget_smallest_without_head(&budget, plan->tokens);
    design_free(&budget);
    return plan;
}
