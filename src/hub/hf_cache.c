#include "hub/hf_cache.h"

#include "base/arith.h"
#include "base/staged.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RECORD_LIMIT = 16 * MIB, DEPTH_LIMIT = 4 };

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
    struct path_text path = path_format("%s/%s/%s", cache->folder.text, folder, name);
    if (has_content(path.text, text, length))
        return true;
    /* The temporary file is made outside refs/, where other tools would take a stray one for a revision. */
    struct path_text prefix = path_join(cache->folder.text, ".new-");
    struct staged_options options = {.mode = 0644, .temp_prefix = prefix.text};
    path_make_parents(path.text, 0777);
    return staged_save(path.text, text, length, options, error) || hf_cache_fail(path.text, error);
}

static bool add_line(struct string *text, const char *line, sl_error *error)
{
    return string_append_text(text, line, error) && string_append(text, "\n", 1, error);
}

bool hf_cache_begin(struct hf_cache *cache, const char *commit, const struct names *files, sl_error *error)
{
    struct string text = {0};
    hf_cache_use_snapshot(cache, commit);
    bool ok = string_append(&text, "", 0, error);
    for (size_t i = 0; ok && i < files->count; i++)
        ok = add_line(&text, files->items[i], error);
    ok = ok && save(cache, ".sluice", commit, text.items, text.count, error);
    free(text.items);
    return ok;
}

static bool extend_history(const struct hf_cache *cache, const char *commit, sl_error *error)
{
    struct string text = {0};
    bool ok = add_line(&text, commit, error);
    for (size_t i = 0; ok && i < MIN(cache->history_count, HISTORY_LIMIT - 1); i++)
        ok = add_line(&text, cache->history[i], error);
    ok = ok && save(cache, ".sluice", "history", text.items, text.count, error);
    free(text.items);
    return ok;
}

bool hf_cache_publish(const struct hf_cache *cache, sl_error *error)
{
    const char *commit = path_name(cache->snapshot.text);
    bool same = cache->history_count && strcmp(cache->history[0], commit) == 0;
    return (same || extend_history(cache, commit, error)) &&
           save(cache, "refs", "main", commit, SHA1_DIGITS, error);
}

bool hf_cache_link(const struct hf_cache *cache, const char *hash, const char *name, sl_error *error)
{
    /* Links are relative, so that the cache can be moved. */
    struct path_text path = hf_cache_file(cache, name), target = path_format("../../blobs/%s", hash);
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        target = path_format("../%s", target.text);
    path_make_parents(path.text, 0777);
    unlink(path.text);
    if (symlink(target.text, path.text) == 0 || (errno == EEXIST && file_exists(path.text)))
        return true;
    /* On a file system without links, such as exFAT, the snapshot holds the file itself. */
    bool no_links = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
    return (no_links && rename(hf_cache_blob(cache, hash, "").text, path.text) == 0) ||
           hf_cache_fail(path.text, error);
}

/* Reading */

static void add_to_history(struct hf_cache *cache, const char *commit)
{
    for (size_t i = 0; i < cache->history_count; i++)
        if (strcmp(cache->history[i], commit) == 0)
            return;
    if (cache->history_count < COUNT_OF(cache->history))
        memcpy(cache->history[cache->history_count++], commit, sizeof *cache->history);
}

/* Adds the commits in a file to the history. An unreadable file or a bad line is skipped. */
static void read_commits(struct hf_cache *cache, const char *name)
{
    struct string text = {0};
    bool found = file_read(path_join(cache->folder.text, name).text, HISTORY_LIMIT * sizeof *cache->history,
                           &text, &(sl_error){0});
    for (char *rest = text.items; found && rest;) {
        const char *line = strsep(&rest, "\r\n");
        if (is_hex_hash(line, SHA1_DIGITS))
            add_to_history(cache, line);
    }
    free(text.items);
}

void hf_cache_open(struct hf_cache *cache, const char *root, const char *repo)
{
    const char *name = path_name(repo);
    struct path_text folder = path_format("models--%.*s--%s", (int)(name - 1 - repo), repo, name);
    *cache = (struct hf_cache){.folder = path_join(root, folder.text),
                               .locks = path_format("%s/.locks/%s", root, folder.text)};
    read_commits(cache, "refs/main");
    if (cache->history_count)
        read_commits(cache, ".sluice/history");
}

void hf_cache_use_snapshot(struct hf_cache *cache, const char *commit)
{
    cache->snapshot = path_format("%s/snapshots/%s", cache->folder.text, commit);
}

/* Adds the files in and below a folder, with the first `prefix_length` bytes cut from each path. */
static bool list_folder(const char *folder, size_t prefix_length, int depth, struct names *out,
                        sl_error *error)
{
    struct names entries = {0};
    bool ok = path_list(folder, &entries, error);
    for (size_t i = 0; ok && i < entries.count; i++) {
        struct path_text path = path_join(folder, entries.items[i]);
        if (file_is_folder(path.text))
            ok = depth == DEPTH_LIMIT || list_folder(path.text, prefix_length, depth + 1, out, error);
        else
            ok = names_add(out, path.text + prefix_length, error);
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
    const char *snapshot = cache->snapshot.text;
    struct path_text record = path_format("%s/.sluice/%s", cache->folder.text, path_name(snapshot));
    *recorded = file_exists(record.text);
    return *recorded ? read_record(record.text, out, error)
                     : list_folder(snapshot, strlen(snapshot) + 1, 0, out, error);
}

struct path_text hf_cache_file(const struct hf_cache *cache, const char *name)
{
    return path_join(cache->snapshot.text, name);
}

struct path_text hf_cache_blob(const struct hf_cache *cache, const char *hash, const char *suffix)
{
    return path_format("%s/blobs/%s%s", cache->folder.text, hash, suffix);
}

uint64_t hf_cache_size(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) ? (uint64_t)status.st_size : SIZE_UNKNOWN;
}
