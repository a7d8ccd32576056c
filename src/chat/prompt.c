#include "chat/prompt.h"

#include "chat/fitting.h"
#include "chat/opening.h"
#include "chat/variables.h"

#include <stdlib.h>
#include <string.h>

struct chat_template {
    const struct tokenizer *tokenizer;
    struct chat_source source;
    sl_error trouble; /* why there is no template to render, unless its status is SL_OK */
    struct habits habits;
};

static bool is_usable(const struct chat_template *chat, sl_error *error)
{
    if (chat->trouble.status != SL_OK)
        *error = chat->trouble;
    return chat->trouble.status == SL_OK;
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
    } else if (chat->trouble.status == SL_ERROR_MEMORY || chat->trouble.status == SL_ERROR_IO) {
        *error = chat->trouble;
        chat_template_free(chat);
        return NULL;
    }
    chat->habits.terminator = NO_TOKEN;
    if (chat->trouble.status != SL_OK || habits_learn(&chat->source, tokenizer, &chat->habits, error))
        return chat;
    chat_template_free(chat);
    return NULL;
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
    return chat->habits.terminator;
}

/* Templates refuse in their own words, so the only way to learn what one wants is to try. */
static bool render_bending(const struct chat_template *chat, const struct conversation *conversation,
                           struct jinja_output *out, sl_error *error)
{
    enum bending bending = BEND_NOTHING;
    for (size_t i = 0; chat->habits.ignores_system && i < conversation->messages.count; i++)
        if (conversation->messages.items[i].role == ROLE_SYSTEM || conversation_tools(conversation))
            bending = BEND_ALL_SYSTEM;
    for (;; bending++) {
        struct conversation fitted = {0};
        json_object *variables = chat_fit(conversation, &chat->habits, bending, &fitted, error)
                                     ? chat_variables(&fitted, error)
                                     : NULL;
        conversation_free(&fitted);
        bool ok =
            variables && chat_source_render(&chat->source, variables, 0, conversation->room, out, error);
        json_object_put(variables);
        if (ok || !out->refused || bending == BEND_ALL_SYSTEM)
            return ok;
        jinja_output_free(out);
    }
}

bool chat_prompt(const struct chat_template *chat, const struct conversation *conversation,
                 struct tokens *out, struct parser *parser, sl_error *error)
{
    struct jinja_output output = {0};
    bool ok = is_usable(chat, error) && render_bending(chat, conversation, &output, error) &&
              (!parser || opening_apply(chat->habits.syntax, conversation, &output, parser, error)) &&
              tokenizer_encode(chat->tokenizer, jinja_marked(&output), out, error);
    jinja_output_free(&output);
    return ok;
}

bool chat_template_render(const struct chat_template *chat, json_object *variables, struct string *out,
                          sl_error *error)
{
    struct jinja_output output = {0};
    bool ok = is_usable(chat, error) && chat_source_render(&chat->source, variables, 0, 0, &output, error) &&
              string_append(out, output.text.items, output.text.count, error);
    jinja_output_free(&output);
    return ok;
}
