#include "pack/chat.h"

#include "format/unwritable.h"
#include "sample/sampler.h"

#include <stdlib.h>
#include <string.h>

void pack_templates(const struct chat_source *source, struct gguf_writer *writer)
{
    static const char tool_use[] = "tool_use";
    writer->section = "tokenizer";
    if (source->usual.items)
        gguf_put_text(writer, "chat_template", source->usual.items, source->usual.count);
    if (!source->with_tools.items)
        return;
    gguf_put_text(writer, "chat_template.tool_use", source->with_tools.items, source->with_tools.count);
    gguf_put_array(writer, "chat_templates", CATALOG_STRINGS, 1);
    gguf_add_text(writer, tool_use, strlen(tool_use));
}

static bool token_counts(const struct string *template, const char *name)
{
    return template->items && strstr(template->items, name);
}

static bool check_tokens(const struct chat_source *one, const struct chat_source *other, sl_error *error)
{
    json_object_object_foreach(one->special_tokens, name, token)
    {
        if ((token_counts(&one->usual, name) || token_counts(&one->with_tools, name)) &&
            !json_object_equal(token, json_member(other->special_tokens, name)))
            return UNWRITABLE(error, "the chat template's %.60s", name);
    }
    return true;
}

bool pack_check_templates(const struct chat_source *original, const struct chat_source *packed,
                          sl_error *error)
{
    return check_tokens(original, packed, error) && check_tokens(packed, original, error);
}

static bool pack_suppression(const struct catalog *catalog, uint32_t vocab_size, struct gguf_writer *writer,
                             sl_error *error)
{
    struct tokens suppressed = {0};
    bool ok = suppression_load(catalog, vocab_size, &suppressed, error);
    if (ok && suppressed.count) {
        writer->section = "tokenizer.ggml";
        gguf_put_array(writer, "suppress_tokens", CATALOG_INTEGERS, suppressed.count);
        for (size_t i = 0; i < suppressed.count; i++)
            gguf_add_integer(writer, suppressed.items[i]);
    }
    free(suppressed.items);
    return ok;
}

bool pack_sampling(const struct catalog *catalog, uint32_t vocab_size, struct gguf_writer *writer,
                   sl_error *error)
{
    struct sampling sampling;
    if (!sampling_defaults(catalog, &sampling, error) ||
        !pack_suppression(catalog, vocab_size, writer, error))
        return false;
    /* A reader takes llama.cpp's default for a setting that is left out. */
    writer->section = "general.sampling";
    if (sampling.temperature != usual_sampling.temperature)
        gguf_put_float(writer, "temp", sampling.temperature);
    if (sampling.top_k != usual_sampling.top_k)
        gguf_put_integer(writer, "top_k", (int32_t)sampling.top_k);
    if (sampling.top_p != usual_sampling.top_p)
        gguf_put_float(writer, "top_p", sampling.top_p);
    if (sampling.min_p != usual_sampling.min_p)
        gguf_put_float(writer, "min_p", sampling.min_p);
    if (sampling.repetition_penalty != usual_sampling.repetition_penalty)
        gguf_put_float(writer, "penalty_repeat", sampling.repetition_penalty);
    return true;
}
