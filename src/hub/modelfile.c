#include "hub/modelfile.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/path.h"
#include "hub/reply.h"

#include <stdlib.h>
#include <string.h>

enum { LAYER_LIMIT = MIB };

#define REPAIR "pull or create the model again with Ollama"

json_object *modelfile_manifest(const char *path, sl_error *error)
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
    bool sound = digest && strncmp(digest, algorithm, strlen(algorithm)) == 0 &&
                 reply_is_hash(digest + strlen(algorithm), SHA256_DIGITS);
    return sound ? digest + strlen(algorithm) : NULL;
}

const char *modelfile_layer(const json_object *manifest, const char *kind)
{
    static const char family[] = "application/vnd.ollama.image.";
    const json_object *layers = json_member(manifest, "layers");
    for (size_t i = 0; i < json_length(layers); i++) {
        const json_object *layer = json_object_array_get_idx(layers, i);
        const char *type = json_string(layer, "mediaType");
        if (type && strncmp(type, family, strlen(family)) == 0 && strcmp(type + strlen(family), kind) == 0)
            return hash_of(layer);
    }
    return NULL;
}

struct reading {
    const char *weights;
    json_object *manifest, *modelfile;
    sl_error *error;
};

static bool read_blob(const struct reading *r, const char *hash, struct string *out, sl_error *error)
{
    int folder_length = (int)(path_name(r->weights) - r->weights);
    char *path = string_format(error, "%.*ssha256-%s", folder_length, r->weights, hash);
    bool ok = path && file_read(path, LAYER_LIMIT, out, error);
    free(path);
    return ok;
}

static bool take_text(const struct reading *r, const char *kind, const char *key)
{
    const char *hash = modelfile_layer(r->manifest, kind);
    struct string text = {0};
    bool ok = !hash || (read_blob(r, hash, &text, r->error) &&
                        json_add(r->modelfile, key, json_object_new_string_len(text.items, (int)text.count),
                                 r->error));
    free(text.items);
    return ok;
}

/* The layer is parsed as the member of an object, since it may be a list. */
static bool take_json(const struct reading *r, const char *kind, json_type type)
{
    const char *hash = modelfile_layer(r->manifest, kind);
    if (!hash)
        return true;
    struct string text = {0};
    bool ok = string_append(&text, "{\"\":", 4, r->error) && read_blob(r, hash, &text, r->error) &&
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

/* The config is otherwise only a description, so a model whose config is lost still runs. */
static bool take_renderer(const struct reading *r)
{
    sl_error ignored;
    const char *hash = hash_of(json_member(r->manifest, "config"));
    struct string text = {0};
    json_object *config = hash && read_blob(r, hash, &text, &ignored)
                              ? json_parse_object(text.items, text.count, hash, &ignored)
                              : NULL;
    const char *name = json_string(config, "renderer");
    bool ok = !name || !*name || json_add(r->modelfile, "renderer", json_object_new_string(name), r->error);
    json_object_put(config);
    free(text.items);
    return ok;
}

static bool check_messages(const struct reading *r)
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

/* Ollama itself passes over parameters that it no longer has, such as mirostat and tfs_z. */
static bool check_support(const struct reading *r)
{
    json_object *typical_p = json_member(json_member(r->modelfile, "params"), "typical_p");
    const char *lacking = modelfile_layer(r->manifest, "adapter")              ? "an ADAPTER"
                          : typical_p && json_object_get_double(typical_p) < 1 ? "the PARAMETER typical_p"
                                                                               : NULL;
    return !lacking || FAIL(r->error, SL_ERROR_UNSUPPORTED,
                            "its Modelfile has %s, which is not supported; to run the weights without the "
                            "Modelfile, name %s",
                            lacking, r->weights);
}

json_object *modelfile_read(const char *manifest, const char *weights, sl_error *error)
{
    struct reading r = {weights, modelfile_manifest(manifest, error), json_object_new_object(), error};
    bool ok = r.manifest && (r.modelfile || FAIL_MEMORY(error)) &&
              take_text(&r, "prompt", "template") && /* as older releases call it */
              take_text(&r, "template", "template") && take_text(&r, "system", "system") &&
              take_json(&r, "params", json_type_object) && take_json(&r, "messages", json_type_array) &&
              take_renderer(&r) && check_messages(&r) && check_support(&r);
    json_object_put(r.manifest);
    if (ok)
        return r.modelfile;
    json_object_put(r.modelfile);
    return NULL;
}
