#include "chat/prompt.h"

#include "base/arith.h"
#include "chat/template/normalize.h"
#include "chat/template/plain_tools.h"
#include "chat/template/reply_prefix.h"
#include "chat/template/variables.h"

#include <stdlib.h>
#include <string.h>

struct chat_template {
    const struct tokenizer *tokenizer;
    struct chat_source source;
    sl_error trouble; /* why there is no template to render, unless its status is SL_OK */
    struct template_caps caps;
    bool adds_bos;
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
    /* llama.cpp adds it, so some exporters to GGUF take it out of the template. */
    chat->adds_bos = catalog->format == FORMAT_GGUF && tokenizer_wants_bos(tokenizer);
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
    chat->caps.terminator = NO_TOKEN;
    if (chat->trouble.status != SL_OK || template_caps_probe(&chat->source, tokenizer, &chat->caps, error))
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
    return chat->caps.terminator;
}

/* Templates refuse in their own words, so the only way to learn what one wants is to try. */
static bool render_bending(const struct chat_template *chat, const struct conversation *conversation,
                           struct jinja_output *out, sl_error *error)
{
    enum rewrite_level level = REWRITE_NOTHING;
    for (size_t i = 0; chat->caps.ignores_system && i < conversation->messages.count; i++)
        if (conversation->messages.items[i].role == ROLE_SYSTEM || conversation_tools(conversation))
            level = REWRITE_ALL_SYSTEM;
    for (;; level++) {
        struct conversation fitted = {0};
        json_object *variables = normalize_messages(conversation, &chat->caps, level, &fitted, error)
                                     ? chat_variables(&fitted, error)
                                     : NULL;
        conversation_free(&fitted);
        bool ok =
            variables && chat_source_render(&chat->source, variables, 0, conversation->room, out, error);
        json_object_put(variables);
        if (ok || !out->refused || level == REWRITE_ALL_SYSTEM)
            return ok;
        jinja_output_free(out);
    }
}

/* A template that fails on one tool's schema would otherwise fail every request that offers that tool. */
static bool render(const struct chat_template *chat, const struct conversation *conversation,
                   struct jinja_output *out, sl_error *error)
{
    if (render_bending(chat, conversation, out, error))
        return true;
    if (error->status != SL_ERROR_TEMPLATE || !chat->caps.shows_tools || !conversation_tools(conversation))
        return false;
    jinja_output_free(out);
    struct plain_tools plain;
    sl_error cause;
    bool ok = plain_tools_make(&chat->source, conversation, &plain, &cause);
    if (!ok)
        *error = cause;
    struct conversation restated = *conversation;
    restated.tools = plain.tools;
    restated.room = saturating_sub(conversation->room, plain.bytes);
    ok = ok && plain.bytes && render_bending(chat, &restated, out, error);
    json_object_put(plain.tools);
    return ok;
}

static bool check_variables(const struct chat_template *chat, json_object *variables, sl_error *error)
{
    static const char *const reserved[] = {"messages", "tools", "bos_token", "eos_token"};
    json_object_object_foreach(variables, name, member)
    {
        (void)member;
        bool taken = json_member(chat->source.special_tokens, name) != NULL;
        for (size_t i = 0; i < COUNT_OF(reserved); i++)
            taken |= strcmp(name, reserved[i]) == 0;
        if (taken)
            return FAIL(error, SL_ERROR_ARGUMENT,
                        "chat_template_kwargs sets %.60s, which comes from the conversation or the model; "
                        "leave it out",
                        name);
    }
    return true;
}

/* The words that the reply goes on from are the assistant's, so they may spell what its earlier turns may.
 * If they start with a mark, the client is writing the model's own format, and may spell all of its marks. */
static bool open_reply(const struct chat_template *chat, const struct conversation *conversation,
                       struct jinja_output *prompt, struct parser *parser, sl_error *error)
{
    size_t first = prompt->literal.count;
    if (!reply_prefix_apply(chat->caps.format, conversation, prompt, parser, error))
        return false;
    if (conversation->tool_choice == TOOLS_REQUIRED)
        return true;
    const struct template_caps *caps = &chat->caps;
    bool is_raw = markup_at(&caps->markup, conversation->opening.items, conversation->opening.count);
    struct text_ranges words = {0};
    bool ok = true;
    for (size_t i = first; ok && i < prompt->literal.count; i++)
        ok = markup_find_literal(is_raw ? &caps->markup : &caps->shown_markup, prompt->text.items,
                                 prompt->literal.items[i], &words, error);
    prompt->literal.count = first;
    for (size_t i = 0; ok && i < words.count; i++)
        ok = ARRAY_PUSH(&prompt->literal, words.items[i], error);
    free(words.items);
    return ok;
}

static bool encode(const struct chat_template *chat, const struct jinja_output *prompt, struct tokens *out,
                   sl_error *error)
{
    sl_token bos = tokenizer_bos(chat->tokenizer);
    size_t start = out->count;
    if (!tokenizer_encode(chat->tokenizer, jinja_marked(prompt), out, error))
        return false;
    if (!chat->adds_bos || (out->count > start && out->items[start] == bos))
        return true;
    if (!ARRAY_RESERVE(out, 1, error))
        return false;
    memmove(out->items + start + 1, out->items + start, (out->count++ - start) * sizeof *out->items);
    out->items[start] = bos;
    return true;
}

bool chat_prompt(const struct chat_template *chat, const struct conversation *conversation,
                 struct tokens *out, struct parser *parser, sl_error *error)
{
    struct jinja_output output = {0};
    bool ok = is_usable(chat, error) &&
              (!conversation->variables || check_variables(chat, conversation->variables, error)) &&
              render(chat, conversation, &output, error) &&
              (!parser || open_reply(chat, conversation, &output, parser, error)) &&
              encode(chat, &output, out, error);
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
