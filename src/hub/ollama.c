/* Ollama's store. A manifest lists a model's layers, one of which is a GGUF file that is named by its hash:
 *
 *     manifests/HOST/NAMESPACE/MODEL/TAG     or the same under manifests-v2
 *     blobs/sha256-HASH */
#include "hub/modelfile.h"
#include "hub/search.h"

#include <string.h>

enum part { HOST, NAMESPACE, MODEL, TAG, PARTS };

/* As `ollama list` shows it. */
static struct path_text name_of(const char *const parts[PARTS])
{
    if (strcmp(parts[HOST], "registry.ollama.ai") != 0 && strcmp(parts[HOST], "ollama.com") != 0)
        return search_path("%s/%s/%s:%s", parts[HOST], parts[NAMESPACE], parts[MODEL], parts[TAG]);
    if (strcmp(parts[NAMESPACE], "library") != 0)
        return search_path("%s/%s:%s", parts[NAMESPACE], parts[MODEL], parts[TAG]);
    return search_path("%s:%s", parts[MODEL], parts[TAG]);
}

static void add_manifest(struct search *search, const char *root, const char *path,
                         const char *const parts[PARTS])
{
    json_object *manifest = modelfile_manifest(path, &(sl_error){0});
    const char *hash = modelfile_layer(manifest, "model");
    const char *problem = hash ? NULL
                          : manifest
                              ? "its manifest names no GGUF file, as for a cloud model; pull another tag"
                              : "its manifest cannot be read; pull it again with Ollama";
    struct find *find = search_add(search, name_of(parts).text,
                                   hash ? search_path("%s/blobs/sha256-%s", root, hash).text : path, problem);
    if (find && !(find->manifest = string_format(search->error, "%s", path)))
        search->failed = true;
    json_object_put(manifest);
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
