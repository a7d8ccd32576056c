#include "hub/local.h"

#include "base/arith.h"
#include "base/shards.h"
#include "hub/environment.h"
#include "hub/hf_cache.h"
#include "hub/modelfile.h"
#include "hub/selection.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* A search of one program's folders. Whatever cannot be read is skipped, since most machines lack most of
 * these folders. Only running out of memory fails a search, and that is checked once, at the end. */
struct model_search {
    const char *source;
    const char *prefix; /* goes before each name */
    struct local_models *models;
    const sl_observer *observer;
    bool superseded; /* an older snapshot is being searched: skip a model whose name is taken */
    bool out_of_memory;
    sl_error error; /* the latest failure */
};

/* Returns `ok`. If that is false, it records whether the cause was a lack of memory. */
static bool check(struct model_search *search, bool ok)
{
    if (!ok && search->error.status == SL_ERROR_MEMORY)
        search->out_of_memory = true;
    return ok;
}

static struct names list_folder(struct model_search *search, const char *folder)
{
    struct names entries = {0};
    check(search, search->out_of_memory || path_list(folder, &entries, &search->error));
    return entries;
}

static bool is_taken(const struct local_models *models, const char *name)
{
    for (size_t i = 0; i < models->count; i++)
        if (strcmp(models->items[i].name, name) == 0)
            return true;
    return false;
}

/* A name belongs to the first model that has it. A later model is listed under its path, unless that path is
 * already listed. The strings are copied, but for `problem`. */
static void add_model(struct model_search *search, const char *name, const char *path, const char *manifest,
                      const char *problem)
{
    struct local_models *models = search->models;
    struct path_text prefixed = path_format("%s%s", search->prefix, name);
    bool by_path = !*prefixed.text || is_taken(models, prefixed.text);
    for (size_t i = 0; by_path && i < models->count; i++)
        if (search->superseded || strcmp(models->items[i].path, path) == 0)
            return;
    struct local_model model = {.source = search->source,
                                .name = strdup(by_path ? path : prefixed.text),
                                .path = strdup(path),
                                .manifest = manifest ? strdup(manifest) : NULL,
                                .problem = problem};
    if (model.name && model.path && (model.manifest || !manifest) &&
        ARRAY_PUSH(models, model, &search->error))
        return;
    local_model_free(&model);
    search->out_of_memory = true;
}

/* Hugging Face caches */

#define CACHED "models--"

/* Adds those of a repository's GGUF models that are in `folder`, as repo:QUANT. `files` should list the whole
 * repository, because the QUANT that selects a model depends on the others. */
static void add_quants(struct model_search *search, const char *repo, const char *folder,
                       const struct names *files)
{
    struct names models = {0};
    check(search, selection_gguf_models(files, &models, &search->error));
    for (size_t i = 0; i < models.count; i++) {
        struct path_text path = path_format("%s/%s", folder, models.items[i]);
        if (file_exists(path.text))
            add_model(search, path_format("%s:%s", repo, selection_label(&models, models.items[i]).text).text,
                      path.text, NULL, NULL);
    }
    names_free(&models);
}

static void add_snapshot(struct model_search *search, const char *repo, const struct hf_cache *cache)
{
    struct names files = {0}, entries = list_folder(search, cache->snapshot.text);
    bool recorded;
    if (check(search, hf_cache_list(cache, &files, &recorded, &search->error))) {
        if (selection_is_checkpoint(&entries))
            add_model(search, repo, cache->snapshot.text, NULL, NULL);
        add_quants(search, repo, cache->snapshot.text, &files);
    }
    names_free(&entries);
    names_free(&files);
}

/* `entry` is the name of a repository's folder in the cache: models--org--repo. */
static void add_cached(struct model_search *search, const char *root, const char *entry)
{
    const char *org = entry + strlen(CACHED), *split = strstr(org, "--");
    if (!split)
        return;
    struct path_text repo = path_format("%.*s/%s", (int)(split - org), org, split + 2);
    struct hf_cache cache;
    hf_cache_open(&cache, root, repo.text);
    for (size_t age = 0; age < cache.history_count; age++) {
        search->superseded = age > 0;
        hf_cache_use_snapshot(&cache, cache.history[age]);
        add_snapshot(search, repo.text, &cache);
    }
    search->superseded = false;
}

static void search_hugging_face(struct model_search *search)
{
    struct hf_environment environment;
    struct names entries = {0};
    if (environment_read(&environment, &search->error))
        entries = list_folder(search, environment.cache.text);
    for (size_t i = 0; i < entries.count; i++)
        if (text_starts_with(entries.items[i], CACHED))
            add_cached(search, environment.cache.text, entries.items[i]);
    names_free(&entries);
}

/* Plain folders */

struct folder_walk {
    size_t top_length;    /* the length of the top folder's path, with its slash */
    bool as_repositories; /* name GGUF models as folder:QUANT, and not by their paths from the top */
};

static void walk_folder(struct model_search *search, struct folder_walk walk, const char *folder, int depth)
{
    enum { DEPTH_LIMIT = 4 }; /* this also ends a loop of symbolic links */
    struct names entries = list_folder(search, folder);
    const char *name = depth ? folder + walk.top_length : path_name(folder);
    bool repository = walk.as_repositories && depth;
    if (selection_is_checkpoint(&entries))
        add_model(search, name, folder, NULL, NULL);
    if (repository)
        add_quants(search, name, folder, &entries);
    for (size_t i = 0; i < entries.count; i++) {
        struct path_text path = path_join(folder, entries.items[i]);
        if (!file_is_folder(path.text)) {
            const char *file = path.text + walk.top_length;
            if (!repository && shards_starts_gguf(entries.items[i]))
                add_model(search, path_format("%.*s", (int)shards_parse(file).stem_length, file).text,
                          path.text, NULL, NULL);
        } else if (text_starts_with(entries.items[i], CACHED)) {
            add_cached(search, folder, entries.items[i]);
        } else if (depth < DEPTH_LIMIT) {
            walk_folder(search, walk, path.text, depth + 1);
        }
    }
    names_free(&entries);
}

/* Adds the GGUF models and checkpoints in and below a folder. */
static void search_folder(struct model_search *search, const char *folder, bool as_repositories)
{
    int length = (int)strlen(folder);
    while (length > 1 && folder[length - 1] == '/')
        length--;
    struct path_text top = path_format("%.*s", length, folder);
    struct folder_walk walk = {path_ends_with(top.text, "/") ? length : length + 1, as_repositories};
    walk_folder(search, walk, top.text, 0);
}

static void search_model_dirs(struct model_search *search)
{
    const char *rest = environment_variable("SLUICE_MODEL_DIRS", NULL);
    while (rest && *rest) {
        size_t length = strcspn(rest, ":");
        struct path_text folder = environment_expand(path_format("%.*s", (int)length, rest).text);
        if (file_is_folder(folder.text))
            search_folder(search, folder.text, false);
        else if (length)
            observer_notice(search->observer, "%.*s, in SLUICE_MODEL_DIRS, is not a folder", (int)length,
                            rest);
        rest += length + strspn(rest + length, ":");
    }
}

static struct path_text lm_studio_home(void)
{
    const char *given = environment_variable("LMSTUDIO_HOME", NULL);
    if (given)
        return environment_expand(given);
    struct path_text home = environment_expand("~/.cache/lm-studio");
    struct string pointer = {0};
    if (file_read(environment_expand("~/.lmstudio-home-pointer").text, PATH_MAX, &pointer, &(sl_error){0}))
        home = path_format("%.*s", (int)strcspn(pointer.items, "\r\n"), pointer.items);
    else if (!file_is_folder(home.text))
        home = environment_expand("~/.lmstudio");
    free(pointer.items);
    return home;
}

static void search_lm_studio(struct model_search *search)
{
    struct path_text home = lm_studio_home();
    if (!file_is_folder(home.text))
        return;
    json_object *settings = json_read_object(path_format("%s/settings.json", home.text).text, &(sl_error){0});
    const char *moved = json_string(settings, "downloadsFolder");
    search_folder(search,
                  (moved && *moved ? environment_expand(moved) : path_format("%s/models", home.text)).text,
                  true);
    json_object_put(settings);
}

/* Older releases of llama.cpp keep files named org_repo_file.gguf. Newer ones share the Hugging Face cache,
 * or keep a cache of the same layout in LLAMA_CACHE. */
static void search_llama_cpp(struct model_search *search)
{
    const char *given = environment_variable("LLAMA_CACHE", NULL);
    const char *caches = environment_variable("XDG_CACHE_HOME", NULL);
    if (given) {
        search_folder(search, environment_expand(given).text, false);
        return;
    }
    search_folder(search,
                  environment_expand(path_format("%s/llama.cpp", caches ? caches : "~/.cache").text).text,
                  false);
    search_folder(search, environment_expand("~/Library/Caches/llama.cpp").text, false);
}

/* Ollama's store. A manifest lists a model's layers, one of which is a GGUF file that is named by its hash:
 *
 *     manifests/HOST/NAMESPACE/MODEL/TAG     or the same under manifests-v2
 *     blobs/sha256-HASH */

enum manifest_part { HOST, NAMESPACE, MODEL, TAG, PARTS };

/* Returns the name that `ollama list` shows. */
static struct path_text ollama_name(const char *const parts[PARTS])
{
    if (strcmp(parts[HOST], "registry.ollama.ai") != 0 && strcmp(parts[HOST], "ollama.com") != 0)
        return path_format("%s/%s/%s:%s", parts[HOST], parts[NAMESPACE], parts[MODEL], parts[TAG]);
    if (strcmp(parts[NAMESPACE], "library") != 0)
        return path_format("%s/%s:%s", parts[NAMESPACE], parts[MODEL], parts[TAG]);
    return path_format("%s:%s", parts[MODEL], parts[TAG]);
}

static void add_manifest(struct model_search *search, const char *root, const char *path, const char *name)
{
    json_object *manifest = modelfile_json(path, &search->error);
    const char *hash = modelfile_layer(manifest, "model");
    if (hash)
        add_model(search, name, path_format("%s/blobs/sha256-%s", root, hash).text, path, NULL);
    else
        add_model(search, name, path, path,
                  manifest ? "its manifest names no GGUF file, as for a cloud model; pull another tag"
                           : "its manifest cannot be read; pull it again with Ollama");
    json_object_put(manifest);
}

static void walk_manifests(struct model_search *search, const char *root, const char *folder,
                           const char *parts[PARTS], enum manifest_part part)
{
    struct names entries = list_folder(search, folder);
    for (size_t i = 0; i < entries.count; i++) {
        struct path_text path = path_format("%s/%s", folder, entries.items[i]);
        parts[part] = entries.items[i];
        if (part == TAG)
            add_manifest(search, root, path.text, ollama_name(parts).text);
        else
            walk_manifests(search, root, path.text, parts, part + 1);
    }
    names_free(&entries);
}

static void search_ollama_store(struct model_search *search, const char *root)
{
    const char *parts[PARTS];
    walk_manifests(search, root, path_format("%s/manifests-v2", root).text, parts, HOST);
    walk_manifests(search, root, path_format("%s/manifests", root).text, parts, HOST);
}

static void search_ollama(struct model_search *search)
{
    const char *given = environment_variable("OLLAMA_MODELS", NULL);
    search_ollama_store(search, environment_expand(given ? given : "~/.ollama/models").text);
    if (!given) /* on Linux, Ollama's installer makes a service with a home of its own */
        search_ollama_store(search, "/usr/share/ollama/.ollama/models");
}

/* Listing and finding */

static const struct search_place {
    const char *source, *prefix;
    void (*search)(struct model_search *);
    const char *default_tag; /* a suffix that a name may leave out */
} places[] = {
    {"folder", "", search_model_dirs, ""},
    {"huggingface", "", search_hugging_face, ""},
    {"lmstudio", "lmstudio:", search_lm_studio, ""},
    {"ollama", "ollama:", search_ollama, ":latest"},
    {"llama.cpp", "llama.cpp:", search_llama_cpp, ""},
};

static bool run_search(const struct search_place *place, struct local_models *out,
                       const sl_observer *observer, sl_error *error)
{
    struct model_search search = {
        .source = place->source, .prefix = place->prefix, .models = out, .observer = observer};
    place->search(&search);
    return !search.out_of_memory || FAIL_MEMORY(error);
}

bool local_list(struct local_models *out, const sl_observer *observer, sl_error *error)
{
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (!run_search(&places[i], out, observer, error))
            return false;
    return true;
}

void local_model_free(struct local_model *model)
{
    free(model->name);
    free(model->path);
    free(model->manifest);
}

bool local_is_named_by_path(const struct local_model *model)
{
    return strcmp(model->name, model->path) == 0;
}

void local_free(struct local_models *models)
{
    for (size_t i = 0; i < models->count; i++)
        local_model_free(&models->items[i]);
    free(models->items);
}

/* A name with no program's prefix is looked for in SLUICE_MODEL_DIRS. */
static const struct search_place *place_of(const char *name)
{
    for (const struct search_place *place = places; place < places + COUNT_OF(places); place++)
        if (*place->prefix && text_starts_with(name, place->prefix))
            return place;
    return places;
}

static bool is_named(const struct local_model *model, const char *name, const char *default_tag)
{
    size_t length = strlen(name);
    return !local_is_named_by_path(model) && strncmp(model->name, name, length) == 0 &&
           (!model->name[length] || strcmp(model->name + length, default_tag) == 0);
}

/* Leaves *out zeroed if the place has no such model. */
static bool find_named(const struct search_place *place, const char *name, struct local_model *out,
                       sl_error *error)
{
    struct local_models models = {0};
    bool ok = run_search(place, &models, NULL, error);
    for (size_t i = 0; ok && !out->name && i < models.count; i++) {
        if (is_named(&models.items[i], name, place->default_tag)) {
            *out = models.items[i];
            models.items[i] = (struct local_model){0};
        }
    }
    local_free(&models);
    return ok;
}

bool local_find(const char *name, char **path, sl_error *error)
{
    const struct search_place *place = place_of(name);
    struct local_model model = {0};
    bool ok = find_named(place, name, &model, error);
    *path = NULL;
    if (model.problem) {
        ok = FAIL(error, SL_ERROR_UNSUPPORTED, "%.700s: %s", name, model.problem);
    } else if (model.name) {
        *path = model.path;
        model.path = NULL;
    } else if (ok && *place->prefix) {
        ok = FAIL(error, SL_ERROR_NOT_FOUND, "%.700s is not on this machine; 'sluice models' lists what is",
                  name);
    }
    local_model_free(&model);
    return ok;
}

bool local_find_ollama(const char *name, struct local_model *out, sl_error *error)
{
    const struct search_place *place = place_of(name);
    return place->search != search_ollama || find_named(place, name, out, error);
}
