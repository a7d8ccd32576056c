#include "hub/hub.h"

#include "base/shards.h"
#include "hub/choice.h"
#include "hub/download.h"
#include "hub/headers.h"
#include "hub/local.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { PART_LIMIT = 96, PULL_TRIES = 3 };

struct lookup {
    char repo[2 * PART_LIMIT + 2];
    const char *quant; /* or NULL */
    unsigned flags;
    const sl_observer *observer;
    struct environment environment;
    struct cache cache;
    struct headers **headers; /* where to put them, if they will do; or NULL */
};

/* The length of the organisation or repository that the text starts with, or 0. */
static size_t part_length(const char *text)
{
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.");
    return length <= PART_LIMIT && text[0] != '.' && text[0] != '-' ? length : 0;
}

/* False unless the name is org/repo[:QUANT], and does not look like a model file in a folder. */
static bool parse_name(const char *name, struct lookup *lookup)
{
    size_t org = part_length(name);
    size_t repo = org && name[org] == '/' ? part_length(name + org + 1) : 0;
    if (!repo)
        return false;
    const char *rest = name + org + 1 + repo;
    memcpy(lookup->repo, name, rest - name);
    if (strstr(lookup->repo, "--")) /* the cache's separator */
        return false;
    if (!*rest)
        return !path_ends_with(name, ".gguf") && !path_ends_with(name, ".safetensors");
    lookup->quant = rest + 1;
    return rest[0] == ':' && rest[1];
}

static bool has_all(const struct cache *cache, const struct names *files)
{
    for (size_t i = 0; i < files->count; i++)
        if (cache_file_size(cache, files->items[i]) == SIZE_UNKNOWN)
            return false;
    return true;
}

/* NULL unless the snapshot has every file of the model. Whatever is wrong with it, the hub is the remedy. */
static char *find_in_snapshot(const struct lookup *lookup)
{
    const struct cache *cache = &lookup->cache;
    struct names files = {0}, weights = {0};
    struct choice choice = {0};
    sl_error ignored;
    bool recorded = false;
    bool found = cache_list(cache, &files, &recorded, &ignored);

    /* Another program's snapshot may be any part of the repository. Its only GGUF file need not be the
     * repository's only one, and a checkpoint without a tokenizer probably has one on the hub. */
    const char *quant = lookup->quant;
    if (!recorded && !quant &&
        !(choice_is_checkpoint(&files) && (lookup->flags & HUB_MAYBE_HEAD || choice_has_tokenizer(&files))))
        quant = DEFAULT_QUANT;

    found = found && choice_make(lookup->repo, &files, quant, &choice, &ignored) &&
            (!choice.checkpoint || shards_of_checkpoint(cache->snapshot, &files, &weights, &ignored)) &&
            has_all(cache, &choice.files) && has_all(cache, &weights);
    char *path = found ? choice_path(&choice, cache->snapshot, &ignored) : NULL;
    names_free(&files);
    names_free(&weights);
    names_free(&choice.files);
    return path;
}

/* A snapshot has only the files that were asked for while it was main, so the model may be in an earlier one.
 */
static char *find_cached(struct lookup *lookup)
{
    char *path = NULL;
    for (size_t age = 0; !path && age < lookup->cache.history.count; age++)
        if (cache_turn_back(&lookup->cache, age, &(sl_error){0}))
            path = find_in_snapshot(lookup);
    return path;
}

/* refs/main moves last, so that an update that fails leaves the old snapshot in use. */
static char *pull_once(struct lookup *lookup, struct remote *remote, sl_error *error)
{
    struct names listing = {0}, weights = {0};
    struct choice choice = {0};
    bool ok = remote_list(remote, &listing, error) &&
              choice_make(lookup->repo, &listing, lookup->quant, &choice, error) &&
              download_files(remote, &lookup->cache, &listing, &choice.files, lookup->observer, error);
    if (ok && choice.checkpoint)
        ok = shards_of_checkpoint(lookup->cache.snapshot, &listing, &weights, error) &&
             download_files(remote, &lookup->cache, &listing, &weights, lookup->observer, error);
    char *path = ok && cache_publish(&lookup->cache, error)
                     ? choice_path(&choice, lookup->cache.snapshot, error)
                     : NULL;
    names_free(&listing);
    names_free(&weights);
    names_free(&choice.files);
    return path;
}

static char *pull(struct lookup *lookup, sl_error *error)
{
    struct http *http = http_open(&lookup->environment, lookup->observer, error);
    char *path = NULL;
    for (int tries = 0; http && tries < PULL_TRIES; tries++) {
        struct remote remote = {.http = http, .repo = lookup->repo};
        path = pull_once(lookup, &remote, error);
        if (!remote.moved)
            break;
    }
    http_close(http);
    return path;
}

/* Asks whether the snapshot that has the model at `path` is of the hub's newest commit. */
static bool api_request_if_newest(struct lookup *lookup, const char *path, bool *newest, sl_error *error)
{
    const char *in_snapshot = path + strlen(lookup->cache.snapshot);
    struct remote remote = {.http = http_open(&lookup->environment, lookup->observer, error),
                            .repo = lookup->repo};
    bool answered = remote.http && remote_describe(&remote, *in_snapshot ? in_snapshot + 1 : "config.json",
                                                   &(struct remote_file){0}, error);
    *newest = answered && strcmp(remote.commit, lookup->cache.commit) == 0;
    http_close(remote.http);
    return answered || error->status == SL_ERROR_NOT_FOUND;
}

static char *peek(struct lookup *lookup, sl_error *error)
{
    char *cached = lookup->flags & HUB_REFRESH ? find_cached(lookup) : NULL;
    bool newest = false, ok = !cached || api_request_if_newest(lookup, cached, &newest, error);
    if (newest)
        return cached;
    free(cached);
    if (!ok || !(*lookup->headers = headers_open(lookup->repo, lookup->quant, lookup->observer, error)))
        return NULL;
    return string_format(error, "%s", headers_path(*lookup->headers));
}

static char *find_or_pull(struct lookup *lookup, const char *name, sl_error *error)
{
    bool offline = lookup->environment.offline || lookup->flags & HUB_CACHE_ONLY;
    char *path = !(lookup->flags & HUB_REFRESH) || offline ? find_cached(lookup) : NULL;
    if (path)
        return path;
    if (!offline)
        return lookup->headers ? peek(lookup, error) : pull(lookup, error);
    error_set(error, SL_ERROR_NOT_FOUND,
              "%s is neither a local path nor whole in the cache at %s; unset HF_HUB_OFFLINE to download it",
              name, lookup->environment.cache);
    return NULL;
}

static char *resolve(struct lookup *lookup, const char *name, sl_error *error)
{
    struct stat status;
    bool may_be_path = !(lookup->flags & HUB_NO_PATH);
    if (may_be_path && lstat(name, &status) == 0)
        return string_format(error, "%s", name);
    int cause = may_be_path ? errno : ENOENT;

    char *path = NULL;
    bool on_hub = parse_name(name, lookup);
    if (!(on_hub && lookup->flags & HUB_REFRESH) && (!local_find(name, &path, error) || path))
        return path;
    if (!on_hub)
        error_set(
            error, cause == EACCES ? SL_ERROR_IO : SL_ERROR_NOT_FOUND,
            "cannot open %.700s: %s; check the path, or name a model from 'sluice models', or one on the "
            "hub as org/repo[:QUANT]",
            name, strerror(cause));
    else if (environment_read(&lookup->environment, error) &&
             cache_open(&lookup->cache, lookup->environment.cache, lookup->repo, error))
        path = find_or_pull(lookup, name, error);
    cache_close(&lookup->cache);
    environment_free(&lookup->environment);
    return path;
}

char *hub_resolve(const char *name, unsigned flags, const sl_observer *observer, sl_error *error)
{
    return resolve(&(struct lookup){.flags = flags, .observer = observer}, name, error);
}

char *hub_peek(const char *name, unsigned flags, const sl_observer *observer, struct headers **headers,
               sl_error *error)
{
    *headers = NULL;
    return resolve(&(struct lookup){.flags = flags, .observer = observer, .headers = headers}, name, error);
}

bool hub_is_repository(const char *name)
{
    struct stat status;
    return lstat(name, &status) != 0 && parse_name(name, &(struct lookup){0});
}

void hub_retell(sl_error *error, const char *path, const char *name)
{
    if (error->status == SL_ERROR_IO || strcmp(path, name) == 0)
        return;
    for (size_t from = 0; from < strlen(error->message);) {
        sl_error old = *error;
        const char *found = strstr(old.message + from, path);
        if (!found)
            break;
        int before = (int)(found - old.message);
        error_set(error, old.status, "%.*s%s%s", before, old.message, name, found + strlen(path));
        from = (size_t)before + strlen(name);
    }
}

/* A checkpoint's index is not at hand, so all its safetensors files count. */
static uint64_t add_sizes(struct remote *remote, sl_error *error)
{
    struct names listing = {0};
    struct choice choice = {0};
    uint64_t total = 0;
    bool ok =
        remote_list(remote, &listing, error) && choice_make(remote->repo, &listing, NULL, &choice, error);
    for (size_t i = 0; ok && i < listing.count; i++) {
        const char *name = listing.items[i];
        struct remote_file file = {0};
        if (names_contain(&choice.files, name) ||
            (choice.checkpoint && !strchr(name, '/') && path_ends_with(name, ".safetensors")))
            ok = remote_describe(remote, name, &file, error);
        total += file.size;
    }
    names_free(&listing);
    names_free(&choice.files);
    return ok ? total : 0;
}

uint64_t hub_size(const char *repo, const sl_observer *observer)
{
    sl_error ignored;
    struct environment environment = {0};
    bool online = environment_read(&environment, &ignored) && !environment.offline;
    struct http *http = online ? http_open(&environment, observer, &ignored) : NULL;
    uint64_t size = http ? add_sizes(&(struct remote){.http = http, .repo = repo}, &ignored) : 0;
    http_close(http);
    environment_free(&environment);
    return size;
}
