/* All that uses libmicrohttpd: routing, uploads and responses. */
#include "base/ledger.h"
#include "base/os/os.h"
#include "base/os/thread.h"
#include "protocol/response.h"
#include "server/admin/page.h"
#include "server/server.h"

#include <math.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum {
    STREAM_BLOCK = 4096,
    UPLOAD_COPIES = 2,
    BODY_COPIES = 5,              /* the upload's copies, and the fewest that a route makes */
    DRAIN_LIMIT = 2 * BODY_LIMIT, /* of a refused body */
    HEAD_BYTES = 32 * KIB,        /* a connection's buffer, which the request line and the headers must fit */
    SLOWEST_UPLOAD = 16 * KIB,    /* bytes a second */
};

static const double REFUSAL_LOG_SECONDS = 60;

struct route {
    const char *method, *path; /* a path with a last slash, other than "/", takes a name after it */
    bool (*run)(struct http_request *http);
    const struct protocol *protocol; /* default: Chat Completions, for the form of errors */
    enum auth_need need;             /* default: the key */
    bool takes_bytes;                /* the body is not JSON */
};

static const struct route routes[] = {
    {"POST", "/v1/chat/completions", route_generate, .protocol = &openai_chat_protocol},
    {"POST", "/v1/completions", route_generate, .protocol = &openai_completions_protocol},
    {"POST", "/v1/responses", route_generate, .protocol = &openai_responses_protocol},
    {"POST", "/v1/messages", route_generate, .protocol = &anthropic_protocol},
    {"POST", "/v1/messages/count_tokens", route_count_tokens, .protocol = &anthropic_protocol},
    {"GET", "/v1/models", .run = route_models},
    {"GET", "/v1/models/", .run = route_models},
    {"GET", "/health", route_health, .need = AUTH_NOTHING},
    {"GET", "/metrics", .run = route_metrics},
    {"GET", "/machine", .run = route_machine},
    {"GET", "/engine", .run = route_engine},
    {"POST", "/text/decode", route_decode, .takes_bytes = true},
    {"GET", "/admin/models", route_local_models, .need = AUTH_KEY_OR_ADMIN_TOKEN},
    {"POST", "/admin/plan", route_plan, .need = AUTH_KEY_OR_ADMIN_TOKEN},
    {"POST", "/admin/pull", route_pull, .need = AUTH_KEY_OR_ADMIN_TOKEN},
    {"POST", "/admin/load", route_load, .need = AUTH_KEY_OR_ADMIN_TOKEN},
    {"POST", "/admin/load/cancel", route_cancel_load, .need = AUTH_KEY_OR_ADMIN_TOKEN},
    {"POST", "/admin/unload", route_unload, .need = AUTH_KEY_OR_ADMIN_TOKEN},
    {"GET", "/", route_page, .need = AUTH_NOTHING},
    {"GET", "/web/", route_page, .need = AUTH_NOTHING},
};

/* A request's memory */

/* What json-c takes for each byte of a body: the string, and its parser's growing copy of it. */
enum { JSON_COPIES = 3 };

/* This much of a reply goes straight to the socket, which the connection's own part of the budget covers. */
enum { SHORT_REPLY_BYTES = 8 * KIB };

bool http_request_hold(struct http_request *http, uint64_t bytes)
{
    return request_memory_hold(&http->server->worker.request_memory, &http->held, bytes, &http->failure);
}

void http_request_release(struct http_request *http, uint64_t bytes)
{
    request_memory_release(&http->server->worker.request_memory, &http->held, bytes);
}

bool http_request_check_client(struct http_request *http)
{
    return !os_peer_closed(http->connection->socket) ||
           REFUSE(&http->failure, HTTP_BAD_REQUEST, "the client left, so its request was cancelled");
}

/* Sets `json`, and frees the body. */
static bool parse_body(struct http_request *http)
{
    struct string *body = &http->body;
    uint64_t uploaded = http->held;
    if (!body->count)
        return true;
    if (!json_decode_wide_escapes(body, "the request", &http->failure.error) ||
        !http_request_hold(http, json_tree_bytes(body) + JSON_COPIES * body->count))
        return false;
    http->json = json_parse_object(body->items, body->count, "the request", &http->failure.error);
    http_request_release(http, uploaded + (JSON_COPIES - 1) * body->count);
    free(body->items);
    *body = (struct string){0};
    return http->json != NULL;
}

/* Frees all but the reply, before its end is sent, since the client may ask again at once. */
static void finish_request(struct http_request *http)
{
    if (http->finished)
        return;
    http->finished = true;
    if (http->stream)
        response_stream_finish(http->stream);
    json_object_put(http->json);
    free(http->body.items);
    uint64_t kept = saturating_sub(http->reply.text.capacity, SHORT_REPLY_BYTES);
    http_request_release(http, saturating_sub(http->held, kept));
}

/* Receiving a request */

const char *http_request_header(const struct http_request *http, const char *name)
{
    return MHD_lookup_connection_value(http->mhd, MHD_HEADER_KIND, name);
}

/* The client has this long for a request's head, and again for its body, with more as that comes in. */
static double next_deadline(const sl_server *server)
{
    return os_seconds() + server->options.idle_seconds;
}

static const struct route *find_route(const char *path)
{
    for (const struct route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t length = strlen(route->path);
        bool takes_name = length > 1 && route->path[length - 1] == '/';
        if (strncmp(route->path, path, length) == 0 && (takes_name || !path[length]))
            return route;
    }
    return NULL;
}

/* Refuses a body that would not fit even with no other request running. */
static bool check_size(struct http_request *http, uint64_t bytes)
{
    uint64_t memory_bytes = http->server->worker.request_memory.bytes;
    if (bytes > BODY_LIMIT)
        return REFUSE(&http->failure, HTTP_TOO_LARGE, "the request is larger than %s; send less",
                      size_text(BODY_LIMIT).text);
    return BODY_COPIES * bytes <= memory_bytes ||
           REFUSE(&http->failure, HTTP_TOO_LARGE,
                  "the request is too large for the %s of the budget that "
                  "requests share; send less, or raise the budget",
                  size_text(memory_bytes).text);
}

static uint64_t declared_length(const struct http_request *http)
{
    const char *length = http_request_header(http, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return length ? strtoull(length, NULL, 10) : 0;
}

static bool admit(struct http_request *http, const char *method)
{
    const struct route *route = find_route(http->path);
    http->route = route;
    http->protocol = route && route->protocol ? route->protocol : &openai_chat_protocol;
    http->preflight = route && strcmp(method, "OPTIONS") == 0;
    enum auth_need need = route ? route->need : AUTH_KEY;
    if (!auth_check(http, http->preflight ? AUTH_NOTHING : need))
        return false;
    if (!route)
        return REFUSE(&http->failure, HTTP_NOT_FOUND,
                      "this server does not offer %.200s; its APIs are /v1/chat/completions, "
                      "/v1/completions, /v1/responses, /v1/messages and /v1/models",
                      http->path);
    if (!http->preflight && !text_equals(text_equals(method, "HEAD") ? "GET" : method, route->method))
        return REFUSE(&http->failure, HTTP_WRONG_METHOD, "%s does not take that method; use %s", route->path,
                      route->method);
    return check_size(http, declared_length(http));
}

static void count_upload(struct http_request *http, size_t length)
{
    http->received += length;
    http->connection->due = http->connection->due + (double)length / SLOWEST_UPLOAD;
}

/* libmicrohttpd cannot answer in the middle of a body, so one that is refused there is read to its end. A
 * body that found the request memory busy may yet prove too large, and must then not be told to try again. */
static void receive(struct http_request *http, const char *bytes, size_t length)
{
    count_upload(http, length);
    bool may_fit = !http->refused || http->failure.status == HTTP_BUSY;
    if (may_fit && !check_size(http, http->received))
        http->refused = true;
    if (!http->refused)
        http->refused = !http_request_hold(http, UPLOAD_COPIES * length) ||
                        !string_append(&http->body, bytes, length, &http->failure.error);
    if (http->refused) {
        free(http->body.items);
        http->body = (struct string){0};
        http_request_release(http, http->held); /* the body is all that it holds */
    }
}

/* Closing a socket that has unread bytes resets the connection, and a client that is still sending would see
 * that and not the refusal. So its body is read and dropped until it closes, or is hung up on. */
static void drain(struct http_request *http)
{
    char bytes[STREAM_BLOCK];
    struct pollfd watch = {http->connection->socket, .events = POLLIN};
    while (http->received <= DRAIN_LIMIT && poll(&watch, 1, -1) > 0) {
        ssize_t count = recv(watch.fd, bytes, sizeof bytes, 0);
        if (count <= 0)
            return;
        count_upload(http, (size_t)count);
    }
}

/* Responding */

static ssize_t read_stream(void *context, uint64_t position, char *out, size_t size)
{
    (void)position;
    struct http_request *http = context;
    bool over;
    size_t count = response_stream_read(http->stream, out, size, &over);
    if (over)
        finish_request(http);
    if (count)
        return (ssize_t)count;
    return http->reply.failed ? MHD_CONTENT_READER_END_WITH_ERROR : MHD_CONTENT_READER_END_OF_STREAM;
}

static void add_cors_headers(const struct http_request *http, struct MHD_Response *response)
{
    const char *wanted = http_request_header(http, "Access-Control-Request-Headers");
    if (!http->allowed_origin)
        return;
    MHD_add_response_header(response, "Access-Control-Allow-Origin", http->allowed_origin);
    MHD_add_response_header(response, "Vary", "Origin");
    if (http->preflight && wanted)
        MHD_add_response_header(response, "Access-Control-Allow-Headers", wanted);
}

static struct MHD_Response *create_response(struct http_request *http)
{
    if (http->streams)
        return MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_stream, http, NULL);
    const char *fixed = http->fixed_reply;
    if (fixed)
        return MHD_create_response_from_buffer(strlen(fixed), (void *)fixed, MHD_RESPMEM_PERSISTENT);
    const struct string *text = &http->reply.text;
    return http->reply.failed
               ? NULL
               : MHD_create_response_from_buffer(text->count, text->items, MHD_RESPMEM_PERSISTENT);
}

static enum MHD_Result respond(struct http_request *http)
{
    if (!http->streams)
        finish_request(http);
    struct MHD_Response *response = create_response(http);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            http->streams ? "text/event-stream" : http->content_type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    if (http->fixed_reply)
        MHD_add_response_header(response, "Content-Security-Policy", PAGE_POLICY);
    if (http->streams)
        MHD_add_response_header(response, "X-Accel-Buffering", "no");
    if (http->status == HTTP_BUSY || http->status == HTTP_UNAVAILABLE)
        MHD_add_response_header(response, MHD_HTTP_HEADER_RETRY_AFTER, "5");
    if (http->route && http->status == HTTP_WRONG_METHOD)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, http->route->method);
    add_cors_headers(http, response);
    /* Anthropic's clients expect a status of their own from a busy server. */
    unsigned status =
        http->status == HTTP_BUSY && http->protocol == &anthropic_protocol ? HTTP_OVERLOADED : http->status;
    http->server->responses[status / 100 - 2]++;
    enum MHD_Result result = MHD_queue_response(http->mhd, status, response);
    MHD_destroy_response(response);
    return result;
}

static enum api_error_kind error_kind(const struct http_error *failure)
{
    switch (http_error_status(failure)) {
    case HTTP_UNAUTHORIZED: return API_UNAUTHORIZED;
    case HTTP_FORBIDDEN: return API_FORBIDDEN;
    case HTTP_NOT_FOUND: return API_NOT_FOUND;
    case HTTP_TOO_LARGE: return API_TOO_LARGE;
    case HTTP_BUSY: return API_BUSY;
    case HTTP_FAILED:
    case HTTP_UNAVAILABLE: return API_SERVER_ERROR;
    default: return failure->error.status == SL_ERROR_CONTEXT ? API_PROMPT_TOO_LONG : API_INVALID_REQUEST;
    }
}

struct api_error http_request_api_error(struct http_request *http)
{
    /* With no route, the only path in the message is the client's own URL. */
    if (http->route && !http->trusted)
        redact_paths(http->failure.error.message);
    return (struct api_error){error_kind(&http->failure), http->failure.error.message};
}

static enum MHD_Result refuse(struct http_request *http)
{
    http->status = http_error_status(&http->failure);
    http->reply.text.count = 0;
    http->reply.failed = http->streams = false;
    if (http->route && http->status != HTTP_UNAVAILABLE)
        log_note(&http->server->log, "%s: %u, %s", http->route->path, http->status,
                 http->failure.error.message);
    struct api_error error = http_request_api_error(http);
    http->protocol->write_error(&error, &http->reply);
    return respond(http);
}

/* libmicrohttpd's callbacks */

static enum MHD_Result begin(sl_server *server, struct MHD_Connection *mhd, const char *path,
                             const char *method, void **state)
{
    struct connection *connection =
        MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    struct http_request *http = connection ? calloc(1, sizeof *http) : NULL;
    *state = http;
    if (!http)
        return MHD_NO;
    *http =
        (struct http_request){.server = server,
                              .path = path,
                              .encoding = MHD_lookup_connection_value(mhd, MHD_GET_ARGUMENT_KIND, "encoding"),
                              .status = HTTP_OK,
                              .content_type = "application/json",
                              .mhd = mhd,
                              .connection = connection};
    connection->due = next_deadline(server);
    connection->idle_since = INFINITY;
    http->refused = !admit(http, method);
    http->body_unread =
        http->refused && (declared_length(http) || http_request_header(http, MHD_HTTP_HEADER_EXPECT));
    return http->body_unread ? refuse(http) : MHD_YES;
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_size, void **state)
{
    (void)version;
    struct http_request *http = *state;
    if (!http)
        return begin(context, connection, path, method, state);
    if (*upload_size) {
        receive(http, upload, *upload_size);
        *upload_size = 0;
        return http->received <= DRAIN_LIMIT ? MHD_YES : MHD_NO;
    }
    http->connection->due = INFINITY;
    if (http->refused)
        return refuse(http);
    bool ok = http->preflight || ((http->route->takes_bytes || parse_body(http)) && http->route->run(http));
    return ok ? respond(http) : refuse(http);
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode why)
{
    (void)context;
    (void)connection;
    (void)why;
    struct http_request *http = *state;
    if (!http)
        return;
    finish_request(http);
    free(http->reply.text.items);
    http_request_release(http, http->held);
    response_stream_free(http->stream);
    http->connection->due = next_deadline(http->server);
    http->connection->idle_since = os_seconds();
    if (http->body_unread)
        drain(http);
    free(http);
    *state = NULL;
}

/* Clients that try again at once must not flood the log. */
static void log_refused_connection(sl_server *server)
{
    double now = os_seconds();
    if (server->refusal_logged_at && now - server->refusal_logged_at < REFUSAL_LOG_SECONDS)
        return;
    server->refusal_logged_at = now;
    log_note(&server->log,
             "turning connections away, since all %u have a request under way; a larger budget allows "
             "more, up to %d",
             server->connection_limit, CONNECTION_LIMIT);
}

static void on_connection(void *context, struct MHD_Connection *mhd, void **connection,
                          enum MHD_ConnectionNotificationCode event)
{
    sl_server *server = context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        connections_remove(&server->connections, *connection);
        return;
    }
    int socket = MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    *connection = connections_add(&server->connections, socket, next_deadline(server));
    if (!*connection)
        log_refused_connection(server);
}

bool http_start(sl_server *server, sl_error *error)
{
    if (!connections_start(&server->connections, server->connection_limit, error))
        return false;
    int fd = listener_open(&server->options, server->url, sizeof server->url, error);
    if (fd < 0)
        return false;
    /* libmicrohttpd also counts connections that have been hung up on, until their threads end. */
    unsigned limit = 2 * server->connection_limit;
    sigset_t before = thread_block_signals();
    server->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, on_request,
        server, MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, limit,
        MHD_OPTION_CONNECTION_TIMEOUT, server->options.idle_seconds, MHD_OPTION_THREAD_STACK_SIZE,
        (size_t)SERVER_STACK_BYTES, MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, server, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
        (size_t)HEAD_BYTES, MHD_OPTION_END);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return server->daemon ||
           FAIL(error, SL_ERROR_MEMORY, "cannot start the HTTP server; allow more threads and open files");
}

void http_stop(sl_server *server)
{
    if (server->daemon)
        MHD_stop_daemon(server->daemon);
    connections_stop(&server->connections);
}
