#include "hub/client.h"

#include "base/arith.h"
#include "base/os/os.h"

#include <ctype.h>
#include <inttypes.h>
#include <limits.h>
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
    PREAMBLE_LIMIT = 256 * KIB, /* for the headers of one attempt and the bodies of its redirects */
};

enum hub_outcome { PENDING, FINISHED, RETRY, FAILED };

/* One attempt at a request, with its redirects. A callback that stops libcurl sets `outcome`, and also the
 * error unless the outcome is FINISHED. */
struct hub_attempt {
    struct hub_client *client;
    struct hub_request *request;
    struct hub_response *response;
    sl_error *error;
    enum hub_outcome outcome;
    bool in_body;
    bool left_hub;   /* a redirect has led to another origin */
    size_t preamble; /* see PREAMBLE_LIMIT */
    double heard_at; /* the timeout counts from here */
};

static uint64_t end_of(const struct hub_request *request)
{
    return request->end || !request->file ? request->end : request->file->size;
}

static sl_progress progress_of(const struct hub_request *request)
{
    return (sl_progress){SL_STAGE_DOWNLOAD, request->item, request->position, end_of(request)};
}

bool hub_client_pause(const sl_observer *observer, sl_progress progress, unsigned milliseconds,
                      sl_error *error)
{
    for (unsigned slept = 0; slept < milliseconds; slept += PAUSE_STEP_MS) {
        if (!observer_progress(observer, progress, error))
            return false;
        nanosleep(&(struct timespec){.tv_nsec = PAUSE_STEP_MS * 1000 * 1000}, NULL);
    }
    return true;
}

/* URLs */

/* Returns "scheme://host:port" for the caller to free, or NULL unless the URL is HTTP or HTTPS. It uses
 * libcurl's own parser, so the host that is checked is the one that libcurl connects to. */
static char *url_origin(const char *url)
{
    char *scheme = NULL, *host = NULL, *port = NULL, *origin = NULL;
    CURLU *parts = curl_url();
    if (parts && curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK &&
        (strcmp(scheme, "http") == 0 || strcmp(scheme, "https") == 0))
        origin = string_format(&(sl_error){0}, "%s://%s:%s", scheme, host, port);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return origin;
}

/* Appends the endpoint as it is, and the path percent-encoded. */
static bool url_build(const char *endpoint, const char *path, struct string *url, sl_error *error)
{
    bool ok = string_append_text(url, endpoint, error);
    for (const unsigned char *c = (const unsigned char *)path; ok && *c; c++) {
        char piece[4];
        bool plain = (*c < 128 && isalnum(*c)) || strchr("/-._~", *c);
        ok = string_append(url, piece, snprintf(piece, sizeof piece, plain ? "%c" : "%%%02X", *c), error);
    }
    return ok;
}

/* Response headers */

static uint64_t parse_size(const char *text)
{
    uint64_t size = isdigit((unsigned char)*text) ? strtoull(text, NULL, 10) : SIZE_UNKNOWN;
    return size <= INT64_MAX ? size : SIZE_UNKNOWN;
}

/* Leaves `hash` empty unless the ETag is a SHA-1 or a SHA-256. */
static void parse_etag(char *text, char *hash)
{
    if (text_starts_with(text, "W/"))
        text += 2;
    if (*text == '"')
        text++;
    text[strcspn(text, "\"")] = '\0';
    size_t length = is_hex_hash(text, SHA1_DIGITS) || is_hex_hash(text, SHA256_DIGITS) ? strlen(text) : 0;
    memcpy(hash, text, length);
    hash[length] = '\0';
}

/* RateLimit: "api";r=0;t=55 means that no requests remain for 55 seconds. */
static const char *rate_limit_reset(const char *limit)
{
    const char *remaining = strstr(limit, "r="), *reset = strstr(limit, "t=");
    return remaining && reset && parse_size(remaining + 2) == 0 ? reset + 2 : "";
}

/* A date in place of a number of seconds is ignored. */
static void note_wait(struct hub_response *response, const char *text)
{
    uint64_t seconds = parse_size(text);
    if (response->status >= 400 && seconds != SIZE_UNKNOWN)
        response->wait_seconds = (unsigned)MIN(seconds, UINT_MAX);
}

static void start_response(struct hub_response *response, const char *status_line)
{
    response->status = strtol(status_line + strcspn(status_line, " "), NULL, 10);
    response->range_start = SIZE_UNKNOWN;
    if (!response->linked_hash)
        response->hash[0] = '\0';
    if (!response->linked_size)
        response->size = SIZE_UNKNOWN;
}

static void read_header(struct hub_response *response, const char *name, char *value)
{
    if (!response->linked_hash && strcasecmp(name, "x-linked-etag") == 0) {
        parse_etag(value, response->hash);
        response->linked_hash = true;
    } else if (!response->linked_hash && strcasecmp(name, "etag") == 0) {
        parse_etag(value, response->hash);
    } else if (!response->linked_size && strcasecmp(name, "x-linked-size") == 0) {
        response->size = parse_size(value);
        response->linked_size = true;
    } else if (!response->linked_size && strcasecmp(name, "content-length") == 0) {
        response->size = parse_size(value);
    } else if (strcasecmp(name, "content-range") == 0 && text_starts_with(value, "bytes ")) {
        response->range_start = parse_size(value + 6);
    } else if (!response->commit[0] && strcasecmp(name, "x-repo-commit") == 0 &&
               is_hex_hash(value, SHA1_DIGITS)) {
        memcpy(response->commit, value, sizeof response->commit);
    } else if (strcasecmp(name, "retry-after") == 0) {
        note_wait(response, value);
    } else if (strcasecmp(name, "ratelimit") == 0) {
        note_wait(response, rate_limit_reset(value));
    } else if (strcasecmp(name, "x-error-code") == 0) {
        response->gated = strcmp(value, "GatedRepo") == 0;
    }
}

/* `line` is a header, or the status line that starts the next response. */
static void read_line(struct hub_response *response, const char *line, size_t length)
{
    char text[128] = ""; /* the headers that matter are shorter */
    while (length && isspace((unsigned char)line[length - 1]))
        length--;
    memcpy(text, line, MIN(length, sizeof text - 1));
    char *colon = strchr(text, ':');
    if (text_starts_with(text, "HTTP/")) {
        start_response(response, text);
    } else if (colon) {
        *colon = '\0';
        read_header(response, text, colon + 1 + strspn(colon + 1, " \t"));
    }
}

/* libcurl's callbacks */

static bool add_preamble(struct hub_attempt *attempt, size_t length)
{
    attempt->preamble += length;
    if (attempt->preamble <= PREAMBLE_LIMIT)
        return true;
    attempt->outcome = FAILED;
    return FAIL(attempt->error, SL_ERROR_NETWORK,
                "the answer for %s has over %d bytes of headers and redirects; " NOT_A_HUB,
                attempt->request->item, PREAMBLE_LIMIT);
}

static bool is_success(const struct hub_response *response)
{
    return response->status == 200 || response->status == 206;
}

static size_t on_header(char *line, size_t size, size_t count, void *context)
{
    struct hub_attempt *attempt = context;
    struct hub_response *response = attempt->response;
    const struct hub_file *file = attempt->request->file;
    attempt->client->answered = true;
    read_line(response, line, size * count);
    response->file_changed =
        file && is_success(response) && response->hash[0] && strcmp(response->hash, file->hash) != 0;
    return add_preamble(attempt, size * count) ? size * count : 0;
}

static enum hub_outcome refuse_range(struct hub_attempt *attempt)
{
    attempt->request->position = 0;
    error_set(attempt->error, SL_ERROR_NETWORK, "the server did not send the part of %s that was asked for",
              attempt->request->item);
    return RETRY;
}

static enum hub_outcome start_body(struct hub_attempt *attempt)
{
    struct hub_request *request = attempt->request;
    if (!is_success(attempt->response) || attempt->response->file_changed)
        return FINISHED;
    if (attempt->response->status == 200)
        request->position = 0;
    else if (attempt->response->range_start != request->position)
        return refuse_range(attempt);
    attempt->in_body = true;
    return PENDING;
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context)
{
    struct hub_attempt *attempt = context;
    struct hub_request *request = attempt->request;
    size_t length = size * count;
    /* A redirect's body is read and dropped, because libcurl gives the target only after it. */
    if (attempt->response->status / 100 == 3)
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
    if (request->file) /* a download times out when it stalls, and any other request in total */
        attempt->heard_at = os_seconds();
    if (wanted < length) /* the server ignores the range */
        attempt->outcome = FINISHED;
    return wanted;
}

/* Reports progress and enforces the timeout. libcurl calls it at least once a second. libcurl's own low-speed
 * limit is not used, because it averages over several seconds. */
static int on_progress(void *context, curl_off_t total, curl_off_t done, curl_off_t to_send, curl_off_t sent)
{
    (void)total, (void)done, (void)to_send, (void)sent;
    struct hub_attempt *attempt = context;
    const struct hf_environment *environment = attempt->client->environment;
    double timeout = attempt->request->file ? environment->stall_seconds : environment->metadata_seconds;
    if (attempt->outcome != PENDING)
        return 1;
    if (!observer_progress(attempt->client->observer, progress_of(attempt->request), attempt->error)) {
        attempt->outcome = FAILED;
    } else if (os_seconds() - attempt->heard_at > timeout) {
        error_set(attempt->error, SL_ERROR_NETWORK, "%s kept %s waiting for %.0f s",
                  environment->endpoint.text, attempt->request->item, timeout);
        attempt->outcome = RETRY;
    }
    return attempt->outcome != PENDING;
}

/* Requests */

static enum hub_outcome explain_failure(const struct hub_attempt *attempt, CURLcode code)
{
    const struct hub_client *client = attempt->client;
    const char *detail = client->detail[0] ? client->detail : curl_easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
        error_set(attempt->error, SL_ERROR_NETWORK,
                  "cannot trust %s: %s; install ca-certificates, or set SSL_CERT_FILE to the right bundle",
                  client->environment->endpoint.text, detail);
        return FAILED;
    }
    if (!client->answered && (code == CURLE_COULDNT_RESOLVE_HOST || code == CURLE_COULDNT_RESOLVE_PROXY ||
                              code == CURLE_COULDNT_CONNECT || code == CURLE_OPERATION_TIMEDOUT)) {
        error_set(attempt->error, SL_ERROR_NETWORK,
                  "cannot reach %s for %s: %s; check the network and HF_ENDPOINT, or name a local model",
                  client->environment->endpoint.text, attempt->request->item, detail);
        return FAILED;
    }
    error_set(attempt->error, SL_ERROR_NETWORK, "fetching %s failed: %s", attempt->request->item, detail);
    return RETRY;
}

/* Sends one request and reads its response, without following a redirect. */
static enum hub_outcome perform(struct hub_attempt *attempt, const char *url)
{
    struct hub_client *client = attempt->client;
    const struct hub_request *request = attempt->request;
    char range[48];
    int length = snprintf(range, sizeof range, "%" PRIu64 "-", request->position);
    if (request->end)
        snprintf(range + length, sizeof range - length, "%" PRIu64, request->end - 1);
    curl_easy_setopt(client->curl, CURLOPT_URL, url);
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER,
                     attempt->left_hub ? client->anonymous_headers : client->hub_headers);
    curl_easy_setopt(client->curl, request->store ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(client->curl, CURLOPT_RANGE, request->position || request->end ? range : NULL);
    curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, attempt);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, attempt);
    curl_easy_setopt(client->curl, CURLOPT_XFERINFODATA, attempt);

    attempt->outcome = PENDING;
    attempt->heard_at = os_seconds();
    client->detail[0] = '\0';
    CURLcode code = curl_easy_perform(client->curl);
    if (attempt->outcome != PENDING)
        return attempt->outcome;
    return code == CURLE_OK ? FINISHED : explain_failure(attempt, code);
}

/* Returns the URL to follow, or NULL. A HEAD request stops as soon as the hub has described the file. */
static const char *redirect_of(const struct hub_attempt *attempt)
{
    const struct hub_response *response = attempt->response;
    if (response->status / 100 != 3 ||
        (!attempt->request->store && response->linked_hash && response->linked_size))
        return NULL;
    char *target = NULL;
    curl_easy_getinfo(attempt->client->curl, CURLINFO_REDIRECT_URL, &target);
    return target;
}

/* Refuses a downgrade from HTTPS. Once a redirect has left the hub's origin, the token is not sent again,
 * even if a later redirect leads back. */
static bool accept_redirect(struct hub_attempt *attempt, const char *target, struct string *url)
{
    const struct hub_client *client = attempt->client;
    char *origin = url_origin(target);
    bool allowed =
        origin && (text_starts_with(origin, "https:") || !text_starts_with(client->origin, "https:"));
    attempt->left_hub |= !allowed || strcasecmp(origin, client->origin) != 0;
    free(origin);
    if (!allowed)
        return FAIL(attempt->error, SL_ERROR_NETWORK,
                    "%s redirects %s to an address that is not HTTPS; " NOT_A_HUB,
                    client->environment->endpoint.text, attempt->request->item);
    url->count = 0;
    return string_append_text(url, target, attempt->error);
}

static enum hub_outcome check_final_response(struct hub_attempt *attempt)
{
    const struct hub_request *request = attempt->request;
    long status = attempt->response->status;
    if (status == 416 && request->position)
        return refuse_range(attempt);
    if (status == 408 || status == 429 || status >= 500) {
        error_set(attempt->error, SL_ERROR_NETWORK, "%s answered HTTP %ld for %s",
                  attempt->client->environment->endpoint.text, status, request->item);
        return RETRY;
    }
    if (attempt->left_hub && (status == 401 || status == 403)) {
        error_set(attempt->error, SL_ERROR_NETWORK,
                  "%s redirects %s to a host that refuses it (HTTP %ld), and that gets no token; " NOT_A_HUB,
                  attempt->client->environment->endpoint.text, request->item, status);
        return FAILED;
    }
    if (is_success(attempt->response) && request->position < end_of(request) &&
        !attempt->response->file_changed) {
        error_set(attempt->error, SL_ERROR_NETWORK, "%s ended early", request->item);
        return RETRY;
    }
    return FINISHED;
}

static enum hub_outcome follow_redirects(struct hub_attempt *attempt, struct string *url)
{
    for (int redirects = 0; redirects <= REDIRECT_LIMIT; redirects++) {
        enum hub_outcome outcome = perform(attempt, url->items);
        if (outcome != FINISHED)
            return outcome;
        const char *target = redirect_of(attempt);
        if (!target)
            return check_final_response(attempt);
        if (!accept_redirect(attempt, target, url))
            return FAILED;
    }
    error_set(attempt->error, SL_ERROR_NETWORK, "%s redirects in a loop; " NOT_A_HUB, attempt->request->item);
    return FAILED;
}

/* Every attempt starts at the hub, because the storage URLs that it gives out expire. */
static enum hub_outcome try_once(struct hub_client *client, struct hub_request *request,
                                 struct hub_response *response, sl_error *error)
{
    struct hub_attempt attempt = {.client = client, .request = request, .response = response, .error = error};
    struct string url = {0};
    *response = (struct hub_response){0};
    if (!request->file)
        request->position = 0;
    enum hub_outcome outcome = url_build(client->environment->endpoint.text, request->path, &url, error)
                                   ? follow_redirects(&attempt, &url)
                                   : FAILED;
    free(url.items);
    return outcome;
}

/* The client */

static bool make_request_headers(struct hub_client *client, sl_error *error)
{
    /* Compression is refused, so that sizes and ranges count the file's own bytes. */
    static const char identity[] = "Accept-Encoding: identity", bearer[] = "Authorization: Bearer ";
    client->anonymous_headers = curl_slist_append(NULL, identity);
    client->hub_headers = curl_slist_append(NULL, identity);
    struct string line = {0};
    bool ok = ((client->anonymous_headers && client->hub_headers) || FAIL_MEMORY(error)) &&
              string_append_text(&line, bearer, error) &&
              environment_token(client->environment, &line, error);
    client->has_token = line.count > strlen(bearer);
    ok = ok &&
         (!client->has_token || curl_slist_append(client->hub_headers, line.items) || FAIL_MEMORY(error));
    free(line.items);
    return ok;
}

static bool open_client(struct hub_client *client, sl_error *error)
{
    const struct hf_environment *environment = client->environment;
    CURL *curl = client->curl = curl_easy_init();
    if (!curl)
        return FAIL_MEMORY(error);
    client->origin = url_origin(environment->endpoint.text);
    if (!client->origin)
        return FAIL(error, SL_ERROR_ARGUMENT, "HF_ENDPOINT is %s; set it to an address like https://host",
                    environment->endpoint.text);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "sluice/" SLUICE_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->detail);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)(256 * KIB));
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (environment->certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, environment->certificates);
    if (environment->certificate_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, environment->certificate_folder);
    return make_request_headers(client, error);
}

void hub_client_close(struct hub_client *client)
{
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->anonymous_headers);
    curl_slist_free_all(client->hub_headers);
    free(client->origin);
}

bool hub_client_fetch(struct hub_client *client, struct hub_request *request, struct hub_response *response,
                      sl_error *error)
{
    if (!client->curl && !open_client(client, error))
        return false;
    uint64_t furthest = request->position;
    for (unsigned retries = 0;; retries++) {
        enum hub_outcome outcome = try_once(client, request, response, error);
        if (outcome != RETRY)
            return outcome == FINISHED;
        /* A download may break off any number of times, as long as each attempt gets further. */
        if (request->file && request->position > furthest) {
            furthest = request->position;
            retries = 0;
        }
        if (retries == RETRY_LIMIT || response->wait_seconds > LONGEST_WAIT_SECONDS) {
            sl_error cause = *error;
            return FAIL(error, SL_ERROR_NETWORK, "%s; try again later, and the download will resume",
                        cause.message);
        }
        if (response->wait_seconds)
            observer_notice(client->observer, "%s, and asks for a wait of %u s", error->message,
                            response->wait_seconds);
        unsigned pause = response->wait_seconds * 1000 + (FIRST_PAUSE_MS << retries);
        if (!hub_client_pause(client->observer, progress_of(request), pause, error))
            return false;
    }
}
