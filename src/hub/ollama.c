/* Ollama's store. A manifest lists a model's layers, one of which is a GGUF file that is named by its hash:
 *
 *     manifests/HOST/NAMESPACE/MODEL/TAG     or the same under manifests-v2
 *     blobs/sha256-HASH */
#include "base/arith.h"
#include "base/file.h"
#include "base/json.h"
#include "hub/reply.h"
#include "hub/search.h"

#include <stdlib.h>
#include <string.h>

enum part { HOST, NAMESPACE, MODEL, TAG, PARTS };
enum { MANIFEST_LIMIT = MIB };

/* As `ollama list` shows it. */
static struct path_text name_of(const char *const parts[PARTS])
{
    if (strcmp(parts[HOST], "registry.ollama.ai") != 0 && strcmp(parts[HOST], "ollama.com") != 0)
        return search_path("%s/%s/%s:%s", parts[HOST], parts[NAMESPACE], parts[MODEL], parts[TAG]);
    if (strcmp(parts[NAMESPACE], "library") != 0)
        return search_path("%s/%s:%s", parts[NAMESPACE], parts[MODEL], parts[TAG]);
    return search_path("%s:%s", parts[MODEL], parts[TAG]);
}

/* The hash of the weights, or NULL. */
static const char *find_weights(const json_object *manifest)
{
    static const char algorithm[] = "sha256:";
    const json_object *layers = json_member(manifest, "layers");
    for (size_t i = 0; i < json_length(layers); i++) {
        const json_object *layer = json_object_array_get_idx(layers, i);
        const char *type = json_string(layer, "mediaType"), *digest = json_string(layer, "digest");
        if (type && digest && strcmp(type, "application/vnd.ollama.image.model") == 0 &&
            strncmp(digest, algorithm, strlen(algorithm)) == 0 &&
            reply_is_hash(digest + strlen(algorithm), SHA256_DIGITS))
            return digest + strlen(algorithm);
    }
    return NULL;
}

static void add_manifest(struct search *search, const char *root, const char *path,
                         const char *const parts[PARTS])
{
    sl_error ignored;
    struct string text = {0};
    json_object *manifest = file_read(path, MANIFEST_LIMIT, &text, &ignored)
                                ? json_parse_object(text.items, text.count, path, &ignored)
                                : NULL;
    const char *hash = find_weights(manifest);
    search_add(search, name_of(parts).text, hash ? search_path("%s/blobs/sha256-%s", root, hash).text : path,
               hash       ? NULL
               : manifest ? "its manifest names no GGUF file, as for a cloud model; pull another tag"
                          : "its manifest cannot be read; pull it again with Ollama");
    json_object_put(manifest);
    free(text.items);
}

static void visit(struct search *search, const char *root, const char *folder, const char *parts[PARTS],
                  enum part part)
{
    struct names entries = search_entries(search, folder);
    for (size_t i = 0; i < entries.count; i++) {
        struct path_text path = search_path("%s/%s", folder, entries.items[i]);
        parts[part] = entries.items[i];
        if (part == TAG)
            add_manifest(search, root, path.text, parts);
        else
            visit(search, root, path.text, parts, part + 1);
    }
    names_free(&entries);
}

void search_ollama(struct search *search, const char *root)
{
    const char *parts[PARTS];
    visit(search, root, search_path("%s/manifests-v2", root).text, parts, HOST);
    visit(search, root, search_path("%s/manifests", root).text, parts, HOST);
}
