/* A request's body. Each dialect reads it, and what one accepts becomes a prompt with each kind of template.
 */
#include "fuzz.h"

#include "api/model.h"
#include "base/json/escapes.h"
#include "chat/reply/schema.h"
#include "server/response.h"

#include <stdlib.h>

static bool make_prompt(const struct ask *ask, const sl_model *model)
{
    struct tokens prompt = {0};
    struct parser parser = {.one_call = ask->one_call};
    sl_error error = {0};
    bool ok = explained(chat_prompt(model->chat, &ask->conversation, &prompt, &parser, &error), &error);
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

static bool read_as(const struct dialect *dialect, json_object *body)
{
    sl_error error = {0};
    struct journal journal = {.lock = PTHREAD_MUTEX_INITIALIZER};
    struct ask ask = {{.error = &error}, body, &journal, .request = SL_REQUEST_INIT, .rivals = -1};
    dialect->read(&ask);
    bool read = explained(!ask.fields.failed, &error), taken = read && ask.raw_prompt;
    for (size_t i = 0; read && ask.conversation.messages.count && i < CHAT_MODELS; i++)
        taken |= make_prompt(&ask, chat_model(i));
    if (read)
        check_calls(&ask.conversation);
    ask_free(&ask);
    return taken;
}

bool fuzz_request(struct json_span input)
{
    static const struct dialect *const dialects[] = {&chat_dialect, &responses_dialect, &messages_dialect,
                                                     &completions_dialect};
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
