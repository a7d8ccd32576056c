#include "hub/http.h"

#include "base/arith.h"
#include "base/observer.h"
#include "base/os/os.h"
#include "hub/url.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    REDIRECT_LIMIT = 10,
    RETRY_LIMIT = 5,
    CONNECT_SECONDS = 20,
    FIRST_PAUSE_MS = 250,
    PAUSE_STEP_MS = 50,
    LONGEST_WAIT_SECONDS = 300, /* the window of the hub's rate limits */
    PREAMBLE_LIMIT = 256 * KIB, /* the headers of one try, and the bodies of its redirects */
};

struct http {
    const struct environment *environment;
    const sl_observer *observer;
    CURL *curl;
    char *origin;
    struct curl_slist *anonymous_headers, *hub_headers;
    bool has_token;
    bool answered; /* until the hub has, a failure to connect means no network, and retrying is no use */
    char detail[CURL_ERROR_SIZE];
};

enum outcome { PENDING, FINISHED, RETRY, FAILED };

/* One try at a request. A callback that stops libcurl sets `outcome`, and the error unless FINISHED. */
struct attempt {
    struct http *http;
    struct http_request *request;
    struct reply *reply;
    sl_error *error;
    enum outcome outcome;
    bool in_body, left_hub;
    size_t preamble;
    double heard_at;
};

static uint64_t end_of(const struct http_request *request)
{
    return request->end ? request->end : request->size;
}

static sl_progress progress_of(const struct http_request *request)
{
    return (sl_progress){SL_STAGE_DOWNLOAD, request->item, request->position, end_of(request)};
}

bool http_pause(const sl_observer *observer, sl_progress progress, unsigned milliseconds, sl_error *error)
{
    for (unsigned slept = 0; slept < milliseconds; slept += PAUSE_STEP_MS) {
        if (!observer_progress(observer, progress, error))
            return false;
        nanosleep(&(struct timespec){.tv_nsec = PAUSE_STEP_MS * 1000 * 1000}, NULL);
    }
    return true;
}

/* libcurl's callbacks */

static bool add_preamble(struct attempt *attempt, size_t length)
{
    attempt->preamble += length;
    if (attempt->preamble <= PREAMBLE_LIMIT)
        return true;
    attempt->outcome = FAILED;
    return FAIL(attempt->error, SL_ERROR_NETWORK,
                "the answer for %s has over %d bytes of headers and redirects; " NOT_A_HUB,
                attempt->request->item, PREAMBLE_LIMIT);
}

static size_t on_header(char *line, size_t size, size_t count, void *context)
{
    struct attempt *attempt = context;
    attempt->http->answered = true;
    reply_read_line(attempt->reply, line, size * count);
    return add_preamble(attempt, size * count) ? size * count : 0;
}

static bool is_success(const struct reply *reply)
{
    return reply->status == 200 || reply->status == 206;
}

bool http_file_changed(const struct http_request *request, const struct reply *reply)
{
    return is_success(reply) && request->hash && reply->hash[0] && strcmp(reply->hash, request->hash) != 0;
}

static enum outcome refuse_range(struct attempt *attempt)
{
    attempt->request->position = 0;
    error_set(attempt->error, SL_ERROR_NETWORK, "the server did not send the part of %s that was asked for",
              attempt->request->item);
    return RETRY;
}

static enum outcome start_body(struct attempt *attempt)
{
    struct http_request *request = attempt->request;
    if (!is_success(attempt->reply) || http_file_changed(request, attempt->reply))
        return FINISHED;
    if (attempt->reply->status == 200)
        request->position = 0;
    else if (attempt->reply->range_start != request->position)
        return refuse_range(attempt);
    attempt->in_body = true;
    return PENDING;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    struct attempt *attempt = context;
    struct http_request *request = attempt->request;
    size_t length = size * count;
    /* libcurl gives a redirect's target only after its body. */
    if (attempt->reply->status / 100 == 3)
        return add_preamble(attempt, length) ? length : 0;
    if (!attempt->in_body)
        attempt->outcome = start_body(attempt);
    if (attempt->outcome != PENDING)
        return 0;
    size_t wanted = request->end ? MIN(length, request->end - request->position) : length;
    if (!request->store(request->context, request->position, bytes, wanted, attempt->error)) {
        attempt->outcome = FAILED;
        return 0;
    }
    request->position += wanted;
    if (request->hash) /* only a file may take as long as it likes */
        attempt->heard_at = os_seconds();
    if (wanted < length) /* the server ignores the range */
        attempt->outcome = FINISHED;
    return wanted;
}

/* Called at least once a second. libcurl's own low-speed limit averages over several. */
static int on_tick(void *context, curl_off_t total, curl_off_t done, curl_off_t to_send, curl_off_t sent)
{
    (void)total, (void)done, (void)to_send, (void)sent;
    struct attempt *attempt = context;
    const struct environment *environment = attempt->http->environment;
    double patience = attempt->request->hash ? environment->stall_seconds : environment->metadata_seconds;
    if (attempt->outcome != PENDING)
        return 1;
    if (!observer_progress(attempt->http->observer, progress_of(attempt->request), attempt->error)) {
        attempt->outcome = FAILED;
    } else if (os_seconds() - attempt->heard_at > patience) {
        error_set(attempt->error, SL_ERROR_NETWORK, "%s kept %s waiting for %.0f s", environment->endpoint,
                  attempt->request->item, patience);
        attempt->outcome = RETRY;
    }
    return attempt->outcome != PENDING;
}

/* Requests */

static enum outcome explain_failure(const struct attempt *attempt, CURLcode code)
{
    const struct http *http = attempt->http;
    const char *detail = http->detail[0] ? http->detail : curl_easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
        error_set(attempt->error, SL_ERROR_NETWORK,
                  "cannot trust %s: %s; install ca-certificates, or set SSL_CERT_FILE to the right bundle",
                  http->environment->endpoint, detail);
        return FAILED;
    }
    if (!http->answered && (code == CURLE_COULDNT_RESOLVE_HOST || code == CURLE_COULDNT_RESOLVE_PROXY ||
                            code == CURLE_COULDNT_CONNECT || code == CURLE_OPERATION_TIMEDOUT)) {
        error_set(attempt->error, SL_ERROR_NETWORK,
                  "cannot reach %s for %s: %s; check the network and HF_ENDPOINT, or name a local model",
                  http->environment->endpoint, attempt->request->item, detail);
        return FAILED;
    }
    error_set(attempt->error, SL_ERROR_NETWORK, "fetching %s failed: %s", attempt->request->item, detail);
    return RETRY;
}

/* One exchange, with no redirect followed. */
static enum outcome exchange(struct attempt *attempt, const char *url)
{
    struct http *http = attempt->http;
    const struct http_request *request = attempt->request;
    char range[48];
    int length = snprintf(range, sizeof range, "%" PRIu64 "-", request->position);
    if (request->end)
        snprintf(range + length, sizeof range - length, "%" PRIu64, request->end - 1);
    curl_easy_setopt(http->curl, CURLOPT_URL, url);
    curl_easy_setopt(http->curl, CURLOPT_HTTPHEADER,
                     attempt->left_hub ? http->anonymous_headers : http->hub_headers);
    curl_easy_setopt(http->curl, request->store ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(http->curl, CURLOPT_RANGE, request->position || request->end ? range : NULL);
    curl_easy_setopt(http->curl, CURLOPT_HEADERDATA, attempt);
    curl_easy_setopt(http->curl, CURLOPT_WRITEDATA, attempt);
    curl_easy_setopt(http->curl, CURLOPT_XFERINFODATA, attempt);

    attempt->outcome = PENDING;
    attempt->heard_at = os_seconds();
    http->detail[0] = '\0';
    CURLcode code = curl_easy_perform(http->curl);
    if (attempt->outcome != PENDING)
        return attempt->outcome;
    return code == CURLE_OK ? FINISHED : explain_failure(attempt, code);
}

/* Where to go next, or NULL. A HEAD request ends as soon as the hub has described the file. */
static const char *redirect_of(const struct attempt *attempt)
{
    const struct reply *reply = attempt->reply;
    if (reply->status / 100 != 3 || (!attempt->request->store && reply->linked_hash && reply->linked_size))
        return NULL;
    char *target = NULL;
    curl_easy_getinfo(attempt->http->curl, CURLINFO_REDIRECT_URL, &target);
    return target;
}

/* Once a redirect has left the hub's origin, the token stays behind for good. */
static bool follow(struct attempt *attempt, const char *target, struct string *url)
{
    const struct http *http = attempt->http;
    char *origin = url_origin(target);
    bool allowed = origin && (url_is_secure(origin) || !url_is_secure(http->origin));
    attempt->left_hub |= !allowed || strcasecmp(origin, http->origin) != 0;
    free(origin);
    if (!allowed)
        return FAIL(attempt->error, SL_ERROR_NETWORK,
                    "%s redirects %s to an address that is not HTTPS; " NOT_A_HUB,
                    http->environment->endpoint, attempt->request->item);
    url->count = 0;
    return string_append(url, target, strlen(target), attempt->error);
}

static enum outcome judge(struct attempt *attempt)
{
    const struct http_request *request = attempt->request;
    long status = attempt->reply->status;
    if (status == 416 && request->position)
        return refuse_range(attempt);
    if (status == 408 || status == 429 || status >= 500) {
        error_set(attempt->error, SL_ERROR_NETWORK, "%s answered HTTP %ld for %s",
                  attempt->http->environment->endpoint, status, request->item);
        return RETRY;
    }
    if (attempt->left_hub && (status == 401 || status == 403)) {
        error_set(attempt->error, SL_ERROR_NETWORK,
                  "%s redirects %s to a host that refuses it (HTTP %ld), and that gets no token; " NOT_A_HUB,
                  attempt->http->environment->endpoint, request->item, status);
        return FAILED;
    }
    if (is_success(attempt->reply) && request->position < end_of(request) &&
        !http_file_changed(request, attempt->reply)) {
        error_set(attempt->error, SL_ERROR_NETWORK, "%s ended early", request->item);
        return RETRY;
    }
    return FINISHED;
}

static enum outcome chase(struct attempt *attempt, struct string *url)
{
    for (int redirects = 0; redirects <= REDIRECT_LIMIT; redirects++) {
        enum outcome outcome = exchange(attempt, url->items);
        if (outcome != FINISHED)
            return outcome;
        const char *target = redirect_of(attempt);
        if (!target)
            return judge(attempt);
        if (!follow(attempt, target, url))
            return FAILED;
    }
    error_set(attempt->error, SL_ERROR_NETWORK, "%s redirects in a loop; " NOT_A_HUB, attempt->request->item);
    return FAILED;
}

/* Every try starts at the hub, because the storage addresses that it gives out expire. */
static enum outcome try_once(struct http *http, struct http_request *request, struct reply *reply,
                             sl_error *error)
{
    struct attempt attempt = {.http = http, .request = request, .reply = reply, .error = error};
    struct string url = {0};
    *reply = (struct reply){0};
    if (!request->hash)
        request->position = 0;
    enum outcome outcome =
        url_build(http->environment->endpoint, request->path, &url, error) ? chase(&attempt, &url) : FAILED;
    free(url.items);
    return outcome;
}

bool http_fetch(struct http *http, struct http_request *request, struct reply *reply, sl_error *error)
{
    uint64_t furthest = request->position;
    for (unsigned retries = 0;; retries++) {
        enum outcome outcome = try_once(http, request, reply, error);
        if (outcome != RETRY)
            return outcome == FINISHED;
        /* A long download may break any number of times, as long as it gets further. */
        if (request->hash && request->position > furthest) {
            furthest = request->position;
            retries = 0;
        }
        if (retries == RETRY_LIMIT || reply->wait_seconds > LONGEST_WAIT_SECONDS) {
            sl_error cause = *error;
            return FAIL(error, SL_ERROR_NETWORK, "%s; try again later, and the download will resume",
                        cause.message);
        }
        if (reply->wait_seconds)
            observer_notice(http->observer, "%s, and asks for a wait of %u s", error->message,
                            reply->wait_seconds);
        unsigned pause = reply->wait_seconds * 1000 + (FIRST_PAUSE_MS << retries);
        if (!http_pause(http->observer, progress_of(request), pause, error))
            return false;
    }
}

/* Opening */

static bool prepare_headers(struct http *http, sl_error *error)
{
    /* Sizes and ranges must count the file's own bytes. */
    static const char identity[] = "Accept-Encoding: identity", bearer[] = "Authorization: Bearer ";
    http->anonymous_headers = curl_slist_append(NULL, identity);
    http->hub_headers = curl_slist_append(NULL, identity);
    struct string line = {0};
    bool ok = ((http->anonymous_headers && http->hub_headers) || FAIL_MEMORY(error)) &&
              string_append(&line, bearer, strlen(bearer), error) &&
              environment_token(http->environment, &line, error);
    http->has_token = line.count > strlen(bearer);
    ok = ok && (!http->has_token || curl_slist_append(http->hub_headers, line.items) || FAIL_MEMORY(error));
    free(line.items);
    return ok;
}

static bool prepare(struct http *http, sl_error *error)
{
    const struct environment *environment = http->environment;
    CURL *curl = http->curl = curl_easy_init();
    if (!curl)
        return FAIL_MEMORY(error);
    http->origin = url_origin(environment->endpoint);
    if (!http->origin)
        return FAIL(error, SL_ERROR_ARGUMENT, "HF_ENDPOINT is %s; set it to an address like https://host",
                    environment->endpoint);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "sluice/" SLUICE_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, http->detail);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)(256 * KIB));
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (environment->certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, environment->certificates);
    if (environment->certificate_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, environment->certificate_folder);
    return prepare_headers(http, error);
}

struct http *http_open(const struct environment *environment, const sl_observer *observer, sl_error *error)
{
    struct http *http = allocate(1, sizeof *http, error);
    if (!http)
        return NULL;
    *http = (struct http){.environment = environment, .observer = observer};
    if (prepare(http, error))
        return http;
    http_close(http);
    return NULL;
}

void http_close(struct http *http)
{
    if (!http)
        return;
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->anonymous_headers);
    curl_slist_free_all(http->hub_headers);
    free(http->origin);
    free(http);
}

bool http_has_token(const struct http *http)
{
    return http->has_token;
}
