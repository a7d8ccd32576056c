#include "hub/modelfile.h"

#include "base/arith.h"
#include "hub/hf_cache.h"

#include <stdlib.h>
#include <string.h>

enum { LAYER_LIMIT = MIB };

#define REPAIR "pull or create the model again with Ollama"

json_object *modelfile_json(const char *path, sl_error *error)
{
    struct string text = {0};
    json_object *manifest = file_read(path, LAYER_LIMIT, &text, error)
                                ? json_parse_object(text.items, text.count, path, error)
                                : NULL;
    free(text.items);
    return manifest;
}

static const char *hash_of(const json_object *layer)
{
    static const char algorithm[] = "sha256:";
    const char *digest = json_string(layer, "digest");
    bool valid = digest && text_starts_with(digest, algorithm) &&
                 is_hex_hash(digest + strlen(algorithm), SHA256_DIGITS);
    return valid ? digest + strlen(algorithm) : NULL;
}

const char *modelfile_layer(const json_object *manifest, const char *kind)
{
    static const char family[] = "application/vnd.ollama.image.";
    const json_object *layers = json_member(manifest, "layers");
    for (size_t i = 0; i < json_length(layers); i++) {
        const json_object *layer = json_object_array_get_idx(layers, i);
        const char *type = json_string(layer, "mediaType");
        if (type && text_starts_with(type, family) && strcmp(type + strlen(family), kind) == 0)
            return hash_of(layer);
    }
    return NULL;
}

struct modelfile_reader {
    const char *weights;
    json_object *manifest, *modelfile;
    sl_error *error;
};

static struct path_text blob_path(const struct modelfile_reader *r, const char *hash)
{
    return path_format("%.*ssha256-%s", (int)(path_name(r->weights) - r->weights), r->weights, hash);
}

static bool read_text_layer(const struct modelfile_reader *r, const char *kind, const char *key)
{
    const char *hash = modelfile_layer(r->manifest, kind);
    struct string text = {0};
    bool ok = !hash || (file_read(blob_path(r, hash).text, LAYER_LIMIT, &text, r->error) &&
                        json_add(r->modelfile, key, json_object_new_string_len(text.items, (int)text.count),
                                 r->error));
    free(text.items);
    return ok;
}

/* The layer may be an array, so it is wrapped in an object for json_parse_object. */
static bool read_json_layer(const struct modelfile_reader *r, const char *kind, json_type type)
{
    const char *hash = modelfile_layer(r->manifest, kind);
    if (!hash)
        return true;
    struct string text = {0};
    bool ok = string_append(&text, "{\"\":", 4, r->error) &&
              file_read(blob_path(r, hash).text, LAYER_LIMIT, &text, r->error) &&
              string_append(&text, "}", 1, r->error);
    json_object *holder = ok ? json_parse_object(text.items, text.count, kind, r->error) : NULL;
    json_object *value = json_member(holder, "");
    ok = ok && (json_object_is_type(value, type)
                    ? json_add(r->modelfile, kind, json_object_get(value), r->error)
                    : FAIL(r->error, SL_ERROR_FORMAT, "its %s layer is damaged; " REPAIR, kind));
    json_object_put(holder);
    free(text.items);
    return ok;
}

/* Only the renderer is read from the config blob, and a model still runs if that blob is missing. */
static bool read_renderer(const struct modelfile_reader *r)
{
    const char *hash = hash_of(json_member(r->manifest, "config"));
    json_object *config = hash ? modelfile_json(blob_path(r, hash).text, &(sl_error){0}) : NULL;
    const char *name = json_string(config, "renderer");
    bool ok = !name || !*name || json_add(r->modelfile, "renderer", json_object_new_string(name), r->error);
    json_object_put(config);
    return ok;
}

static bool check_messages(const struct modelfile_reader *r)
{
    const json_object *messages = json_member(r->modelfile, "messages");
    for (size_t i = 0; i < json_length(messages); i++) {
        const json_object *message = json_object_array_get_idx(messages, i);
        const char *role = json_string(message, "role");
        if (!role || !json_string(message, "content") ||
            (strcmp(role, "system") != 0 && strcmp(role, "user") != 0 && strcmp(role, "assistant") != 0))
            return FAIL(r->error, SL_ERROR_FORMAT, "its messages layer is damaged; " REPAIR);
    }
    return true;
}

/* Parameters that Ollama has dropped, such as mirostat and tfs_z, are ignored here as they are there. */
static bool check_support(const struct modelfile_reader *r)
{
    json_object *typical_p = json_member(json_member(r->modelfile, "params"), "typical_p");
    const char *unsupported = NULL;
    if (modelfile_layer(r->manifest, "adapter"))
        unsupported = "an ADAPTER";
    else if (typical_p && json_object_get_double(typical_p) < 1)
        unsupported = "the PARAMETER typical_p";
    return !unsupported ||
           FAIL(r->error, SL_ERROR_UNSUPPORTED,
                "its Modelfile has %s, which is not supported; to run the weights without the "
                "Modelfile, name %s",
                unsupported, r->weights);
}

json_object *modelfile_read(const char *manifest, const char *weights, sl_error *error)
{
    struct modelfile_reader r = {.weights = weights,
                                 .manifest = modelfile_json(manifest, error),
                                 .modelfile = json_object_new_object(),
                                 .error = error};
    bool ok = r.manifest && (r.modelfile || FAIL_MEMORY(error)) &&
              read_text_layer(&r, "prompt", "template") && /* older releases call the template "prompt" */
              read_text_layer(&r, "template", "template") && read_text_layer(&r, "system", "system") &&
              read_json_layer(&r, "params", json_type_object) &&
              read_json_layer(&r, "messages", json_type_array) && read_renderer(&r) && check_messages(&r) &&
              check_support(&r);
    json_object_put(r.manifest);
    if (ok)
        return r.modelfile;
    json_object_put(r.modelfile);
    return NULL;
}
