/* One request at a time, on a bare engine. */
#include "api/engine.h"
#include "api/prompt.h"
#include "api/sized.h"
#include "base/os.h"

#include <string.h>

/* The program's own allowance covers the work on a short prompt. */
enum { ALLOWANCE = 2 * MIB };

static bool render(const sl_model *model, const sl_request *request, struct generation *generation,
                   sl_error *error)
{
    if (request->raw)
        return api_raw_prompt(model, request->prompt, request->prompt_length, &generation->prompt, error);
    struct conversation conversation = {.thinking = request->no_thinking ? THINKING_OFF : THINKING_DEFAULT};
    bool ok = (!request->system ||
               prompt_say(&conversation, ROLE_SYSTEM, request->system, strlen(request->system), error)) &&
              prompt_say(&conversation, ROLE_USER, request->prompt, request->prompt_length, error) &&
              prompt_render(model, &conversation, NULL, generation, error);
    conversation_free(&conversation);
    return ok;
}

static bool make_prompt(sl_engine *self, const sl_request *request, sl_error *error)
{
    if (request->raw && request->system)
        return FAIL(error, SL_ERROR_ARGUMENT, "a raw prompt has no system turn; put that text in the prompt");
    uint64_t work = prompt_work_bytes(
        &(struct conversation){0}, request->prompt_length + (request->system ? strlen(request->system) : 0));
    if (work > ALLOWANCE && !engine_clear_room(self->engine, work - ALLOWANCE))
        return prompt_refuse(work, self->budget.bytes, error);
    bool ok = render(self->model, request, &self->last, error);
    os_trim_heap();
    return ok;
}

const sl_result *sl_generate(sl_engine *engine, const sl_request *request, sl_error *error)
{
    sl_request adopted = SL_REQUEST_INIT;
    struct generation *generation = &engine->last;
    api_forget_last(engine);
    /* The first request reads the norms, and not through the reader, which watches the files from then on. */
    if (!api_adopt(&adopted, request, "sl_request", error) ||
        (!engine->engine->model && !api_check_weights(engine->model, error)))
        return NULL;
    if (!adopted.prompt) {
        adopted.prompt = "";
        adopted.prompt_length = 0;
    }
    *generation = (struct generation){&adopted, &engine->observer, .terminator = NO_TOKEN};
    bool ok = make_prompt(engine, &adopted, error) && engine_generate(engine->engine, generation, error);
    generation->request = NULL;
    return ok ? &generation->result : NULL;
}
