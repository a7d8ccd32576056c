#include "hub/download.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/observer.h"
#include "base/os/disk.h"
#include "base/os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define PARTIAL ".incomplete"

enum { FLUSH_BYTES = 8 * MIB, HASH_CHUNK_BYTES = 1 * MIB, LOCK_POLL_MS = 100 };

/* The hub's storage may refuse a larger file in one piece, so such a file is asked for in ranges. */
static const uint64_t LARGEST_WHOLE = 50ULL * 1000 * 1000 * 1000, RANGE_BYTES = LARGEST_WHOLE / 5;

struct download {
    struct remote *remote;
    const struct cache *cache;
    const struct remote_file *file;
    const sl_observer *observer;
    char *path; /* of the partial blob */
    int fd;
    bool resumable; /* a later run would find it */
    uint64_t unflushed;
};

/* Page cache counts against the budget, and only pages that are on the disk can be dropped. */
static bool flush(struct download *download, sl_error *error)
{
    download->unflushed = 0;
    if (!disk_sync(download->fd))
        return cache_fail(download->path, error);
    disk_drop_pages(download->fd, 0, 0);
    return true;
}

static bool discard(struct download *download, sl_error *error)
{
    return ftruncate(download->fd, 0) == 0 || cache_fail(download->path, error);
}

static bool store(void *context, uint64_t position, const char *bytes, size_t length, sl_error *error)
{
    struct download *download = context;
    if (position == 0 && !discard(download, error))
        return false;
    if (position + length > download->file->size)
        return FAIL(error, SL_ERROR_NETWORK,
                    "the server sent more of %s than its %" PRIu64 " bytes; " NOT_A_HUB, download->file->name,
                    download->file->size);
    for (size_t done = 0; done < length;) {
        ssize_t written = pwrite(download->fd, bytes + done, length - done, (off_t)(position + done));
        if (written < 0 && errno != EINTR)
            return cache_fail(download->path, error);
        done += MAX(written, 0);
    }
    download->unflushed += length;
    return download->unflushed < FLUSH_BYTES || flush(download, error);
}

/* Git hashes a header and then the content. LFS hashes the content alone. */
static bool start_hash(EVP_MD_CTX *hash, const struct remote_file *file)
{
    if (strlen(file->hash) == SHA256_DIGITS)
        return EVP_DigestInit(hash, EVP_sha256());
    char header[32];
    int length = snprintf(header, sizeof header, "blob %" PRIu64, file->size);
    return EVP_DigestInit(hash, EVP_sha1()) && EVP_DigestUpdate(hash, header, length + 1);
}

static bool hash_is(EVP_MD_CTX *hash, const char *expected)
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    char text[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned length = 0;
    EVP_DigestFinal(hash, digest, &length);
    for (size_t i = 0; i < length; i++)
        snprintf(text + 2 * i, 3, "%02x", digest[i]);
    return strcmp(text, expected) == 0;
}

/* Reads the blob back, so that what is checked is what is on the disk. */
static bool verify(const struct download *download, bool *intact, sl_error *error)
{
    const struct remote_file *file = download->file;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    char *chunk = malloc(HASH_CHUNK_BYTES);
    bool ok = (hash && chunk && start_hash(hash, file)) || FAIL_MEMORY(error);
    for (uint64_t done = 0; ok && done < file->size;) {
        size_t length = MIN(file->size - done, HASH_CHUNK_BYTES);
        ok = file_read_at(download->fd, download->path, done, chunk, length, error) &&
             (EVP_DigestUpdate(hash, chunk, length) || FAIL_MEMORY(error));
        done += length;
        ok = ok && observer_progress(download->observer,
                                     (sl_progress){SL_STAGE_VERIFY, file->name, done, file->size}, error);
    }
    *intact = ok && hash_is(hash, file->hash);
    EVP_MD_CTX_free(hash);
    free(chunk);
    return ok;
}

static uint64_t resumable_bytes(const struct cache *cache, const struct remote_file *file)
{
    uint64_t size = cache_blob_size(cache, file->hash, PARTIAL);
    return size <= file->size ? size : 0;
}

static bool fetch_from(struct download *download, uint64_t position, sl_error *error)
{
    const struct remote_file *file = download->file;
    struct http_request request = {.store = store, .context = download, .position = position};
    bool ok = position || discard(download, error);
    while (ok && request.position < file->size) {
        if (file->size > LARGEST_WHOLE)
            request.end = MIN(round_up(request.position + 1, RANGE_BYTES), file->size);
        ok = remote_fetch(download->remote, file, &request, error);
    }
    return ok && flush(download, error);
}

/* Bytes from an earlier run or connection may be the bad ones, so a wrong hash earns one fresh start. */
static bool fill(struct download *download, sl_error *error)
{
    const struct remote_file *file = download->file;
    struct stat status;
    uint64_t position =
        fstat(download->fd, &status) == 0 && (uint64_t)status.st_size <= file->size ? status.st_size : 0;
    for (int tries = 0; tries < 2; tries++, position = 0) {
        bool intact;
        if (!fetch_from(download, position, error) || !verify(download, &intact, error))
            return false;
        if (intact)
            return true;
    }
    unlink(download->path);
    return FAIL(error, SL_ERROR_NETWORK,
                "%s does not match its published hash, twice over; check the disk, HF_ENDPOINT and any proxy",
                file->name);
}

static bool open_partial(struct download *download, const char *suffix, sl_error *error)
{
    free(download->path);
    download->path = cache_blob_path(download->cache, download->file->hash, suffix, error);
    download->fd = download->path ? cache_create(download->path, error) : -1;
    return download->fd >= 0;
}

/* A second writer could change the bytes after their hash was checked. So unless the usual file can be
 * locked, this run takes one of its own. */
static bool claim_partial(struct download *download, sl_error *error)
{
    if (!open_partial(download, PARTIAL, error))
        return false;
    download->resumable = flock(download->fd, LOCK_EX | LOCK_NB) == 0;
    if (download->resumable)
        return true;
    close(download->fd);
    char suffix[32];
    snprintf(suffix, sizeof suffix, ".%016" PRIx64 PARTIAL, os_random());
    return open_partial(download, suffix, error);
}

static bool fetch_blob(struct download *download, sl_error *error)
{
    char *blob = cache_blob_path(download->cache, download->file->hash, "", error);
    bool ok = blob && claim_partial(download, error);
    if (ok) {
        disk_cache_sparingly(download->fd);
        ok = fill(download, error) && (rename(download->path, blob) == 0 || cache_fail(blob, error));
        if (!download->resumable || download->remote->moved) /* nobody will ask for it again */
            unlink(download->path);
        close(download->fd);
    }
    free(download->path);
    free(blob);
    return ok;
}

/* Where the file system has no locks, this goes on without one, at the cost of a second download. */
static bool wait_for_lock(const struct download *download, int lock, sl_error *error)
{
    const struct remote_file *file = download->file;
    for (bool told = false; flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; told = true) {
        if (!told)
            observer_notice(download->observer, "waiting for another download of %s", file->name);
        sl_progress progress = {SL_STAGE_DOWNLOAD, file->name, resumable_bytes(download->cache, file),
                                file->size};
        if (!http_pause(download->observer, progress, LOCK_POLL_MS, error))
            return false;
    }
    return true;
}

static bool has_file(const struct cache *cache, const struct remote_file *file)
{
    return cache_file_size(cache, file->name) == file->size;
}

static bool has_blob(const struct cache *cache, const struct remote_file *file)
{
    return cache_blob_size(cache, file->hash, "") == file->size;
}

static bool download_file(struct download *download, sl_error *error)
{
    const struct cache *cache = download->cache;
    const struct remote_file *file = download->file;
    char *lock_path = string_format(error, "%s/%s.lock", cache->locks, file->hash);
    int lock = lock_path ? cache_create(lock_path, error) : -1;
    free(lock_path);
    if (lock < 0)
        return false;
    bool ok = wait_for_lock(download, lock, error);
    if (ok && !has_file(cache, file))
        ok = (has_blob(cache, file) || fetch_blob(download, error)) &&
             cache_link(cache, file->hash, file->name, error);
    close(lock);
    return ok;
}

static bool check_space(const struct cache *cache, const struct remote_file *files, size_t count,
                        sl_error *error)
{
    uint64_t needed = 0;
    for (const struct remote_file *file = files; file < files + count; file++)
        if (!has_file(cache, file) && !has_blob(cache, file) &&
            !checked_add(needed, file->size - resumable_bytes(cache, file), &needed))
            needed = UINT64_MAX;
    struct statvfs disk;
    if (statvfs(cache->folder, &disk) != 0 || disk.f_blocks == 0) /* some FUSE file systems do not say */
        return true;
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    return needed <= available || FAIL(error, SL_ERROR_IO,
                                       "the download needs %" PRIu64 " MiB but %s has %" PRIu64
                                       " MiB free; make room, or set HF_HOME to a larger disk",
                                       divide_up(needed, MIB), cache->folder, available / MIB);
}

struct remote_file *download_describe(struct remote *remote, struct cache *cache, const struct names *listing,
                                      const struct names *wanted, sl_error *error)
{
    struct remote_file *files = allocate(wanted->count, sizeof *files, error);
    bool ok = files != NULL;
    for (size_t i = 0; ok && i < wanted->count; i++)
        ok = remote_describe(remote, wanted->items[i], &files[i], error);
    if (ok && cache_begin(cache, remote->commit, listing, error))
        return files;
    free(files);
    return NULL;
}

bool download_files(struct remote *remote, struct cache *cache, const struct names *listing,
                    const struct names *wanted, const sl_observer *observer, sl_error *error)
{
    struct remote_file *files = download_describe(remote, cache, listing, wanted, error);
    bool ok = files && check_space(cache, files, wanted->count, error);
    for (size_t i = 0; ok && i < wanted->count; i++) {
        struct download download = {
            .remote = remote, .cache = cache, .file = &files[i], .observer = observer};
        ok = has_file(cache, &files[i]) || download_file(&download, error);
    }
    free(files);
    return ok;
}
