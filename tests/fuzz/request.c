/* A request's body. Each dialect reads it, and what one accepts becomes a prompt with each kind of template.
 */
#include "fuzz.h"

#include "api/model.h"
#include "base/json/escapes.h"
#include "chat/reply/schema.h"
#include "server/response.h"

#include <stdlib.h>

static bool make_prompt(const struct api_request *req, const sl_model *model)
{
    struct tokens prompt = {0};
    struct parser parser = {.one_call = req->one_call};
    sl_error error = {0};
    bool ok = explained(chat_prompt(model->chat, &req->conversation, &prompt, &parser, &error), &error);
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
            const struct call *call = &conversation->messages.items[m].calls.items[c];
            const char *name = call->name.count ? call->name.items : "";
            REQUIRE(tool_admits(tools_find(conversation->tools, name), &call->arguments) ||
                    tool_is_strict(tools_find(conversation->tools, name)));
        }
}

static bool read_as(const struct protocol *protocol, json_object *body)
{
    sl_error error = {0};
    struct server_log log = {.lock = PTHREAD_MUTEX_INITIALIZER};
    struct api_request req = {{.error = &error}, body, &log, .params = SL_REQUEST_INIT, .top_logprobs = -1};
    protocol->read(&req);
    bool read = explained(!req.fields.failed, &error), taken = read && req.raw_prompt;
    for (size_t i = 0; read && req.conversation.messages.count && i < CHAT_MODELS; i++)
        taken |= make_prompt(&req, chat_model(i));
    if (read)
        check_calls(&req.conversation);
    api_request_free(&req);
    return taken;
}

bool fuzz_request(struct text_span input)
{
    static const struct protocol *const dialects[] = {&openai_chat_protocol, &openai_responses_protocol,
                                                      &anthropic_protocol, &openai_completions_protocol};
    sl_error error = {0};
    struct string text = {0};
    REQUIRE(string_append(&text, input.start, span_length(input), &error));
    json_object *body = json_decode_wide_escapes(&text, "the request", &error)
                            ? json_parse_object(text.items, text.count, "the request", &error)
                            : NULL;
    bool taken = false;
    for (size_t i = 0; explained(body, &error) && i < COUNT_OF(dialects); i++)
        taken |= read_as(dialects[i], body);
    json_object_put(body);
    free(text.items);
    return taken;
}
