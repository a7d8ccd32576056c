/* All that knows of libmicrohttpd: routing, uploads and responses. */
#include "base/os/os.h"
#include "base/os/thread.h"
#include "server/admin/page.h"
#include "server/http/auth.h"
#include "server/http/listener.h"
#include "server/http/redact.h"
#include "server/response.h"

#include <math.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum {
    STREAM_BLOCK = 4096,
    UPLOAD_COPIES = 2,
    BODY_COPIES = 5,              /* those, and the fewest that a route makes as it reads the body */
    DRAIN_LIMIT = 2 * BODY_LIMIT, /* of a refused body */
    HEAD_BYTES = 32 * KIB,        /* a connection's buffer, which the request line and the headers must fit */
    SLOWEST_UPLOAD = 16 * KIB,    /* bytes a second */
};

static const double CROWD_NOTE_SECONDS = 60;

struct route {
    const char *method, *path; /* a slash after a name takes another name after it */
    bool (*run)(struct http_request *request);
    const struct protocol *protocol; /* default: Chat Completions, for the form of errors */
    bool needs_no_key, takes_bytes;  /* the second: its body is not JSON */
};

static const struct route routes[] = {
    {"POST", "/v1/chat/completions", route_generate, .protocol = &openai_chat_protocol},
    {"POST", "/v1/completions", route_generate, .protocol = &openai_completions_protocol},
    {"POST", "/v1/responses", route_generate, .protocol = &openai_responses_protocol},
    {"POST", "/v1/messages", route_generate, .protocol = &anthropic_protocol},
    {"POST", "/v1/messages/count_tokens", route_count_tokens, .protocol = &anthropic_protocol},
    {"GET", "/v1/models", .run = route_models},
    {"GET", "/v1/models/", .run = route_models},
    {"GET", "/health", route_health, .needs_no_key = true},
    {"GET", "/metrics", .run = route_metrics},
    {"GET", "/machine", .run = route_machine},
    {"GET", "/engine", .run = route_engine},
    {"POST", "/text/decode", route_decode, .takes_bytes = true},
    {"GET", "/admin/models", .run = route_local_models},
    {"POST", "/admin/plan", .run = route_plan},
    {"POST", "/admin/pull", .run = route_pull},
    {"POST", "/admin/load", .run = route_load},
    {"POST", "/admin/load/cancel", .run = route_cancel_load},
    {"POST", "/admin/unload", .run = route_unload},
    {"GET", "/", route_page, .needs_no_key = true},
    {"GET", "/web/", route_page, .needs_no_key = true},
};

struct visit {
    struct http_request request;
    struct MHD_Connection *mhd;
    struct connection *connection;
    const struct route *route;
    bool refused, preflight;
    bool body_unread; /* it was refused at its head */
    uint64_t received;
};

static const char *header(const struct visit *visit, const char *name)
{
    return MHD_lookup_connection_value(visit->mhd, MHD_HEADER_KIND, name);
}

static int socket_of(struct MHD_Connection *connection)
{
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

/* The client has this long for a request's head, and again for its body, with more as that comes in. */
static double next_due(const sl_server *server)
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
static bool check_size(struct http_request *request, uint64_t bytes)
{
    uint64_t share = request->server->host.share.bytes;
    if (bytes > BODY_LIMIT)
        return REFUSE(&request->fault, HTTP_TOO_LARGE, "the request is larger than %s; send less",
                      size_text(BODY_LIMIT).text);
    return BODY_COPIES * bytes <= share || REFUSE(&request->fault, HTTP_TOO_LARGE,
                                                  "the request is too large for the %s of the budget that "
                                                  "requests share; send less, or raise the budget",
                                                  size_text(share).text);
}

static uint64_t declared_length(const struct visit *visit)
{
    const char *length = header(visit, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return length ? strtoull(length, NULL, 10) : 0;
}

static bool is_admin(const struct route *route)
{
    return strncmp(route->path, "/admin/", strlen("/admin/")) == 0;
}

static bool admit(struct visit *visit, const char *method)
{
    struct http_request *request = &visit->request;
    const sl_server_options *options = &request->server->options;
    const struct route *route = visit->route = find_route(request->path);
    struct credentials given = {header(visit, MHD_HTTP_HEADER_HOST), header(visit, "Origin"),
                                header(visit, MHD_HTTP_HEADER_AUTHORIZATION), header(visit, "x-api-key")};
    request->protocol = route && route->protocol ? route->protocol : &openai_chat_protocol;
    visit->preflight = route && strcmp(method, "OPTIONS") == 0;
    bool has_token = auth_has_secret(given, options->admin_token);
    request->trusted = has_token || auth_has_secret(given, options->api_key);
    bool open = route && (visit->preflight || route->needs_no_key || (has_token && is_admin(route)));
    if (!auth_check_source(options, given, &request->fault) ||
        (!open && !auth_check_key(options, given, &request->fault)))
        return false;
    if (!route)
        return REFUSE(&request->fault, HTTP_NOT_FOUND,
                      "this server does not offer %.200s; its APIs are /v1/chat/completions, "
                      "/v1/completions, /v1/responses, /v1/messages and /v1/models",
                      request->path);
    if (!visit->preflight && strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, route->method) != 0)
        return REFUSE(&request->fault, HTTP_WRONG_METHOD, "%s does not take that method; use %s", route->path,
                      route->method);
    return check_size(request, declared_length(visit));
}

static void count_upload(struct visit *visit, size_t length)
{
    visit->received += length;
    visit->connection->due = visit->connection->due + (double)length / SLOWEST_UPLOAD;
}

/* libmicrohttpd cannot answer in the middle of a body, so one that is refused there is read to its end. A
 * body that found the share busy may yet prove too large, and its client must then not be told to try again.
 */
static void receive(struct visit *visit, const char *bytes, size_t length)
{
    struct http_request *request = &visit->request;
    count_upload(visit, length);
    bool may_fit = !visit->refused || request->fault.status == HTTP_BUSY;
    visit->refused = !may_fit || !check_size(request, visit->received) || visit->refused ||
                     !request_hold(request, UPLOAD_COPIES * length) ||
                     !string_append(&request->body, bytes, length, &request->fault.error);
    if (visit->refused)
        request_drop_body(request);
}

/* Closing a socket that has unread bytes resets the connection, and a client that is still sending would see
 * that and not the refusal. So its body is read and dropped until it closes, or is hung up on. */
static void drain(struct visit *visit)
{
    char bytes[STREAM_BLOCK];
    struct pollfd watch = {visit->request.socket, .events = POLLIN};
    ssize_t count;
    while (visit->received <= DRAIN_LIMIT && poll(&watch, 1, -1) > 0 &&
           (count = recv(watch.fd, bytes, sizeof bytes, 0)) > 0)
        count_upload(visit, (size_t)count);
}

static ssize_t read_stream(void *context, uint64_t position, char *out, size_t size)
{
    (void)position;
    struct exchange *x = context;
    size_t count = exchange_read(x, out, size);
    if (x->over)
        request_settle(x->request);
    if (count)
        return (ssize_t)count;
    return x->out->failed ? MHD_CONTENT_READER_END_WITH_ERROR : MHD_CONTENT_READER_END_OF_STREAM;
}

static void add_cors_headers(const struct visit *visit, struct MHD_Response *response)
{
    const char *origin = auth_find_origin(&visit->request.server->options, header(visit, "Origin"));
    const char *wanted = header(visit, "Access-Control-Request-Headers");
    if (!origin)
        return;
    MHD_add_response_header(response, "Access-Control-Allow-Origin", origin);
    MHD_add_response_header(response, "Vary", "Origin");
    if (visit->preflight && wanted)
        MHD_add_response_header(response, "Access-Control-Allow-Headers", wanted);
}

static struct MHD_Response *create_response(const struct http_request *request)
{
    if (request->streams)
        return MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_stream,
                                                 request->exchange, NULL);
    const char *fixed = request->fixed_reply;
    if (fixed)
        return MHD_create_response_from_buffer(strlen(fixed), (void *)fixed, MHD_RESPMEM_PERSISTENT);
    const struct string *text = &request->reply.text;
    return request->reply.failed
               ? NULL
               : MHD_create_response_from_buffer(text->count, text->items, MHD_RESPMEM_PERSISTENT);
}

static enum MHD_Result respond(struct visit *visit)
{
    struct http_request *request = &visit->request;
    if (!request->streams)
        request_settle(request);
    struct MHD_Response *response = create_response(request);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            request->streams ? "text/event-stream" : request->content_type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    if (request->fixed_reply)
        MHD_add_response_header(response, "Content-Security-Policy", PAGE_POLICY);
    if (request->streams)
        MHD_add_response_header(response, "X-Accel-Buffering", "no");
    if (request->status == HTTP_BUSY || request->status == HTTP_UNAVAILABLE)
        MHD_add_response_header(response, MHD_HTTP_HEADER_RETRY_AFTER, "5");
    if (visit->route && request->status == HTTP_WRONG_METHOD)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, visit->route->method);
    add_cors_headers(visit, response);
    unsigned status = request->status == HTTP_BUSY && request->protocol->busy_status
                          ? request->protocol->busy_status
                          : request->status;
    request->server->answers[status / 100 - 2]++;
    enum MHD_Result result = MHD_queue_response(visit->mhd, status, response);
    MHD_destroy_response(response);
    return result;
}

void request_redact(struct http_request *request)
{
    if (!request->trusted)
        redact_paths(request->fault.error.message);
}

static enum MHD_Result refuse(struct visit *visit)
{
    struct http_request *request = &visit->request;
    request->status = http_error_status(&request->fault);
    request->reply.text.count = 0;
    request->reply.failed = request->streams = false;
    if (visit->route) {
        if (request->status != HTTP_UNAVAILABLE)
            log_note(&request->server->log, "%s: %u, %s", visit->route->path, request->status,
                     request->fault.error.message);
        request_redact(request);
    }
    request->protocol->write_error(&request->fault, &request->reply);
    return respond(visit);
}

static enum MHD_Result begin(sl_server *server, struct MHD_Connection *mhd, const char *path,
                             const char *method, void **state)
{
    struct connection *connection =
        MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    struct visit *visit = *state = connection ? calloc(1, sizeof *visit) : NULL;
    if (!visit)
        return MHD_NO;
    visit->mhd = mhd;
    visit->connection = connection;
    connection->due = next_due(server);
    connection->idle_since = INFINITY;
    visit->request = (struct http_request){server, connection->socket, path, .status = HTTP_OK,
                                           .content_type = "application/json"};
    visit->request.encoding = MHD_lookup_connection_value(mhd, MHD_GET_ARGUMENT_KIND, "encoding");
    visit->refused = !admit(visit, method);
    visit->body_unread = visit->refused && (declared_length(visit) || header(visit, MHD_HTTP_HEADER_EXPECT));
    return visit->body_unread ? refuse(visit) : MHD_YES;
}

static bool run(const struct route *route, struct http_request *request)
{
    return (route->takes_bytes || request_parse(request)) && route->run(request);
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_size, void **state)
{
    (void)version;
    struct visit *visit = *state;
    if (!visit)
        return begin(context, connection, path, method, state);
    if (*upload_size) {
        receive(visit, upload, *upload_size);
        *upload_size = 0;
        return visit->received <= DRAIN_LIMIT ? MHD_YES : MHD_NO;
    }
    visit->connection->due = INFINITY;
    bool ok = !visit->refused && (visit->preflight || run(visit->route, &visit->request));
    return ok ? respond(visit) : refuse(visit);
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode why)
{
    (void)context, (void)connection, (void)why;
    struct visit *visit = *state;
    if (!visit)
        return;
    request_free(&visit->request);
    visit->connection->due = next_due(visit->request.server);
    visit->connection->idle_since = os_seconds();
    if (visit->body_unread)
        drain(visit);
    free(visit);
    *state = NULL;
}

/* Clients that try again at once must not flood the log. */
static void note_crowd(sl_server *server)
{
    double now = os_seconds();
    if (server->crowd_noted_at && now - server->crowd_noted_at < CROWD_NOTE_SECONDS)
        return;
    server->crowd_noted_at = now;
    log_note(&server->log,
             "turning connections away, since all %u have a request under way; a larger budget allows "
             "more, up to %d",
             server->connection_limit, CONNECTION_LIMIT);
}

static void on_connection(void *context, struct MHD_Connection *mhd, void **connection,
                          enum MHD_ConnectionNotificationCode event)
{
    sl_server *server = context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED)
        connections_remove(&server->connections, *connection);
    else if (!(*connection = connections_add(&server->connections, socket_of(mhd), next_due(server))))
        note_crowd(server);
}

bool http_start(sl_server *server, sl_error *error)
{
    if (!connections_start(&server->connections, server->connection_limit, error))
        return false;
    int fd = listener_open(&server->options, server->url, sizeof server->url, error);
    if (fd < 0)
        return false;
    /* libmicrohttpd also counts those that have been hung up on, until their threads end. */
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
