#include "hub/local.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/json/json.h"
#include "base/observer.h"
#include "hub/environment.h"
#include "hub/search.h"

#include <stdlib.h>
#include <string.h>

/* With a leading tilde expanded. Without a home, such a path is that of nothing. */
static struct path_text expanded(const char *path)
{
    const char *home = environment_variable("HOME", NULL);
    if (strncmp(path, "~/", 2) != 0)
        return search_path("%s", path);
    return home ? search_path("%s/%s", home, path + 2) : (struct path_text){""};
}

static void search_own_folders(struct search *search)
{
    const char *rest = environment_variable("SLUICE_MODEL_DIRS", NULL);
    for (size_t length; rest && *rest; rest += length + (rest[length] == ':')) {
        length = strcspn(rest, ":");
        struct path_text folder = expanded(search_path("%.*s", (int)length, rest).text);
        if (file_is_folder(folder.text))
            search_folder(search, folder.text, false);
        else if (length)
            observer_notice(search->observer, "%.*s, in SLUICE_MODEL_DIRS, is not a folder", (int)length,
                            rest);
    }
}

static void search_hugging_face(struct search *search)
{
    struct environment environment = {0};
    if (environment_read(&environment, &(sl_error){0}))
        search_cache(search, environment.cache);
    environment_free(&environment);
}

static struct path_text lm_studio_home(void)
{
    const char *given = environment_variable("LMSTUDIO_HOME", NULL);
    if (given)
        return expanded(given);
    struct path_text home = expanded("~/.cache/lm-studio");
    struct string pointer = {0};
    if (file_read(expanded("~/.lmstudio-home-pointer").text, PATH_MAX, &pointer, &(sl_error){0}))
        home = search_path("%.*s", (int)strcspn(pointer.items, "\r\n"), pointer.items);
    else if (!file_is_folder(home.text))
        home = expanded("~/.lmstudio");
    free(pointer.items);
    return home;
}

static void search_lm_studio(struct search *search)
{
    struct path_text home = lm_studio_home();
    if (!file_is_folder(home.text))
        return;
    json_object *settings = json_read_object(search_path("%s/settings.json", home.text).text, &(sl_error){0});
    const char *moved = json_string(settings, "downloadsFolder");
    search_folder(search, (moved && *moved ? expanded(moved) : search_path("%s/models", home.text)).text,
                  true);
    json_object_put(settings);
}

/* On Linux its installer makes a service, with a home of its own. */
static void search_ollama_stores(struct search *search)
{
    const char *given = environment_variable("OLLAMA_MODELS", NULL);
    search_ollama(search, expanded(given ? given : "~/.ollama/models").text);
    if (!given)
        search_ollama(search, "/usr/share/ollama/.ollama/models");
}

/* Older releases keep files named org_repo_file.gguf. Newer ones share the Hugging Face cache, or with
 * LLAMA_CACHE keep another like it. */
static void search_llama_cpp(struct search *search)
{
    const char *given = environment_variable("LLAMA_CACHE", NULL);
    const char *caches = environment_variable("XDG_CACHE_HOME", NULL);
    if (given) {
        search_folder(search, expanded(given).text, false);
        return;
    }
    search_folder(search, expanded(search_path("%s/llama.cpp", caches ? caches : "~/.cache").text).text,
                  false);
    search_folder(search, expanded("~/Library/Caches/llama.cpp").text, false);
}

static const struct place {
    const char *source, *prefix;
    void (*search)(struct search *);
    const char *usual_tag; /* that a name may leave out */
} places[] = {
    {"folder", "", search_own_folders, ""},
    {"huggingface", "", search_hugging_face, ""},
    {"lmstudio", "lmstudio:", search_lm_studio, ""},
    {"ollama", "ollama:", search_ollama_stores, ":latest"},
    {"llama.cpp", "llama.cpp:", search_llama_cpp, ""},
};

static bool search_place(const struct place *place, struct finds *out, const sl_observer *observer,
                         sl_error *error)
{
    struct search search = {place->source, place->prefix, out, observer, .error = error};
    place->search(&search);
    return !search.failed;
}

bool local_list(struct finds *out, const sl_observer *observer, sl_error *error)
{
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (!search_place(&places[i], out, observer, error))
            return false;
    return true;
}

void find_free(struct find *find)
{
    free(find->name);
    free(find->path);
    free(find->manifest);
}

bool find_goes_by_path(const struct find *find)
{
    return strcmp(find->name, find->path) == 0;
}

void local_free(struct finds *finds)
{
    for (size_t i = 0; i < finds->count; i++)
        find_free(&finds->items[i]);
    free(finds->items);
}

static const struct place *kv_slot_of(const char *name)
{
    for (const struct place *place = places; place < places + COUNT_OF(places); place++)
        if (*place->prefix && strncmp(name, place->prefix, strlen(place->prefix)) == 0)
            return place;
    return places;
}

static bool is_named(const struct find *find, const char *name, const char *usual_tag)
{
    size_t length = strlen(name);
    return !find_goes_by_path(find) && strncmp(find->name, name, length) == 0 &&
           (!find->name[length] || strcmp(find->name + length, usual_tag) == 0);
}

/* Leaves a zeroed *out so if the place has no such model. */
static bool find_named(const struct place *place, const char *name, struct find *out, sl_error *error)
{
    struct finds finds = {0};
    bool ok = search_place(place, &finds, NULL, error);
    for (size_t i = 0; ok && !out->name && i < finds.count; i++) {
        if (is_named(&finds.items[i], name, place->usual_tag)) {
            *out = finds.items[i];
            finds.items[i] = (struct find){0};
        }
    }
    local_free(&finds);
    return ok;
}

bool local_find(const char *name, char **path, sl_error *error)
{
    const struct place *place = kv_slot_of(name);
    struct find find = {0};
    bool ok = find_named(place, name, &find, error);
    *path = NULL;
    if (find.problem)
        ok = FAIL(error, SL_ERROR_UNSUPPORTED, "%.700s: %s", name, find.problem);
    else if (find.name)
        ok = (*path = string_format(error, "%s", find.path)) != NULL;
    else if (ok && *place->prefix)
        ok = FAIL(error, SL_ERROR_NOT_FOUND, "%.700s is not on this machine; 'sluice models' lists what is",
                  name);
    find_free(&find);
    return ok;
}

bool local_find_ollama(const char *name, struct find *out, sl_error *error)
{
    const struct place *place = kv_slot_of(name);
    return place->search != search_ollama_stores || find_named(place, name, out, error);
}
