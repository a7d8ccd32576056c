#include "hub/hub.h"

#include "base/arith.h"
#include "base/shards.h"
#include "hub/local.h"
#include "hub/repo.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Names */

enum { PART_LIMIT = 96 };

struct hub_name {
    char repo[2 * PART_LIMIT + 2]; /* org/repo */
    const char *quant;             /* or NULL */
};

/* Returns the length of the organization or repository name that the text starts with, or 0. */
static size_t part_length(const char *text)
{
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.");
    return length <= PART_LIMIT && text[0] != '.' && text[0] != '-' ? length : 0;
}

/* Fills in a zeroed `out`. Returns false unless the name is org/repo[:QUANT]. A name like folder/model.gguf
 * is taken for a mistyped path. */
static bool parse_name(const char *name, struct hub_name *out)
{
    size_t org = part_length(name);
    size_t repo = org && name[org] == '/' ? part_length(name + org + 1) : 0;
    if (!repo)
        return false;
    const char *rest = name + org + 1 + repo;
    memcpy(out->repo, name, rest - name);
    if (strstr(out->repo, "--")) /* the cache uses this as a separator */
        return false;
    if (!*rest)
        return !path_ends_with(name, ".gguf") && !path_ends_with(name, ".safetensors");
    out->quant = rest + 1;
    return rest[0] == ':' && rest[1];
}

bool hub_is_repository(const char *name)
{
    struct stat status;
    return lstat(name, &status) != 0 && parse_name(name, &(struct hub_name){0});
}

void hub_name_in_error(sl_error *error, const char *path, const char *name)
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

/* Headers without weights */

struct hub_headers {
    struct hub_repo repo; /* in REPO_HEADERS, with a model selected */
};

/* Returns the model's path among the headers. It sets *out only if it succeeds. */
static char *headers_open(const struct hub_name *name, const sl_observer *observer, struct hub_headers **out,
                          sl_error *error)
{
    struct hub_headers *headers = allocate(1, sizeof *headers, error);
    if (!headers)
        return NULL;
    struct hub_repo *repo = &headers->repo;
    bool ok =
        repo_open(repo, name->repo, REPO_HEADERS, observer, error) && repo_select(repo, name->quant, error);
    for (size_t i = 0; ok && i < repo->described.count; i++)
        ok = repo_fetch_start(repo, &repo->described.items[i], 1, error);
    char *path = ok ? selection_path(&repo->selection, repo->cache.snapshot.text, error) : NULL;
    if (path) {
        *out = headers;
        return path;
    }
    headers_name_in_error(headers, error);
    headers_close(headers, true);
    return NULL;
}

void headers_close(struct hub_headers *headers, bool keep)
{
    if (!headers)
        return;
    struct hub_repo *repo = &headers->repo;
    for (size_t i = 0; !keep && i < repo->described.count; i++)
        unlink(hf_cache_file(&repo->cache, repo->described.items[i].name).text);
    repo_close(repo);
    free(headers);
}

void headers_name_in_error(const struct hub_headers *headers, sl_error *error)
{
    if (headers && *headers->repo.cache.snapshot.text)
        hub_name_in_error(error, headers->repo.cache.snapshot.text, headers->repo.name);
}

static const struct hub_file *find_weight_file(const struct hub_headers *headers, const char *path)
{
    for (size_t i = 0; headers && i < headers->repo.described.count; i++) {
        const struct hub_file *file = &headers->repo.described.items[i];
        if (strcmp(path, hf_cache_file(&headers->repo.cache, file->name).text) == 0)
            return file;
    }
    return NULL;
}

uint64_t headers_full_size(const struct hub_headers *headers, const char *path, uint64_t size)
{
    const struct hub_file *file = find_weight_file(headers, path);
    return file ? file->size : size;
}

bool headers_extend(struct hub_headers *headers, const char *path, uint64_t end, sl_error *error)
{
    /* No real header comes near this limit. It keeps a damaged one from causing a download of the weights. */
    enum { HEADER_LIMIT = 256 * MIB };
    const struct hub_file *file = find_weight_file(headers, path);
    if (file && end > HEADER_LIMIT)
        return FAIL(error, SL_ERROR_FORMAT, "the header of %s is over %d MiB; try another repository",
                    path_name(path), (int)(HEADER_LIMIT / MIB));
    return !file || repo_fetch_start(&headers->repo, file, end, error);
}

/* Resolving */

static bool has_all(const struct hf_cache *cache, const struct names *files)
{
    for (size_t i = 0; i < files->count; i++)
        if (hf_cache_size(hf_cache_file(cache, files->items[i]).text) == SIZE_UNKNOWN)
            return false;
    return true;
}

/* Returns the model's path, or NULL unless the current snapshot has all its files. Errors are dropped, since
 * a download repairs whatever is wrong with a snapshot. */
static char *find_in_snapshot(const struct hf_cache *cache, const struct hub_name *name, unsigned flags)
{
    struct names files = {0};
    struct hub_selection selection = {0};
    sl_error ignored;
    bool recorded = false;
    bool found = hf_cache_list(cache, &files, &recorded, &ignored);

    /* A snapshot that another program made may hold any subset of the repository. Its only GGUF file need not
     * be the repository's only one, and a checkpoint without a tokenizer probably has one on the hub. So for
     * a name with no QUANT, only a complete checkpoint or the default quantization will do. */
    bool complete_checkpoint =
        selection_is_checkpoint(&files) && (flags & HUB_MAYBE_HEAD || selection_has_tokenizer(&files));
    const char *quant = name->quant || recorded || complete_checkpoint ? name->quant : DEFAULT_QUANT;

    found = found && selection_make(name->repo, &files, quant, &selection, &ignored) &&
            (!selection.checkpoint ||
             shards_of_checkpoint(cache->snapshot.text, &files, &selection.weights, &ignored)) &&
            has_all(cache, &selection.companions) && has_all(cache, &selection.weights);
    char *path = found ? selection_path(&selection, cache->snapshot.text, &ignored) : NULL;
    names_free(&files);
    selection_free(&selection);
    return path;
}

/* A snapshot has only the files that were requested while it was main, so older ones are searched too. */
static char *find_cached(struct hf_cache *cache, const struct hub_name *name, unsigned flags)
{
    char *path = NULL;
    for (size_t age = 0; !path && age < cache->history_count; age++) {
        hf_cache_use_snapshot(cache, cache->history[age]);
        path = find_in_snapshot(cache, name, flags);
    }
    return path;
}

/* Frees and clears the *path that find_cached gave, unless its snapshot is of the hub's newest commit. */
static bool drop_if_outdated(struct hub_repo *repo, char **path, sl_error *error)
{
    const char *in_snapshot = *path + strlen(repo->cache.snapshot.text);
    const char *file = *in_snapshot ? in_snapshot + 1 : "config.json";
    bool answered = repo_describe(repo, file, &(struct hub_file){0}, error);
    if (!answered || strcmp(repo->commit, path_name(repo->cache.snapshot.text)) != 0) {
        free(*path);
        *path = NULL;
    }
    return answered || error->status == SL_ERROR_NOT_FOUND;
}

/* Starts over if the branch moves meanwhile. refs/main is written last, so that a failed update leaves the
 * old snapshot in use. */
static char *pull(struct hub_repo *repo, const char *quant, sl_error *error)
{
    enum { TRIES = 3 };
    for (int tries = 0; tries < TRIES; tries++) {
        if (repo_select(repo, quant, error) && repo_download(repo, error) &&
            hf_cache_publish(&repo->cache, error))
            return selection_path(&repo->selection, repo->cache.snapshot.text, error);
        if (!repo->moved)
            break;
    }
    return NULL;
}

/* If `headers` is not NULL, a model that is not cached has its headers fetched in place of a download. */
static char *resolve_on_hub(const char *text, const struct hub_name *name, unsigned flags,
                            const sl_observer *observer, struct hub_headers **headers, sl_error *error)
{
    struct hub_repo repo = {0};
    bool ok = repo_open(&repo, name->repo, REPO_FILES, observer, error);
    bool offline = repo.environment.offline || flags & HUB_CACHE_ONLY;
    bool refresh = flags & HUB_REFRESH && !offline;
    /* A refresh that downloads need not search the cache, because pull skips the files that are there. */
    char *path = ok && (!refresh || headers) ? find_cached(&repo.cache, name, flags) : NULL;
    if (path && refresh)
        ok = drop_if_outdated(&repo, &path, error);
    if (ok && !path && offline)
        ok = FAIL(
            error, SL_ERROR_NOT_FOUND,
            "%s is neither a local path nor whole in the cache at %s; unset HF_HUB_OFFLINE to download it",
            text, repo.environment.cache.text);
    if (ok && !path && !headers)
        path = pull(&repo, name->quant, error);
    repo_close(&repo);
    return ok && !path && headers ? headers_open(name, observer, headers, error) : path;
}

/* Tries the name as a path, then as a model on this machine, then as a repository. */
char *hub_peek(const char *name, unsigned flags, const sl_observer *observer, struct hub_headers **headers,
               sl_error *error)
{
    if (headers)
        *headers = NULL;
    struct stat status;
    bool may_be_path = !(flags & HUB_NO_PATH);
    if (may_be_path && lstat(name, &status) == 0)
        return string_format(error, "%s", name);
    int cause = may_be_path ? errno : ENOENT;

    struct hub_name parsed = {0};
    bool on_hub = parse_name(name, &parsed);
    if (!on_hub || !(flags & HUB_REFRESH)) {
        char *path = NULL;
        if (!local_find(name, &path, error) || path)
            return path;
    }
    if (on_hub)
        return resolve_on_hub(name, &parsed, flags, observer, headers, error);
    error_set(error, cause == EACCES ? SL_ERROR_IO : SL_ERROR_NOT_FOUND,
              "cannot open %.700s: %s; check the path, or name a model from 'sluice models', or one on the "
              "hub as org/repo[:QUANT]",
              name, strerror(cause));
    return NULL;
}

char *hub_resolve(const char *name, unsigned flags, const sl_observer *observer, sl_error *error)
{
    return hub_peek(name, flags, observer, NULL, error);
}
