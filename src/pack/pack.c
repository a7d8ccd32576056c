#include "pack/pack.h"

#include "base/error.h"
#include "base/file.h"
#include "base/shards.h"
#include "format/sniff.h"
#include "pack/convert.h"
#include "text/tokenizer.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { QUANTIZATION_VERSION = 2 };

struct pack_state {
    const struct catalog *catalog;
    const struct tokenizer *tokenizer;
    const struct quant_recipe *recipe;
    struct model_layout *layout;
    const struct pack_arch *arch;
    struct chat_source chat;
    struct tensor_plan plan;
    struct gguf_writer writer;
    struct staged file;
    struct model_config packed; /* as read back from the header */
};

static bool is_gguf(const char *path)
{
    sl_error ignored;
    struct catalog_file file = {.path = (char *)path};
    file.fd = file_open(path, &file.size, &ignored);
    if (file.fd < 0)
        return false;
    struct file_head head;
    bool found = sniff_read(&file, &head, &ignored) && sniff_is(&head, FORMAT_GGUF);
    close(file.fd);
    return found;
}

/* With `replace`, an existing GGUF file passes. No other file does, so none of the checkpoint's can be
 * overwritten. */
static bool check_destination(const char *path, bool replace, sl_error *error)
{
    /* Under another name, a new file in the checkpoint's folder could pass for part of it. */
    if (!path_ends_with(path, ".gguf") || shards_parse(path).count > 1)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "%s is no name for a whole GGUF file; give one that ends in .gguf, without shard numbers",
                    path);
    struct stat status;
    if (lstat(path, &status) != 0)
        return true;
    if (!is_gguf(path))
        return FAIL(error, SL_ERROR_ARGUMENT, "%s exists and is not a GGUF file; choose another path", path);
    return replace ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s exists; choose another path, or replace it with --force", path);
}

static bool compose_header(struct pack_state *p, sl_error *error)
{
    const struct model_layout *layout = p->layout;
    const struct pack_arch *arch = pack_arch_of(&layout->config, error);
    if (!arch)
        return false;
    p->arch = arch;
    struct gguf_writer *writer = &p->writer;
    gguf_start(writer, error);
    gguf_put_name(writer, "architecture", arch->family->architecture);
    gguf_put_name(writer, "type", "model");
    gguf_put_count(writer, "file_type", recipe_file_type(p->recipe, layout->output.type));
    gguf_put_count(writer, "quantization_version", QUANTIZATION_VERSION);
    metadata_put_templates(&p->chat, writer);
    return metadata_put_config(layout, arch, writer, error) &&
           metadata_put_sampling(p->catalog, layout->vocab_size, writer, error) &&
           tokenizer_save(p->tokenizer, layout->vocab_size, p->chat.special_tokens, writer, error) &&
           tensor_plan_make(&p->plan, layout, arch, p->recipe, writer, error) && gguf_finish(writer);
}

static bool has_every_tensor(const struct catalog *catalog, sl_error *error)
{
    struct model_layout *layout = layout_create(catalog, error);
    bool whole = layout != NULL;
    layout_free(layout);
    return whole;
}

static bool read_back(struct pack_state *p, sl_error *error)
{
    struct catalog *catalog = catalog_open(staged_path(&p->file), error);
    struct tokenizer *tokenizer = catalog ? tokenizer_load(catalog, error) : NULL;
    struct chat_source chat = {0};
    bool ok = tokenizer && config_read(catalog, &p->packed, error) &&
              metadata_check_config(&p->layout->config, &p->packed, error) &&
              has_every_tensor(catalog, error) && tokenizer_check_saved(p->tokenizer, tokenizer, error) &&
              chat_source_load(catalog, tokenizer, &chat, error) &&
              metadata_check_templates(&p->chat, &chat, error);
    chat_source_free(&chat);
    tokenizer_free(tokenizer);
    catalog_close(catalog);
    return ok;
}

static bool name_model_in_error(const struct pack_state *p, sl_error *error)
{
    if (error->status == SL_ERROR_UNSUPPORTED)
        error_prefix(error, "%s", p->catalog->path);
    return false;
}

static void notify_differences(const struct pack_state *p, const sl_observer *observer)
{
    const struct model_config *cfg = &p->layout->config;
    if (metadata_window_is_ignored(cfg, p->arch))
        observer_notice(observer,
                        "llama.cpp ignores this model's sliding window, and will differ beyond %u tokens",
                        cfg->sliding.window);
    if (tokenizer_has_prepend_scheme(p->tokenizer))
        observer_notice(observer,
                        "llama.cpp ignores this tokenizer's prepend_scheme, and will put a space before all "
                        "text at the start or after a control token");
}

static bool write_file(struct pack_state *p, const char *path, const sl_pack_options *options,
                       sl_error *error)
{
    if (!compose_header(p, error))
        return name_model_in_error(p, error);
    const struct string *header = &p->writer.header;
    uint64_t bytes = header->count + p->writer.data_bytes;
    if (!staged_open(&p->file, path, bytes, error) ||
        !staged_write(&p->file, 0, header->items, header->count, error))
        return false;
    if (!read_back(p, error))
        return name_model_in_error(p, error);
    if (p->catalog->headers_only)
        return true;

    const struct model_config *cfg = &p->layout->config;
    notify_differences(p, options->observer);
    struct convert_job job = {
        .catalog = p->catalog,
        .plan = &p->plan,
        .file = &p->file,
        .data_start = header->count,
        .interleaved_head =
            p->packed.attention.rope_style == cfg->attention.rope_style ? 0 : cfg->attention.head_dim,
        .threads = options->threads,
        .observer = options->observer,
    };
    return staged_reserve(&p->file, bytes, error) && convert_tensors(&job, error) &&
           staged_commit(&p->file, options->replace, error);
}

bool pack(const struct catalog *catalog, const struct tokenizer *tokenizer, const char *path,
          const sl_pack_options *options, sl_error *error)
{
    if (catalog->format == FORMAT_GGUF)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is GGUF already; name a checkpoint in safetensors",
                    catalog->path);
    struct pack_state p = {catalog, tokenizer, .recipe = recipe_find(options->quantize, error)};
    if (p.recipe && check_destination(path, options->replace, error))
        p.layout = layout_create(catalog, error);
    bool ok = p.layout && chat_source_load(catalog, tokenizer, &p.chat, error) &&
              write_file(&p, path, options, error);
    staged_close(&p.file);
    free(p.writer.header.items);
    free(p.plan.tensors.items);
    chat_source_free(&p.chat);
    config_free(&p.packed);
    layout_free(p.layout);
    return ok;
}
