#include "format/folder.h"

#include "base/shards.h"
#include "format/builder.h"
#include "format/gguf.h"
#include "format/safetensors.h"

#include <stdlib.h>
#include <string.h>

static bool read_settings(struct catalog *catalog, bool required, sl_error *error)
{
    if (!catalog_read_json(catalog, "config.json", &catalog->settings, error))
        return false;
    if (!catalog->settings && required)
        return FAIL(error, SL_ERROR_NOT_FOUND,
                    "%s has weights but no config.json; download the model's other files too", catalog->path);
    if (!catalog->settings)
        catalog->settings = json_object_new_object();
    return catalog->settings || FAIL_MEMORY(error);
}

static bool read_checkpoint(struct catalog *catalog, const char *folder, const struct names *shards,
                            sl_error *error)
{
    catalog->format = FORMAT_SAFETENSORS;
    catalog->path = string_format(error, "%s", folder);
    bool ok = catalog->path && builder_check_present(folder, folder, shards, error);
    for (size_t i = 0; ok && i < shards->count; i++) {
        char *path = path_join(folder, shards->items[i], error);
        ok = path && safetensors_read(catalog, path, error);
        free(path);
    }
    return ok && read_settings(catalog, shards->count > 0, error);
}

/* Adds the first shard of each GGUF model, even where only a later one is there. */
static bool find_gguf_models(const struct names *entries, struct names *models, sl_error *error)
{
    bool ok = true;
    for (size_t i = 0; ok && i < entries->count; i++) {
        if (!path_ends_with(entries->items[i], ".gguf"))
            continue;
        struct names shards = {0};
        ok = shards_of(entries->items[i], &shards, error) &&
             (!shards_starts_gguf(shards.items[0]) || names_add(models, shards.items[0], error));
        names_free(&shards);
    }
    shards_drop_heads(models);
    return ok;
}

static bool read_only_gguf(struct catalog *catalog, const char *folder, const struct names *models,
                           sl_error *error)
{
    if (models->count > 1)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s holds %zu GGUF models: %s; name one of the files", folder,
                    models->count, names_summarize(models).text);
    char *path = path_join(folder, models->items[0], error);
    bool ok = path && gguf_read(catalog, path, error);
    free(path);
    return ok;
}

static bool is_pytorch(const char *name)
{
    return (strstr(name, "pytorch_model") == name && path_ends_with(name, ".bin")) ||
           (strstr(name, "consolidated") == name && path_ends_with(name, ".pth"));
}

/* A folder with no weights is still of use for its tokenizer and chat template. */
static bool check_weightless(const char *folder, const struct names *entries, sl_error *error)
{
    static const char *const useful[] = {"config.json", "tokenizer.json", "tokenizer.model",
                                         "tokenizer_config.json", "vocab.json"};
    for (size_t i = 0; i < entries->count; i++)
        if (is_pytorch(entries->items[i]))
            return FAIL(error, SL_ERROR_UNSUPPORTED,
                        "%s has its weights only in PyTorch's format (%s); download the model as "
                        "safetensors or GGUF",
                        folder, entries->items[i]);
    for (size_t i = 0; i < COUNT_OF(useful); i++)
        if (names_contain(entries, useful[i]))
            return true;
    return FAIL(error, SL_ERROR_NOT_FOUND,
                "%s holds no model; name a GGUF file, or a folder with config.json and safetensors files",
                folder);
}

bool folder_read(struct catalog *catalog, const char *folder, const char *named, sl_error *error)
{
    struct names entries = {0}, shards = {0}, models = {0};
    bool ok = path_list(folder, &entries, error) &&
              builder_can_read(catalog, folder, SAFETENSORS_INDEX, error) &&
              shards_of_checkpoint(folder, &entries, &shards, error);
    if (ok && named && !names_contain(&shards, named)) {
        names_free(&shards);
        ok = shards_of(named, &shards, error);
    }
    ok = ok && (shards.count || find_gguf_models(&entries, &models, error));
    if (ok && models.count)
        ok = read_only_gguf(catalog, folder, &models, error);
    else if (ok)
        ok = (shards.count || check_weightless(folder, &entries, error)) &&
             read_checkpoint(catalog, folder, &shards, error);
    names_free(&entries);
    names_free(&shards);
    names_free(&models);
    return ok;
}
