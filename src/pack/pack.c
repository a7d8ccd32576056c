#include "pack/pack.h"

#include "base/observer.h"
#include "pack/chat.h"
#include "pack/copier.h"
#include "pack/destination.h"
#include "pack/settings.h"
#include "text/tokenizer_save.h"

#include <stdlib.h>

enum { QUANTIZATION_VERSION = 2 };

struct packing {
    const struct catalog *catalog;
    const struct tokenizer *tokenizer;
    const struct mixture *mixture;
    struct model_layout *layout;
    const struct form *form;
    struct chat_source chat;
    struct manifest manifest;
    struct gguf_writer writer;
    struct staged file;
    struct model_config packed; /* as the header gives it back */
};

static bool compose_header(struct packing *p, sl_error *error)
{
    const struct model_layout *layout = p->layout;
    const struct form *form = p->form = form_of(&layout->config, error);
    if (!form)
        return false;
    struct gguf_writer *writer = &p->writer;
    gguf_start(writer, error);
    gguf_put_name(writer, "architecture", form->family->architecture);
    gguf_put_name(writer, "type", "model");
    gguf_put_count(writer, "file_type", mixture_file_type(p->mixture, layout->output.type));
    gguf_put_count(writer, "quantization_version", QUANTIZATION_VERSION);
    pack_templates(&p->chat, writer);
    return pack_settings(layout, form, writer, error) &&
           pack_sampling(p->catalog, layout->vocab_size, writer, error) &&
           tokenizer_save(p->tokenizer, layout->vocab_size, p->chat.special_tokens, writer, error) &&
           manifest_make(&p->manifest, layout, form, p->mixture, writer, error) && gguf_finish(writer);
}

static bool has_every_tensor(const struct catalog *catalog, sl_error *error)
{
    struct model_layout *layout = layout_create(catalog, error);
    bool whole = layout != NULL;
    layout_free(layout);
    return whole;
}

static bool read_back(struct packing *p, sl_error *error)
{
    struct catalog *catalog = catalog_open(staged_path(&p->file), error);
    struct tokenizer *tokenizer = catalog ? tokenizer_load(catalog, error) : NULL;
    struct chat_source chat = {0};
    bool ok = tokenizer && config_read(catalog, &p->packed, error) &&
              pack_check_settings(&p->layout->config, &p->packed, error) &&
              has_every_tensor(catalog, error) && tokenizer_check_saved(p->tokenizer, tokenizer, error) &&
              chat_source_load(catalog, tokenizer, &chat, error) &&
              pack_check_templates(&p->chat, &chat, error);
    chat_source_free(&chat);
    tokenizer_free(tokenizer);
    catalog_close(catalog);
    return ok;
}

static bool blame_model(const struct packing *p, sl_error *error)
{
    if (error->status == SL_ERROR_UNSUPPORTED)
        error_prefix(error, "%s", p->catalog->path);
    return false;
}

static void tell_differences(const struct packing *p, const sl_observer *observer)
{
    const struct model_config *cfg = &p->layout->config;
    if (pack_window_is_ignored(cfg, p->form))
        observer_notice(observer,
                        "llama.cpp ignores this model's sliding window, and will differ beyond %u tokens",
                        cfg->sliding.window);
    if (tokenizer_has_prepend_scheme(p->tokenizer))
        observer_notice(observer,
                        "llama.cpp ignores this tokenizer's prepend_scheme, and will put a space before all "
                        "text at the start or after a control token");
}

static bool write_file(struct packing *p, const char *path, const sl_pack_options *options, sl_error *error)
{
    if (!compose_header(p, error))
        return blame_model(p, error);
    const struct string *header = &p->writer.header;
    uint64_t bytes = header->count + p->writer.data_bytes;
    if (!staged_open(&p->file, path, bytes, error) ||
        !staged_write(&p->file, 0, header->items, header->count, error))
        return false;
    if (!read_back(p, error))
        return blame_model(p, error);
    if (p->catalog->headers_only)
        return true;

    const struct model_config *cfg = &p->layout->config;
    tell_differences(p, options->observer);
    struct copy copy = {
        .catalog = p->catalog,
        .manifest = &p->manifest,
        .file = &p->file,
        .data_start = header->count,
        .interleaved_head =
            p->packed.attention.rope_style == cfg->attention.rope_style ? 0 : cfg->attention.head_dim,
        .threads = options->threads,
        .observer = options->observer,
    };
    return staged_reserve(&p->file, bytes, error) && copier_run(&copy, error) &&
           staged_commit(&p->file, options->replace, error);
}

bool pack(const struct catalog *catalog, const struct tokenizer *tokenizer, const char *path,
          const sl_pack_options *options, sl_error *error)
{
    if (catalog->format == FORMAT_GGUF)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is GGUF already; name a checkpoint in safetensors",
                    catalog->path);
    struct packing p = {catalog, tokenizer, .mixture = mixture_find(options->quantize, error)};
    if (p.mixture && destination_check(path, options->replace, error))
        p.layout = layout_create(catalog, error);
    bool ok = p.layout && chat_source_load(catalog, tokenizer, &p.chat, error) &&
              write_file(&p, path, options, error);
    staged_close(&p.file);
    free(p.writer.header.items);
    free(p.manifest.entries.items);
    chat_source_free(&p.chat);
    config_free(&p.packed);
    layout_free(p.layout);
    return ok;
}
