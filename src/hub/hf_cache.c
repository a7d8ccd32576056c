#include "hub/hf_cache.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/staged.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RECORD_LIMIT = 16 * MIB, HISTORY_LIMIT = 256, DEPTH_LIMIT = 4 };

/* Writing */

bool hf_cache_fail(const char *path, sl_error *error)
{
    return FAIL(error, SL_ERROR_IO,
                "cannot write %s: %s; make room or allow it, or set HF_HOME to another place", path,
                strerror(errno));
}

int hf_cache_create(const char *path, sl_error *error)
{
    path_make_parents(path, 0777);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        hf_cache_fail(path, error);
    return fd;
}

static bool has_content(const char *path, const char *text, size_t length)
{
    struct string old = {0};
    bool same = file_read(path, length, &old, &(sl_error){0}) && old.count == length &&
                memcmp(old.items, text, length) == 0;
    free(old.items);
    return same;
}

/* Replaces a small file atomically. If it already has this content it is left alone, since the cache may be
 * read-only. */
static bool save(const struct hf_cache *cache, const char *folder, const char *name, const char *text,
                 size_t length, sl_error *error)
{
    char *path = string_format(error, "%s/%s/%s", cache->folder, folder, name);
    /* The temporary file is made outside refs/, where other tools would take a stray one for a revision. */
    char *prefix = string_format(error, "%s/.new-", cache->folder);
    bool ok = path && prefix;
    if (ok && !has_content(path, text, length)) {
        path_make_parents(path, 0777);
        ok = staged_save(path, text, length, (struct staged_options){.mode = 0644, .temp_prefix = prefix},
                         error) ||
             hf_cache_fail(path, error);
    }
    free(path);
    free(prefix);
    return ok;
}

static bool set_commit(struct hf_cache *cache, const char *commit, sl_error *error)
{
    memcpy(cache->commit, commit, sizeof cache->commit);
    free(cache->snapshot);
    cache->snapshot = string_format(error, "%s/snapshots/%s", cache->folder, commit);
    return cache->snapshot != NULL;
}

static bool add_line(struct string *text, const char *line, sl_error *error)
{
    return string_append_text(text, line, error) && string_append(text, "\n", 1, error);
}

bool hf_cache_begin(struct hf_cache *cache, const char *commit, const struct names *files, sl_error *error)
{
    struct string text = {0};
    bool ok = set_commit(cache, commit, error) && string_append(&text, "", 0, error);
    for (size_t i = 0; ok && i < files->count; i++)
        ok = add_line(&text, files->items[i], error);
    ok = ok && save(cache, ".sluice", commit, text.items, text.count, error);
    free(text.items);
    return ok;
}

static bool extend_history(const struct hf_cache *cache, sl_error *error)
{
    struct string text = {0};
    bool ok = add_line(&text, cache->commit, error);
    for (size_t i = 0; ok && i < MIN(cache->history.count, HISTORY_LIMIT - 1); i++)
        ok = add_line(&text, cache->history.items[i].text, error);
    ok = ok && save(cache, ".sluice", "history", text.items, text.count, error);
    free(text.items);
    return ok;
}

bool hf_cache_publish(const struct hf_cache *cache, sl_error *error)
{
    bool same = cache->history.count && strcmp(cache->history.items[0].text, cache->commit) == 0;
    return (same || extend_history(cache, error)) &&
           save(cache, "refs", "main", cache->commit, SHA1_DIGITS, error);
}

/* Links are relative, so that the cache can be moved. */
static bool link_target(const char *hash, const char *name, struct string *target, sl_error *error)
{
    for (const char *c = name; *c; c++)
        if (*c == '/' && !string_append(target, "../", 3, error))
            return false;
    return string_append_text(target, "../../blobs/", error) && string_append_text(target, hash, error);
}

static bool make_link(const char *target, const char *blob, const char *path, sl_error *error)
{
    path_make_parents(path, 0777);
    unlink(path);
    if (symlink(target, path) == 0 || (errno == EEXIST && file_exists(path)))
        return true;
    /* On a file system without links, such as exFAT, the snapshot holds the file itself. */
    bool no_links = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
    return (no_links && rename(blob, path) == 0) || hf_cache_fail(path, error);
}

bool hf_cache_link(const struct hf_cache *cache, const char *hash, const char *name, sl_error *error)
{
    struct string target = {0};
    char *blob = hf_cache_blob_path(cache, hash, "", error), *path = path_join(cache->snapshot, name, error);
    bool ok =
        blob && path && link_target(hash, name, &target, error) && make_link(target.items, blob, path, error);
    free(target.items);
    free(blob);
    free(path);
    return ok;
}

/* Reading */

static bool add_to_history(struct hf_cache *cache, const char *hash, sl_error *error)
{
    for (size_t i = 0; i < cache->history.count; i++)
        if (strcmp(cache->history.items[i].text, hash) == 0)
            return true;
    struct hf_commit commit;
    memcpy(commit.text, hash, sizeof commit.text);
    return ARRAY_PUSH(&cache->history, commit, error);
}

/* Adds the commits in a file to the history. An unreadable file or a bad line is skipped, as if not cached.
 */
static bool read_commits(struct hf_cache *cache, const char *name, sl_error *error)
{
    struct string text = {0};
    char *path = path_join(cache->folder, name, error);
    bool ok = path != NULL;
    if (ok && file_read(path, (uint64_t)HISTORY_LIMIT * sizeof(struct hf_commit), &text, &(sl_error){0})) {
        for (char *rest = text.items; ok && rest;) {
            const char *line = strsep(&rest, "\r\n");
            ok = !is_hex_hash(line, SHA1_DIGITS) || add_to_history(cache, line, error);
        }
    }
    free(text.items);
    free(path);
    return ok;
}

bool hf_cache_use_snapshot(struct hf_cache *cache, size_t age, sl_error *error)
{
    return set_commit(cache, cache->history.items[age].text, error);
}

bool hf_cache_open(struct hf_cache *cache, const char *root, const char *repo, sl_error *error)
{
    const char *name = path_name(repo);
    char *folder = string_format(error, "models--%.*s--%s", (int)(name - 1 - repo), repo, name);
    if (!folder)
        return false;
    cache->folder = path_join(root, folder, error);
    cache->locks = string_format(error, "%s/.locks/%s", root, folder);
    free(folder);
    return cache->folder && cache->locks && read_commits(cache, "refs/main", error) &&
           (!cache->history.count || read_commits(cache, ".sluice/history", error));
}

void hf_cache_close(struct hf_cache *cache)
{
    free(cache->folder);
    free(cache->locks);
    free(cache->snapshot);
    free(cache->history.items);
}

/* Adds the files in and below a folder, with the first `prefix_length` bytes cut from each path. */
static bool list_folder(const char *folder, size_t prefix_length, int depth, struct names *out,
                        sl_error *error)
{
    struct names entries = {0};
    bool ok = path_list(folder, &entries, error);
    for (size_t i = 0; ok && i < entries.count; i++) {
        char *path = path_join(folder, entries.items[i], error);
        if (!path)
            ok = false;
        else if (file_is_folder(path))
            ok = depth == DEPTH_LIMIT || list_folder(path, prefix_length, depth + 1, out, error);
        else
            ok = names_add(out, path + prefix_length, error);
        free(path);
    }
    names_free(&entries);
    return ok;
}

static bool read_record(const char *path, struct names *out, sl_error *error)
{
    struct string text = {0};
    bool ok = file_read(path, RECORD_LIMIT, &text, error);
    for (char *rest = text.items; ok && rest;) {
        const char *line = strsep(&rest, "\n");
        ok = !path_stays_inside(line, strlen(line)) || names_add(out, line, error);
    }
    free(text.items);
    return ok;
}

bool hf_cache_list(const struct hf_cache *cache, struct names *out, bool *recorded, sl_error *error)
{
    char *record = string_format(error, "%s/.sluice/%s", cache->folder, cache->commit);
    if (!record)
        return false;
    *recorded = file_exists(record);
    bool ok = *recorded ? read_record(record, out, error)
                        : list_folder(cache->snapshot, strlen(cache->snapshot) + 1, 0, out, error);
    free(record);
    return ok;
}

/* Returns the size of a regular file, and frees `path`, which may be NULL. */
static uint64_t take_size(char *path)
{
    struct stat status;
    bool found = path && stat(path, &status) == 0 && S_ISREG(status.st_mode);
    free(path);
    return found ? (uint64_t)status.st_size : SIZE_UNKNOWN;
}

uint64_t hf_cache_file_size(const struct hf_cache *cache, const char *name)
{
    return take_size(path_join(cache->snapshot, name, &(sl_error){0}));
}

uint64_t hf_cache_blob_size(const struct hf_cache *cache, const char *hash, const char *suffix)
{
    return take_size(hf_cache_blob_path(cache, hash, suffix, &(sl_error){0}));
}

char *hf_cache_blob_path(const struct hf_cache *cache, const char *hash, const char *suffix, sl_error *error)
{
    return string_format(error, "%s/blobs/%s%s", cache->folder, hash, suffix);
}
