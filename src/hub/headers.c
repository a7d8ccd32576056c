#include "hub/headers.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/shards.h"
#include "hub/choice.h"
#include "hub/download.h"
#include "hub/hub.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A header's length may be unknown until it ends, so a file doubles, by steps within these bounds. */
enum { LEAST_STEP = 128 * KIB, MOST_STEP = 4 * MIB };

/* Far beyond any real header. A damaged one must not lead to a download of the weights. */
enum { HEADER_LIMIT = 256 * MIB };

struct headers {
    struct environment environment;
    struct cache cache;
    struct remote remote;
    char *repo, *path;
    struct names weights;
    struct remote_file *files; /* one for each of those */
};

struct start {
    char *path;
    int fd;
};

/* Another process may be adding to the same file. It writes the same bytes, and neither leaves a gap. */
static bool store(void *context, uint64_t position, const char *bytes, size_t length, sl_error *error)
{
    const struct start *start = context;
    return file_write_at(start->fd, position, bytes, length) || cache_fail(start->path, error);
}

static bool extend(struct headers *headers, const struct remote_file *file, uint64_t end, sl_error *error)
{
    uint64_t held = cache_file_size(&headers->cache, file->name);
    if (held == SIZE_UNKNOWN)
        held = 0;
    else if (held >= MIN(end, file->size))
        return true;
    end = MIN(MAX(end, held + MIN(MAX(held, LEAST_STEP), MOST_STEP)), file->size);

    struct start start = {.path = path_join(headers->cache.snapshot, file->name, error)};
    start.fd = start.path ? cache_create(start.path, error) : -1;
    struct http_request request = {.store = store, .context = &start, .position = held, .end = end};
    bool ok = start.fd >= 0 && (!end || remote_fetch(&headers->remote, file, &request, error));
    if (start.fd >= 0)
        close(start.fd);
    free(start.path);
    return ok;
}

static bool start_weights(struct headers *headers, const struct names *listing, sl_error *error)
{
    headers->files = download_describe(&headers->remote, &headers->cache, listing, &headers->weights, error);
    bool ok = headers->files != NULL;
    for (size_t i = 0; ok && i < headers->weights.count; i++)
        ok = extend(headers, &headers->files[i], 1, error);
    return ok;
}

static bool fetch(struct headers *headers, const char *quant, const sl_observer *observer, sl_error *error)
{
    struct names listing = {0};
    struct choice choice = {0};
    bool ok = remote_list(&headers->remote, &listing, error) &&
              choice_make(headers->repo, &listing, quant, &choice, error);
    if (ok && choice.checkpoint)
        ok = download_files(&headers->remote, &headers->cache, &listing, &choice.files, observer, error) &&
             shards_of_checkpoint(headers->cache.snapshot, &listing, &headers->weights, error);
    else if (ok)
        ok = shards_of(choice.files.items[0], &headers->weights, error);
    ok = ok && start_weights(headers, &listing, error) &&
         (headers->path = choice_path(&choice, headers->cache.snapshot, error));
    names_free(&listing);
    names_free(&choice.files);
    return ok;
}

struct headers *headers_open(const char *repo, const char *quant, const sl_observer *observer,
                             sl_error *error)
{
    struct headers *headers = allocate(1, sizeof *headers, error);
    if (!headers)
        return NULL;
    char *root = environment_read(&headers->environment, error)
                     ? path_join(headers->environment.assets, "sluice/headers", error)
                     : NULL;
    headers->remote.repo = headers->repo = string_format(error, "%s", repo);
    bool ok = root && headers->repo && cache_open(&headers->cache, root, repo, error) &&
              (headers->remote.http = http_open(&headers->environment, observer, error)) &&
              fetch(headers, quant, observer, error);
    free(root);
    if (ok)
        return headers;
    headers_retell(headers, error);
    headers_close(headers, true);
    return NULL;
}

void headers_close(struct headers *headers, bool sense)
{
    if (!headers)
        return;
    for (size_t i = 0; !sense && i < headers->weights.count; i++) {
        char *path = path_join(headers->cache.snapshot, headers->weights.items[i], &(sl_error){0});
        if (path)
            unlink(path);
        free(path);
    }
    http_close(headers->remote.http);
    cache_close(&headers->cache);
    environment_free(&headers->environment);
    names_free(&headers->weights);
    free(headers->files);
    free(headers->repo);
    free(headers->path);
    free(headers);
}

const char *headers_path(const struct headers *headers)
{
    return headers->path;
}

void headers_retell(const struct headers *headers, sl_error *error)
{
    if (headers && headers->cache.snapshot)
        hub_retell(error, headers->cache.snapshot, headers->repo);
}

static const struct remote_file *find(const struct headers *headers, const char *path)
{
    if (!headers)
        return NULL;
    size_t length = strlen(headers->cache.snapshot);
    if (strncmp(path, headers->cache.snapshot, length) != 0 || path[length] != '/')
        return NULL;
    for (size_t i = 0; i < headers->weights.count; i++)
        if (strcmp(path + length + 1, headers->files[i].name) == 0)
            return &headers->files[i];
    return NULL;
}

uint64_t headers_whole_size(const struct headers *headers, const char *path, uint64_t size)
{
    const struct remote_file *file = find(headers, path);
    return file ? file->size : size;
}

bool headers_reach(struct headers *headers, const char *path, uint64_t end, sl_error *error)
{
    const struct remote_file *file = find(headers, path);
    if (file && end > HEADER_LIMIT)
        return FAIL(error, SL_ERROR_FORMAT, "the header of %s is over %d MiB; try another repository",
                    path_name(path), (int)(HEADER_LIMIT / MIB));
    return !file || extend(headers, file, end, error);
}
