#include "hub/repo.h"

#include "base/arith.h"
#include "base/json/scan.h"
#include "base/os/disk.h"
#include "base/os/os.h"
#include "base/shards.h"

#include <errno.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

bool repo_open(struct hub_repo *repo, const char *name, enum repo_cache which, const sl_observer *observer,
               sl_error *error)
{
    struct hf_environment *environment = &repo->environment;
    repo->client = (struct hub_client){.environment = environment, .observer = observer};
    repo->name = string_format(error, "%s", name);
    if (!repo->name || !environment_read(environment, error))
        return false;
    const char *folder = which == REPO_HEADERS ? environment->header_cache.text : environment->cache.text;
    if (text_starts_with(folder, "~/"))
        return FAIL(error, SL_ERROR_ARGUMENT, NO_HOME);
    hf_cache_open(&repo->cache, folder, name);
    return true;
}

void repo_close(struct hub_repo *repo)
{
    hub_client_close(&repo->client);
    selection_free(&repo->selection);
    names_free(&repo->files);
    free(repo->described.items);
    free(repo->name);
}

/* The hub's API */

enum { LISTING_LIMIT = 16 * MIB, FILE_LIMIT = 20000, COMPANION_LIMIT = 128 * MIB };

/* `name` is the file that was asked for, or NULL for the listing. */
static bool check_status(const struct hub_repo *repo, const struct hub_response *response, const char *name,
                         sl_error *error)
{
    const char *advice = repo->client.has_token ? "check that the token in HF_TOKEN or the token file "
                                                  "is valid and has access"
                                                : "set HF_TOKEN to an access token";
    bool refused = response->status == 401 || response->status == 403;
    if (response->status == 200 || response->status == 206)
        return true;
    if (refused && (response->gated || name || response->status == 403))
        return FAIL(error, SL_ERROR_NETWORK,
                    "%s is gated or private (HTTP %ld); accept its terms on its page on the hub, and %s",
                    repo->name, response->status, advice);
    if (response->status == 404 && name)
        return FAIL(error, SL_ERROR_NOT_FOUND, "%s lacks its file %s (HTTP 404); try another repository",
                    repo->name, name);
    /* The hub answers 401 for a repository that does not exist, so as not to reveal private ones. */
    if (refused || response->status == 404)
        return FAIL(error, SL_ERROR_NOT_FOUND,
                    "%s is neither a local path nor a repository on the hub (HTTP %ld); check the name, or "
                    "if it is private, %s",
                    repo->name, response->status, advice);
    return FAIL(error, SL_ERROR_NETWORK, "the hub answered HTTP %ld for %s; " NOT_A_HUB, response->status,
                name ? name : repo->name);
}

static bool store_listing(void *context, uint64_t position, const char *bytes, size_t length, sl_error *error)
{
    struct string *text = context;
    text->count = position;
    if (position + length > LISTING_LIMIT)
        return FAIL(error, SL_ERROR_NETWORK, "the hub's list of files is over %d bytes; " NOT_A_HUB,
                    LISTING_LIMIT);
    return string_append(text, bytes, length, error);
}

static bool scan_listing(const char *repo, const struct string *text, struct names *out, sl_error *error)
{
    struct json_scan scan = json_scan_start(json_scan_member(string_span(text), "siblings"), '[');
    struct string name = {0};
    bool ok = true;
    for (struct text_span entry; ok && json_scan_next(&scan, NULL, &entry); name.count = 0) {
        scan.failed = !json_scan_string(json_scan_member(entry, "rfilename"), &name, error);
        if (!scan.failed && path_stays_inside(name.items, name.count) && selection_may_need(name.items))
            ok = names_add(out, name.items, error);
        if (out->count > FILE_LIMIT)
            ok = FAIL(error, SL_ERROR_UNSUPPORTED,
                      "%s has over %d model files; download the ones you need and name them by path", repo,
                      FILE_LIMIT);
    }
    free(name.items);
    return ok && (!scan.failed || FAIL(error, SL_ERROR_NETWORK,
                                       "the hub did not send the list of files of %s; " NOT_A_HUB, repo));
}

/* Fetches repo->files, and forgets the commit and the selection from before. */
static bool list_files(struct hub_repo *repo, sl_error *error)
{
    repo->commit[0] = '\0';
    repo->moved = false;
    selection_free(&repo->selection);
    names_free(&repo->files);
    struct string text = {0};
    struct hub_response response;
    struct path_text path = path_format("/api/models/%s/revision/main", repo->name);
    struct hub_request request = {
        .path = path.text, .item = repo->name, .store = store_listing, .context = &text};
    bool ok =
        string_append(&text, "", 0, error) && hub_client_fetch(&repo->client, &request, &response, error) &&
        check_status(repo, &response, NULL, error) && scan_listing(repo->name, &text, &repo->files, error);
    free(text.items);
    return ok;
}

static bool fail_moved(struct hub_repo *repo, sl_error *error)
{
    repo->moved = true;
    return FAIL(error, SL_ERROR_NETWORK, "%s keeps changing on the hub; try again later", repo->name);
}

/* Sends a HEAD or a GET for the file request->item. It is requested by branch and not by commit, since
 * mirrors keep only the branch. */
static bool request_file(struct hub_repo *repo, struct hub_request *request, struct hub_response *response,
                         sl_error *error)
{
    char *path = string_format(error, "/%s/resolve/main/%s", repo->name, request->item);
    request->path = path;
    bool ok = path && hub_client_fetch(&repo->client, request, response, error);
    request->path = NULL;
    free(path);
    if (!ok)
        return false;
    if (response->file_changed)
        return fail_moved(repo, error);
    bool described_by_redirect = !request->store && response->status / 100 == 3 && response->linked_hash;
    return described_by_redirect || check_status(repo, response, request->item, error);
}

bool repo_describe(struct hub_repo *repo, const char *name, struct hub_file *out, sl_error *error)
{
    struct hub_response response;
    if (!request_file(repo, &(struct hub_request){.item = name}, &response, error))
        return false;
    const char *lacking = NULL;
    if (!response.commit[0])
        lacking = "commit";
    else if (!response.hash[0])
        lacking = "hash";
    else if (response.size == SIZE_UNKNOWN)
        lacking = "size";
    if (lacking)
        return FAIL(error, SL_ERROR_NETWORK, "the hub gave no valid %s for %s; " NOT_A_HUB, lacking, name);
    if (response.size > COMPANION_LIMIT && selection_is_companion(name))
        return FAIL(error, SL_ERROR_FORMAT,
                    "%s of %s is over %d MiB, though it holds no weights; try another repository", name,
                    repo->name, (int)(COMPANION_LIMIT / MIB));
    if (repo->commit[0] && strcmp(repo->commit, response.commit) != 0)
        return fail_moved(repo, error);
    memcpy(repo->commit, response.commit, sizeof repo->commit);
    *out = (struct hub_file){.name = name, .size = response.size};
    memcpy(out->hash, response.hash, sizeof out->hash);
    return true;
}

/* Replaces repo->described, and switches the cache to the files' commit. */
static bool describe_all(struct hub_repo *repo, const struct names *names, sl_error *error)
{
    repo->described.count = 0;
    for (size_t i = 0; i < names->count; i++) {
        struct hub_file file;
        if (!repo_describe(repo, names->items[i], &file, error) || !ARRAY_PUSH(&repo->described, file, error))
            return false;
    }
    return hf_cache_begin(&repo->cache, repo->commit, &repo->files, error);
}

/* Downloading a blob */

#define PARTIAL ".incomplete"

enum { FLUSH_BYTES = 8 * MIB, HASH_CHUNK_BYTES = 1 * MIB, LOCK_POLL_MS = 100 };

/* The hub's storage may refuse to send over 50 GB at once, so a larger file is requested in ranges. */
static const uint64_t SINGLE_REQUEST_LIMIT = 50ULL * 1000 * 1000 * 1000;
static const uint64_t RANGE_BYTES = SINGLE_REQUEST_LIMIT / 5;

struct hub_download {
    struct hub_repo *repo;
    const struct hub_file *file;
    struct path_text path; /* the file that is being written */
    int fd;
    bool resumable; /* the file has the usual name, so a later run can resume it */
    uint64_t unflushed;
};

/* Syncs the file and drops its pages. The page cache counts against the budget, and dirty pages cannot be
 * dropped. */
static bool flush(struct hub_download *download, sl_error *error)
{
    download->unflushed = 0;
    if (!disk_sync(download->fd))
        return hf_cache_fail(download->path.text, error);
    disk_drop_pages(download->fd, 0, 0);
    return true;
}

static bool discard(struct hub_download *download, sl_error *error)
{
    return ftruncate(download->fd, 0) == 0 || hf_cache_fail(download->path.text, error);
}

static bool store_blob(void *context, uint64_t position, const char *bytes, size_t length, sl_error *error)
{
    struct hub_download *download = context;
    if (position == 0 && !discard(download, error))
        return false;
    if (position + length > download->file->size)
        return FAIL(error, SL_ERROR_NETWORK,
                    "the server sent more of %s than its %" PRIu64 " bytes; " NOT_A_HUB, download->file->name,
                    download->file->size);
    for (size_t done = 0; done < length;) {
        ssize_t written = pwrite(download->fd, bytes + done, length - done, (off_t)(position + done));
        if (written < 0 && errno != EINTR)
            return hf_cache_fail(download->path.text, error);
        done += MAX(written, 0);
    }
    download->unflushed += length;
    return download->unflushed < FLUSH_BYTES || flush(download, error);
}

/* Git hashes a header and then the content. LFS hashes the content alone. */
static bool start_hash(EVP_MD_CTX *hash, const struct hub_file *file)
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

/* Reads the blob back, so that the hash covers what is really on the disk. */
static bool verify(const struct hub_download *download, bool *intact, sl_error *error)
{
    const struct hub_file *file = download->file;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    char *chunk = malloc(HASH_CHUNK_BYTES);
    bool ok = (hash && chunk && start_hash(hash, file)) || FAIL_MEMORY(error);
    for (uint64_t done = 0; ok && done < file->size;) {
        size_t length = MIN(file->size - done, HASH_CHUNK_BYTES);
        ok = file_read_at(download->fd, download->path.text, done, chunk, length, error) &&
             (EVP_DigestUpdate(hash, chunk, length) || FAIL_MEMORY(error));
        done += length;
        ok = ok && observer_progress(download->repo->client.observer,
                                     (sl_progress){SL_STAGE_VERIFY, file->name, done, file->size}, error);
    }
    *intact = ok && hash_is(hash, file->hash);
    EVP_MD_CTX_free(hash);
    free(chunk);
    return ok;
}

static uint64_t resumable_bytes(const struct hf_cache *cache, const struct hub_file *file)
{
    uint64_t size = hf_cache_size(hf_cache_blob(cache, file->hash, PARTIAL).text);
    return size <= file->size ? size : 0;
}

static bool fetch_from(struct hub_download *download, uint64_t position, sl_error *error)
{
    const struct hub_file *file = download->file;
    struct hub_request request = {
        .item = file->name, .file = file, .store = store_blob, .context = download, .position = position};
    bool ok = position || discard(download, error);
    while (ok && request.position < file->size) {
        if (file->size > SINGLE_REQUEST_LIMIT)
            request.end = MIN(round_up(request.position + 1, RANGE_BYTES), file->size);
        ok = request_file(download->repo, &request, &(struct hub_response){0}, error);
    }
    return ok && flush(download, error);
}

/* Resumes the download and verifies it. After a wrong hash it starts once more from byte 0, since the bad
 * bytes may have come from an earlier run or connection. */
static bool fetch_and_verify(struct hub_download *download, sl_error *error)
{
    const struct hub_file *file = download->file;
    uint64_t held = file_stamp(download->fd).size, position = held <= file->size ? held : 0;
    for (int tries = 0; tries < 2; tries++) {
        bool intact;
        if (!fetch_from(download, position, error) || !verify(download, &intact, error))
            return false;
        if (intact)
            return true;
        position = 0;
    }
    unlink(download->path.text);
    return FAIL(error, SL_ERROR_NETWORK,
                "%s does not match its published hash, twice over; check the disk, HF_ENDPOINT and any proxy",
                file->name);
}

static bool open_partial(struct hub_download *download, const char *suffix, sl_error *error)
{
    download->path = hf_cache_blob(&download->repo->cache, download->file->hash, suffix);
    download->fd = hf_cache_create(download->path.text, error);
    return download->fd >= 0;
}

/* Opens HASH.incomplete, or a file with a random name if that cannot be locked. A second writer could
 * otherwise change the bytes after their hash was checked. */
static bool claim_partial(struct hub_download *download, sl_error *error)
{
    if (!open_partial(download, PARTIAL, error))
        return false;
    download->resumable = flock(download->fd, LOCK_EX | LOCK_NB) == 0;
    if (download->resumable)
        return true;
    close(download->fd);
    return open_partial(download, phrase(".%016" PRIx64 PARTIAL, os_random()).text, error);
}

static bool fetch_blob(struct hub_repo *repo, const struct hub_file *file, sl_error *error)
{
    struct hub_download download = {.repo = repo, .file = file};
    if (!claim_partial(&download, error))
        return false;
    disk_limit_caching(download.fd);
    struct path_text blob = hf_cache_blob(&repo->cache, file->hash, "");
    bool ok = fetch_and_verify(&download, error) &&
              (rename(download.path.text, blob.text) == 0 || hf_cache_fail(blob.text, error));
    if (!download.resumable || repo->moved) /* no later run could resume it */
        unlink(download.path.text);
    close(download.fd);
    return ok;
}

/* Waits for the lock file that huggingface_hub also uses for the blob. On a file system with no locks it goes
 * on without one, at the risk of a duplicate download. */
static bool wait_for_lock(const struct hub_repo *repo, const struct hub_file *file, int lock, sl_error *error)
{
    for (bool told = false; flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; told = true) {
        if (!told)
            observer_notice(repo->client.observer, "waiting for another download of %s", file->name);
        sl_progress progress = {SL_STAGE_DOWNLOAD, file->name, resumable_bytes(&repo->cache, file),
                                file->size};
        if (!hub_client_pause(repo->client.observer, progress, LOCK_POLL_MS, error))
            return false;
    }
    return true;
}

static bool has_file(const struct hf_cache *cache, const struct hub_file *file)
{
    return hf_cache_size(hf_cache_file(cache, file->name).text) == file->size;
}

static bool has_blob(const struct hf_cache *cache, const struct hub_file *file)
{
    return hf_cache_size(hf_cache_blob(cache, file->hash, "").text) == file->size;
}

static bool download_file(struct hub_repo *repo, const struct hub_file *file, sl_error *error)
{
    const struct hf_cache *cache = &repo->cache;
    int lock = hf_cache_create(path_format("%s/%s.lock", cache->locks.text, file->hash).text, error);
    if (lock < 0)
        return false;
    bool ok = wait_for_lock(repo, file, lock, error);
    if (ok && !has_file(cache, file))
        ok = (has_blob(cache, file) || fetch_blob(repo, file, error)) &&
             hf_cache_link(cache, file->hash, file->name, error);
    close(lock);
    return ok;
}

static bool check_space(const struct hf_cache *cache, const struct hub_file *files, size_t count,
                        sl_error *error)
{
    uint64_t needed = 0;
    for (size_t i = 0; i < count; i++)
        if (!has_file(cache, &files[i]) && !has_blob(cache, &files[i]) &&
            !checked_add(needed, files[i].size - resumable_bytes(cache, &files[i]), &needed))
            needed = UINT64_MAX;
    struct statvfs disk;
    if (statvfs(cache->folder.text, &disk) != 0 ||
        disk.f_blocks == 0) /* some FUSE file systems report no size */
        return true;
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    if (needed <= available)
        return true;
    return FAIL(error, SL_ERROR_IO,
                "the download needs %" PRIu64 " MiB but %s has %" PRIu64
                " MiB free; make room, or set HF_HOME to a larger disk",
                divide_up(needed, MIB), cache->folder.text, available / MIB);
}

bool repo_download(struct hub_repo *repo, sl_error *error)
{
    const struct hub_file *files = repo->described.items;
    bool ok = check_space(&repo->cache, files, repo->described.count, error);
    for (size_t i = 0; ok && i < repo->described.count; i++)
        ok = has_file(&repo->cache, &files[i]) || download_file(repo, &files[i], error);
    return ok;
}

bool repo_select(struct hub_repo *repo, const char *quant, sl_error *error)
{
    struct hub_selection *selection = &repo->selection;
    bool ok = list_files(repo, error) && selection_make(repo->name, &repo->files, quant, selection, error);
    if (ok && selection->checkpoint)
        ok = describe_all(repo, &selection->companions, error) && repo_download(repo, error) &&
             shards_of_checkpoint(repo->cache.snapshot.text, &repo->files, &selection->weights, error);
    return ok && describe_all(repo, &selection->weights, error);
}

/* Fetching the start of a file */

/* No lock is taken. Another process may be extending the file, but it writes the same bytes, and neither
 * leaves a gap. */
static bool store_start(void *context, uint64_t position, const char *bytes, size_t length, sl_error *error)
{
    const struct hub_download *download = context;
    return file_write_at(download->fd, position, bytes, length) || hf_cache_fail(download->path.text, error);
}

bool repo_fetch_start(struct hub_repo *repo, const struct hub_file *file, uint64_t end, sl_error *error)
{
    struct hub_download download = {.path = hf_cache_file(&repo->cache, file->name)};
    uint64_t held = hf_cache_size(download.path.text);
    if (held == SIZE_UNKNOWN)
        held = 0;
    else if (held >= MIN(end, file->size))
        return true;
    /* A GGUF header's length is unknown until it ends, so each request doubles the file, within bounds. */
    uint64_t step = MIN(MAX(held, 128 * KIB), 4 * MIB);
    end = MIN(MAX(end, held + step), file->size);

    download.fd = hf_cache_create(download.path.text, error);
    if (download.fd < 0)
        return false;
    struct hub_request request = {.item = file->name,
                                  .file = file,
                                  .store = store_start,
                                  .context = &download,
                                  .position = held,
                                  .end = end};
    bool ok = !end || request_file(repo, &request, &(struct hub_response){0}, error);
    close(download.fd);
    return ok;
}
