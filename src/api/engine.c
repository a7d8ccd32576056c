#include "api/engine.h"

#include "api/sized.h"
#include "base/os.h"

#include <stdlib.h>
#include <string.h>

/* A drafter is opened after the model, so its peak comes on top of what that holds. */
static void count_text(struct budget *budget, const sl_model *model)
{
    uint64_t others = budget->text_bytes + catalog_bytes(model->catalog) + chat_template_bytes(model->chat);
    budget->text_bytes = others + tokenizer_bytes(model->tokenizer);
    budget->text_load_bytes = MAX(budget->text_load_bytes, others + tokenizer_load_bytes(model->tokenizer));
}

static bool design_drafter(struct budget *budget, const sl_model *model, const sl_model *drafter,
                           sl_error *error)
{
    if (drafter && drafter != model)
        count_text(budget, drafter);
    if (!drafter || !budget->drafting.model)
        return true;
    budget->sibling = sibling_design(drafter->catalog, drafter->tokenizer, model->tokenizer, error);
    if (budget->sibling)
        budget->text_bytes += narrowing_bytes(&budget->sibling->narrowing);
    return budget->sibling != NULL;
}

/* Call `release` even after a failure. */
static bool prepare(const sl_model *model, const sl_engine_options *given, sl_engine_options *options,
                    struct budget *budget, sl_error *error)
{
    *options = (sl_engine_options)SL_ENGINE_OPTIONS_INIT;
    if (!api_adopt(options, given, "sl_engine_options", error) ||
        !drafting_init(&budget->drafting, options, error))
        return false;
    count_text(budget, model);
    budget->blueprint = blueprint_create(model->catalog, error);
    return budget->blueprint && design_drafter(budget, model, options->drafter, error) &&
           budget_init(budget, options, error);
}

static void release(struct budget *budget)
{
    sibling_design_free(budget->sibling);
    blueprint_free(budget->blueprint);
}

sl_plan *sl_model_plan(const sl_model *model, const sl_engine_options *options, uint32_t tokens,
                       sl_error *error)
{
    sl_engine_options adopted;
    struct budget budget = {0};
    sl_plan *plan =
        prepare(model, options, &adopted, &budget, error) ? allocate(1, sizeof *plan, error) : NULL;
    if (plan && !budget_plan(&budget, tokens, plan, error)) {
        free(plan);
        plan = NULL;
    }
    release(&budget);
    return plan;
}

sl_engine *sl_engine_open(const sl_model *model, const sl_engine_options *options, sl_error *error)
{
    return api_engine_open(model, options, 0, error);
}

sl_engine *api_engine_open(const sl_model *model, const sl_engine_options *options, uint64_t host_bytes,
                           sl_error *error)
{
    sl_engine *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    *self = (sl_engine){model, .observer = SL_OBSERVER_INIT, .budget.host_bytes = host_bytes};
    sl_engine_options adopted;
    if (prepare(model, options, &adopted, &self->budget, error) &&
        api_adopt(&self->observer, adopted.observer, "sl_observer", error)) {
        adopted.observer = &self->observer;
        self->engine = engine_open(&self->budget, model->tokenizer, &adopted, error);
    }
    if (self->engine)
        return self;
    sl_engine_close(self);
    return NULL;
}

static void forget_last(sl_engine *self)
{
    free(self->last.prompt.items);
    free(self->last.tokens.items);
    self->last = (struct generation){0};
}

void sl_engine_close(sl_engine *engine)
{
    if (!engine)
        return;
    forget_last(engine);
    engine_close(engine->engine);
    release(&engine->budget);
    free(engine);
}

static bool say(struct conversation *conversation, enum role role, const char *text, size_t length,
                sl_error *error)
{
    struct message *message = conversation_add(conversation, role, error);
    return message && string_append(&message->text, text, length, error);
}

static bool build_prompt(const sl_model *model, const sl_request *request, struct tokens *out,
                         sl_error *error)
{
    const char *text = request->prompt ? request->prompt : "";
    size_t length = request->prompt ? request->prompt_length : 0;
    if (request->raw && request->system)
        return FAIL(error, SL_ERROR_ARGUMENT, "a raw prompt has no system turn; put that text in the prompt");
    if (request->raw)
        return api_raw_prompt(model, text, length, out, error);

    struct conversation conversation = {.thinking = request->no_thinking ? THINKING_OFF : THINKING_DEFAULT};
    bool ok = (!request->system ||
               say(&conversation, ROLE_SYSTEM, request->system, strlen(request->system), error)) &&
              say(&conversation, ROLE_USER, text, length, error) &&
              chat_prompt(model->chat, &conversation, out, NULL, error);
    conversation_free(&conversation);
    return ok;
}

const sl_result *sl_generate(sl_engine *engine, const sl_request *request, sl_error *error)
{
    sl_request adopted = SL_REQUEST_INIT;
    struct generation *generation = &engine->last;
    forget_last(engine);
    if (!api_adopt(&adopted, request, "sl_request", error) ||
        !build_prompt(engine->model, &adopted, &generation->prompt, error))
        return NULL;
    os_trim_heap();
    generation->request = &adopted;
    generation->observer = &engine->observer;
    generation->terminator = adopted.raw ? NO_TOKEN : chat_template_terminator(engine->model->chat);
    generation->fresh_text = !adopted.raw;
    bool ok = engine_generate(engine->engine, generation, error);
    generation->request = NULL;
    return ok ? &generation->result : NULL;
}
