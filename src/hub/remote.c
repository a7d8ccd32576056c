#include "hub/remote.h"

#include "base/arith.h"
#include "base/json/scan.h"
#include "hub/choice.h"

#include <stdlib.h>
#include <string.h>

enum { LISTING_LIMIT = 16 * MIB, FILE_LIMIT = 20000, COMPANION_LIMIT = 128 * MIB };

/* `name` is the file that was asked for, or NULL for the listing. */
static bool check_status(const struct remote *remote, const struct reply *reply, const char *name,
                         sl_error *error)
{
    const char *repo = remote->repo;
    const char *advice = http_has_token(remote->http) ? "check that the token in HF_TOKEN or the token file "
                                                        "is valid and has access"
                                                      : "set HF_TOKEN to an access token";
    bool refused = reply->status == 401 || reply->status == 403;
    if (reply->status == 200 || reply->status == 206)
        return true;
    if (refused && (reply->gated || name || reply->status == 403))
        return FAIL(error, SL_ERROR_NETWORK,
                    "%s is gated or private (HTTP %ld); accept its terms on its page on the hub, and %s",
                    repo, reply->status, advice);
    if (reply->status == 404 && name)
        return FAIL(error, SL_ERROR_NOT_FOUND, "%s lacks its file %s (HTTP 404); try another repository",
                    repo, name);
    /* The hub answers 401 for a repository that does not exist, so as not to reveal private ones. */
    if (refused || reply->status == 404)
        return FAIL(error, SL_ERROR_NOT_FOUND,
                    "%s is neither a local path nor a repository on the hub (HTTP %ld); check the name, or "
                    "if it is private, %s",
                    repo, reply->status, advice);
    return FAIL(error, SL_ERROR_NETWORK, "the hub answered HTTP %ld for %s; " NOT_A_HUB, reply->status,
                name ? name : repo);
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
    for (struct text_span draft_model; ok && json_scan_next(&scan, NULL, &draft_model); name.count = 0) {
        scan.failed = !json_scan_string(json_scan_member(draft_model, "rfilename"), &name, error);
        if (!scan.failed && path_stays_inside(name.items, name.count) && choice_may_need(name.items))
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

bool remote_list(struct remote *remote, struct names *out, sl_error *error)
{
    struct string text = {0};
    struct reply reply;
    char *path = string_format(error, "/api/models/%s/revision/main", remote->repo);
    struct http_request request = {path, remote->repo, .store = store_listing, .context = &text};
    bool ok = path && string_append(&text, "", 0, error) &&
              http_fetch(remote->http, &request, &reply, error) &&
              check_status(remote, &reply, NULL, error) && scan_listing(remote->repo, &text, out, error);
    free(path);
    free(text.items);
    return ok;
}

/* Files are asked for by branch, not by commit, since mirrors keep only the branch. */
static bool request_file(struct remote *remote, struct http_request *request, struct reply *reply,
                         sl_error *error)
{
    char *path = string_format(error, "/%s/resolve/main/%s", remote->repo, request->item);
    request->path = path;
    bool ok = path && http_fetch(remote->http, request, reply, error);
    bool described = ok && !request->store && reply->status / 100 == 3 && reply->linked_hash;
    ok = described || (ok && check_status(remote, reply, request->item, error));
    request->path = NULL;
    free(path);
    return ok;
}

static bool fail_moved(struct remote *remote, sl_error *error)
{
    remote->moved = true;
    return FAIL(error, SL_ERROR_NETWORK, "%s keeps changing on the hub; try again later", remote->repo);
}

bool remote_describe(struct remote *remote, const char *name, struct remote_file *out, sl_error *error)
{
    struct reply reply;
    if (!request_file(remote, &(struct http_request){.item = name}, &reply, error))
        return false;
    const char *lacking = !reply.commit[0]             ? "commit"
                          : !reply.hash[0]             ? "hash"
                          : reply.size == SIZE_UNKNOWN ? "size"
                                                       : NULL;
    if (lacking)
        return FAIL(error, SL_ERROR_NETWORK, "the hub gave no valid %s for %s; " NOT_A_HUB, lacking, name);
    if (reply.size > COMPANION_LIMIT && choice_is_companion(name))
        return FAIL(error, SL_ERROR_FORMAT,
                    "%s of %s is over %d MiB, though it holds no weights; try another repository", name,
                    remote->repo, (int)(COMPANION_LIMIT / MIB));
    if (remote->commit[0] && strcmp(remote->commit, reply.commit) != 0)
        return fail_moved(remote, error);
    memcpy(remote->commit, reply.commit, sizeof remote->commit);
    *out = (struct remote_file){.name = name, .size = reply.size};
    memcpy(out->hash, reply.hash, sizeof out->hash);
    return true;
}

bool remote_fetch(struct remote *remote, const struct remote_file *file, struct http_request *request,
                  sl_error *error)
{
    struct reply reply;
    request->item = file->name;
    request->hash = file->hash;
    request->size = file->size;
    return request_file(remote, request, &reply, error) &&
           (!http_file_changed(request, &reply) || fail_moved(remote, error));
}
