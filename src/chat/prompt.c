#include "chat/prompt.h"

#include "base/arith.h"
#include "chat/source.h"
#include "chat/variables.h"
#include "text/jinja.h"

#include <stdlib.h>
#include <string.h>

struct chat_template {
    const struct tokenizer *tokenizer;
    struct chat_source source;
    sl_error trouble; /* why there is no template to render, unless its status is SL_OK */
    sl_token terminator;
    bool ignores_system;
};

/* Loading learns about a template by rendering these, which take a real one a few thousand steps. */
enum { PROBE_STEP_LIMIT = 10 * 1000 * 1000 };
#define PROBE_TEXT "Probe7391"
#define SAYS(role, text)                                                                                     \
    {                                                                                                        \
        role, text, sizeof(text) - 1                                                                         \
    }

static bool render(const struct chat_template *chat, json_object *variables, uint64_t step_limit,
                   struct jinja_output *out, sl_error *error)
{
    if (chat->trouble.status != SL_OK) {
        *error = chat->trouble;
        return false;
    }
    const struct chat_source *source = &chat->source;
    const struct string *text =
        source->with_tools.items && json_member(variables, "tools") ? &source->with_tools : &source->usual;
    struct jinja_job job = {text->items, text->count, variables, source->special_tokens, step_limit};
    return jinja_render(&job, out, error);
}

/* Returns what follows PROBE_TEXT in *out, or NULL if the template fails or leaves that text out. */
static const char *probe(const struct chat_template *chat, const struct message *messages, size_t count,
                         struct jinja_output *out)
{
    sl_error ignored;
    struct conversation conversation = {.messages = messages, .count = count};
    json_object *variables = chat_variables(&conversation, BEND_NOTHING, false, &ignored);
    bool ok = variables && render(chat, variables, PROBE_STEP_LIMIT, out, &ignored);
    json_object_put(variables);
    const char *found = ok ? strstr(out->text.items, PROBE_TEXT) : NULL;
    return found ? found + strlen(PROBE_TEXT) : NULL;
}

static bool probe_ignores_system(const struct chat_template *chat)
{
    static const struct message messages[] = {SAYS(ROLE_SYSTEM, PROBE_TEXT), SAYS(ROLE_USER, "Hi")};
    struct jinja_output output = {0};
    bool ignored = !probe(chat, messages, COUNT_OF(messages), &output) && output.text.items;
    jinja_output_free(&output);
    return ignored;
}

static sl_token leading_control_token(const struct tokenizer *tokenizer, const char *text)
{
    sl_error ignored;
    struct tokens tokens = {0};
    struct marked_text marked = {.bytes = text, .length = strnlen(text, 256)};
    bool found = tokenizer_encode(tokenizer, marked, &tokens, &ignored) && tokens.count &&
                 tokenizer_is_hidden(tokenizer, tokens.items[0]);
    sl_token token = found ? tokens.items[0] : NO_TOKEN;
    free(tokens.items);
    return token;
}

/* What follows an assistant's last words. Where nothing does, as with GLM, the next turn's opener ends it. */
static sl_token probe_terminator(const struct chat_template *chat)
{
    static const struct message messages[] = {SAYS(ROLE_USER, "Hi"), SAYS(ROLE_ASSISTANT, PROBE_TEXT),
                                              SAYS(ROLE_USER, "Bye")};
    sl_token token = NO_TOKEN;
    bool open = true;
    for (size_t count = 2; open && count <= COUNT_OF(messages); count++) {
        struct jinja_output output = {0};
        const char *after = probe(chat, messages, count, &output);
        after = after ? after + strspn(after, " \n") : "";
        open = !*after;
        token = leading_control_token(chat->tokenizer, after);
        jinja_output_free(&output);
    }
    return token;
}

struct chat_template *chat_template_load(const struct catalog *catalog, const struct tokenizer *tokenizer,
                                         sl_error *error)
{
    struct chat_template *chat = allocate(1, sizeof *chat, error);
    if (!chat)
        return NULL;
    chat->tokenizer = tokenizer;
    if (chat_source_load(catalog, tokenizer, &chat->source, &chat->trouble)) {
        chat->trouble.status = SL_OK;
        if (!chat->source.usual.count)
            error_set(
                &chat->trouble, SL_ERROR_TEMPLATE,
                "the model has no chat template; use --raw to continue plain text, or choose a chat model");
    } else if (chat->trouble.status == SL_ERROR_MEMORY) {
        *error = chat->trouble;
        chat_template_free(chat);
        return NULL;
    }
    chat->terminator = probe_terminator(chat);
    chat->ignores_system = probe_ignores_system(chat);
    return chat;
}

void chat_template_free(struct chat_template *chat)
{
    if (!chat)
        return;
    chat_source_free(&chat->source);
    free(chat);
}

uint64_t chat_template_bytes(const struct chat_template *chat)
{
    return sizeof *chat + chat_source_bytes(&chat->source);
}

sl_token chat_template_terminator(const struct chat_template *chat)
{
    return chat->terminator;
}

/* Templates refuse in their own words, so the only way to learn what one wants is to try. */
static bool render_bending(const struct chat_template *chat, const struct conversation *conversation,
                           struct jinja_output *out, sl_error *error)
{
    enum bending bending = BEND_NOTHING;
    for (size_t i = 0; chat->ignores_system && i < conversation->count; i++)
        if (conversation->messages[i].role == ROLE_SYSTEM)
            bending = BEND_ALL_SYSTEM;
    for (;; bending++) {
        json_object *variables = chat_variables(conversation, bending, true, error);
        bool ok = variables && render(chat, variables, 0, out, error);
        json_object_put(variables);
        if (ok || !out->refused || bending == BEND_ALL_SYSTEM)
            return ok;
        jinja_output_free(out);
    }
}

bool chat_prompt(const struct chat_template *chat, const struct conversation *conversation,
                 struct tokens *out, sl_error *error)
{
    struct jinja_output output = {0};
    bool ok = render_bending(chat, conversation, &output, error) &&
              tokenizer_encode(chat->tokenizer, jinja_marked(&output), out, error);
    jinja_output_free(&output);
    return ok;
}

bool chat_template_render(const struct chat_template *chat, json_object *variables, struct string *out,
                          sl_error *error)
{
    struct jinja_output output = {0};
    bool ok = render(chat, variables, 0, &output, error) &&
              string_append(out, output.text.items, output.text.count, error);
    jinja_output_free(&output);
    return ok;
}
