#include "chat/prompt.h"

#include "base/arith.h"
#include "chat/template/normalize.h"
#include "chat/template/plain_tools.h"
#include "chat/template/reply_prefix.h"

#include <stdlib.h>
#include <string.h>

struct chat_template {
    const struct tokenizer *tokenizer;
    struct chat_source source;
    sl_error load_error; /* why there is no template to render; SL_OK if there is one */
    struct template_caps caps;
    bool adds_bos;
};

static bool is_usable(const struct chat_template *chat, sl_error *error)
{
    if (chat->load_error.status != SL_OK)
        *error = chat->load_error;
    return chat->load_error.status == SL_OK;
}

struct chat_template *chat_template_load(const struct catalog *catalog, const struct tokenizer *tokenizer,
                                         sl_error *error)
{
    struct chat_template *chat = allocate(1, sizeof *chat, error);
    if (!chat)
        return NULL;
    chat->tokenizer = tokenizer;
    /* llama.cpp adds the BOS token itself, so some GGUF exporters take it out of the template. */
    chat->adds_bos = catalog->format == FORMAT_GGUF && tokenizer_wants_bos(tokenizer);
    if (chat_source_load(catalog, tokenizer, &chat->source, &chat->load_error)) {
        chat->load_error.status = SL_OK;
        if (!chat->source.usual.count)
            error_set(
                &chat->load_error, SL_ERROR_TEMPLATE,
                "the model has no chat template; use --raw to continue plain text, or choose a chat model");
    } else if (chat->load_error.status == SL_ERROR_MEMORY || chat->load_error.status == SL_ERROR_IO) {
        *error = chat->load_error;
        chat_template_free(chat);
        return NULL;
    }
    chat->caps.terminator = NO_TOKEN;
    if (chat->load_error.status != SL_OK || template_caps_probe(&chat->source, tokenizer, &chat->caps, error))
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

/* A template's refusal is free text, so each level of rewriting is tried in turn until one renders. */
static bool render_normalized(const struct chat_template *chat, const struct conversation *conversation,
                           struct jinja_output *out, sl_error *error)
{
    enum rewrite_level level = REWRITE_NOTHING;
    for (size_t i = 0; chat->caps.drops_system && i < conversation->messages.count; i++)
        if (conversation->messages.items[i].role == ROLE_SYSTEM || conversation_tools(conversation))
            level = REWRITE_ALL_SYSTEM;
    for (;; level++) {
        json_object *variables = normalize_messages(conversation, &chat->caps, level, error);
        bool ok =
            variables && chat_source_render(&chat->source, variables, 0, conversation->room, out, error);
        json_object_put(variables);
        if (ok || !out->refused || level == REWRITE_ALL_SYSTEM)
            return ok;
        jinja_output_free(out);
    }
}

/* Retries with simplified tools, or one odd schema would fail every request that offers that tool. */
static bool render(const struct chat_template *chat, const struct conversation *conversation,
                   struct jinja_output *out, sl_error *error)
{
    if (render_normalized(chat, conversation, out, error))
        return true;
    if (error->status != SL_ERROR_TEMPLATE || !chat->caps.supports_tools || !conversation_tools(conversation))
        return false;
    jinja_output_free(out);
    struct plain_tools plain;
    sl_error cause;
    bool ok = plain_tools_make(&chat->source, conversation, &plain, &cause);
    if (!ok)
        *error = cause;
    struct conversation simplified = *conversation;
    simplified.tools = plain.tools;
    simplified.room = saturating_sub(conversation->room, plain.bytes);
    ok = ok && plain.bytes && render_normalized(chat, &simplified, out, error);
    json_object_put(plain.tools);
    return ok;
}

static bool check_variables(const struct chat_template *chat, json_object *variables, sl_error *error)
{
    static const char *const reserved[] = {"messages", "tools", "bos_token", "eos_token"};
    for (const struct lh_entry *entry = json_first_member(variables); entry; entry = entry->next) {
        const char *name = lh_entry_k(entry);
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
    memmove(out->items + start + 1, out->items + start, (out->count - start) * sizeof *out->items);
    out->count++;
    out->items[start] = bos;
    return true;
}

bool chat_prompt(const struct chat_template *chat, const struct conversation *conversation,
                 struct tokens *out, struct parser *parser, sl_error *error)
{
    struct jinja_output output = {0};
    bool ok = is_usable(chat, error) &&
              check_variables(chat, conversation->variables, error) &&
              render(chat, conversation, &output, error) &&
              (!parser || reply_prefix_apply(&chat->caps, conversation, &output, parser, error)) &&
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
