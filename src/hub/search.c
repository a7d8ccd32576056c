#include "hub/search.h"

#include "base/file.h"
#include "base/shards.h"
#include "hub/cache.h"
#include "hub/choice.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CACHED "models--"

/* Also what ends a loop of links. */
enum { DEPTH_LIMIT = 4 };

struct path_text search_path(const char *format, ...)
{
    struct path_text path;
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(path.text, sizeof path.text, format, arguments) >= (int)sizeof path.text)
        path.text[0] = '\0';
    va_end(arguments);
    return path;
}

static void note(struct search *search, bool ok, const sl_error *error)
{
    if (!ok && error->status == SL_ERROR_MEMORY) {
        *search->error = *error;
        search->failed = true;
    }
}

struct names search_entries(struct search *search, const char *folder)
{
    sl_error error;
    struct names entries = {0};
    note(search, search->failed || path_list(folder, &entries, &error), &error);
    return entries;
}

static bool is_taken(const struct finds *finds, const char *name)
{
    for (size_t i = 0; i < finds->count; i++)
        if (strcmp(finds->items[i].name, name) == 0)
            return true;
    return false;
}

/* A name belongs to the first model that has it. Another goes by its path, unless it is that model again. */
struct find *search_add(struct search *search, const char *name, const char *path, const char *problem)
{
    struct finds *finds = search->finds;
    struct path_text prefixed = search_path("%s%s", search->prefix, name);
    name = *prefixed.text && !is_taken(finds, prefixed.text) ? prefixed.text : path;
    for (size_t i = 0; name == path && i < finds->count; i++)
        if (search->superseded || strcmp(finds->items[i].path, path) == 0)
            return NULL;
    struct find find = {search->source, string_format(search->error, "%s", name),
                        string_format(search->error, "%s", path), .problem = problem};
    if (find.name && find.path && ARRAY_PUSH(finds, find, search->error))
        return &finds->items[finds->count - 1];
    find_free(&find);
    search->failed = true;
    return NULL;
}

/* Adds the GGUF models among `files` that are in `folder`. Their names depend on all the others too. */
static void add_quants(struct search *search, const char *repo, const char *folder, const struct names *files)
{
    sl_error error;
    struct names models = {0};
    note(search, choice_gguf_models(files, &models, &error), &error);
    for (size_t i = 0; i < models.count; i++) {
        struct path_text path = search_path("%s/%s", folder, models.items[i]);
        if (file_exists(path.text))
            search_add(search, search_path("%s:%s", repo, choice_quant(&models, models.items[i]).text).text,
                       path.text, NULL);
    }
    names_free(&models);
}

static bool holds_checkpoint(struct search *search, const char *folder)
{
    struct names entries = search_entries(search, folder);
    bool holds = choice_is_checkpoint(&entries);
    names_free(&entries);
    return holds;
}

static void add_snapshot(struct search *search, const char *repo, struct cache *cache, size_t age)
{
    sl_error error;
    struct names files = {0};
    bool recorded, ok = cache_turn_back(cache, age, &error) && cache_list(cache, &files, &recorded, &error);
    note(search, ok, &error);
    search->superseded = age > 0;
    if (ok) {
        if (holds_checkpoint(search, cache->snapshot))
            search_add(search, repo, cache->snapshot, NULL);
        add_quants(search, repo, cache->snapshot, &files);
    }
    search->superseded = false;
    names_free(&files);
}

/* `entry` is a name in the cache, which for a model is models--org--repo. */
static void add_cached(struct search *search, const char *root, const char *entry)
{
    const char *org = entry + strlen(CACHED), *split = strstr(org, "--");
    if (!split)
        return;
    struct path_text repo = search_path("%.*s/%s", (int)(split - org), org, split + 2);
    sl_error error;
    struct cache cache = {0};
    note(search, cache_open(&cache, root, repo.text, &error), &error);
    for (size_t age = 0; age < cache.history.count; age++)
        add_snapshot(search, repo.text, &cache, age);
    cache_close(&cache);
}

static bool is_cached(const char *entry)
{
    return strncmp(entry, CACHED, strlen(CACHED)) == 0;
}

void search_cache(struct search *search, const char *root)
{
    struct names entries = search_entries(search, root);
    for (size_t i = 0; i < entries.count; i++)
        if (is_cached(entries.items[i]))
            add_cached(search, root, entries.items[i]);
    names_free(&entries);
}

struct walk {
    struct search *search;
    size_t skipped; /* the length of the top folder's path, with its slash */
    bool as_repositories;
};

static void visit(const struct walk *walk, const char *folder, int depth)
{
    struct search *search = walk->search;
    struct names entries = search_entries(search, folder);
    const char *name = depth ? folder + walk->skipped : path_name(folder);
    bool repository = walk->as_repositories && depth;
    if (choice_is_checkpoint(&entries))
        search_add(search, name, folder, NULL);
    if (repository)
        add_quants(search, name, folder, &entries);
    for (size_t i = 0; i < entries.count; i++) {
        char *path = path_join(folder, entries.items[i], search->error);
        if (!path) {
            search->failed = true;
        } else if (!file_is_folder(path)) {
            const char *file = path + walk->skipped;
            if (!repository && shards_starts_gguf(entries.items[i]))
                search_add(search, search_path("%.*s", (int)shards_parse(file).stem_length, file).text, path,
                           NULL);
        } else if (is_cached(entries.items[i])) {
            add_cached(search, folder, entries.items[i]);
        } else if (depth < DEPTH_LIMIT) {
            visit(walk, path, depth + 1);
        }
        free(path);
    }
    names_free(&entries);
}

void search_folder(struct search *search, const char *folder, bool as_repositories)
{
    int length = (int)strlen(folder);
    while (length > 1 && folder[length - 1] == '/')
        length--;
    struct path_text top = search_path("%.*s", length, folder);
    visit(&(struct walk){search, length + !path_ends_with(top.text, "/"), as_repositories}, top.text, 0);
}
