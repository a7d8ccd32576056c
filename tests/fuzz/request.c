/* A request's body. Each protocol reads it, and what one accepts becomes a prompt with each kind of template.
 */
#include "fuzz.h"

#include "api/model.h"
#include "base/arith.h"
#include "base/array.h"
#include "base/json/json.h"
#include "chat/tools.h"
#include "protocol/response.h"

#include <stdlib.h>

static bool make_prompt(const struct api_request *api, const sl_model *model)
{
    struct tokens prompt = {0};
    struct reply_parser parser = {.one_call = api->one_call};
    sl_error error = {0};
    bool ok = explained(chat_prompt(model->chat, &api->conversation, &prompt, &parser, &error), &error);
    REQUIRE(!ok || parser_finish(&parser, false, &error));
    parser_free(&parser);
    free(prompt.items);
    return ok;
}

/* Earlier calls stand in for the model's, so that schemas are tried too. */
static void check_calls(const struct conversation *conversation)
{
    for (size_t m = 0; m < conversation->messages.count; m++)
        for (size_t c = 0; c < conversation->messages.items[m].calls.count; c++) {
            const struct tool_call *call = &conversation->messages.items[m].calls.items[c];
            const char *name = call->name.count ? call->name.items : "";
            REQUIRE(
                tool_accepts_arguments(tools_find(conversation->tools, span_of(name)), &call->arguments) ||
                tool_is_strict(tools_find(conversation->tools, span_of(name))));
        }
}

static bool read_as(const struct protocol *protocol, json_object *body)
{
    sl_error error = {0};
    struct api_request api = {
        .fields.error = &error, .body = body, .params = SL_REQUEST_INIT, .top_logprobs = -1};
    protocol->read(&api);
    bool read = explained(!api.fields.failed, &error), taken = read && api.raw_prompt;
    for (size_t i = 0; read && api.conversation.messages.count && i < CHAT_MODELS; i++)
        taken |= make_prompt(&api, chat_model(i));
    if (read)
        check_calls(&api.conversation);
    api_request_free(&api);
    return taken;
}

bool fuzz_request(struct text_span input)
{
    static const struct protocol *const protocols[] = {&openai_chat_protocol, &openai_responses_protocol,
                                                       &anthropic_protocol, &openai_completions_protocol};
    sl_error error = {0};
    struct string text = {0};
    REQUIRE(string_append(&text, input.start, span_length(input), &error));
    json_object *body = json_decode_wide_escapes(&text, "the request", &error)
                            ? json_parse_object(text.items, text.count, "the request", &error)
                            : NULL;
    bool taken = false;
    for (size_t i = 0; explained(body, &error) && i < COUNT_OF(protocols); i++)
        taken |= read_as(protocols[i], body);
    json_object_put(body);
    free(text.items);
    return taken;
}
