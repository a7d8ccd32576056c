/* All that knows of libmicrohttpd: routing, uploads and responses. */
#include "base/thread.h"
#include "server/exchange.h"
#include "server/guard.h"
#include "server/listener.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>

enum { STREAM_BLOCK = 4096, UPLOAD_COPIES = 2 };

struct route {
    const char *method, *path; /* a path that ends with a slash takes a name after it */
    bool (*run)(struct request *request);
    const struct dialect *dialect;
};

static const struct route routes[] = {
    {"POST", "/v1/chat/completions", route_generate, &chat_dialect},
    {"POST", "/v1/completions", route_generate, &completions_dialect},
    {"POST", "/v1/responses", route_generate, &responses_dialect},
    {"POST", "/v1/messages", route_generate, &messages_dialect},
    {"POST", "/v1/messages/count_tokens", route_count_tokens, &messages_dialect},
    {"GET", "/v1/models", route_models, &chat_dialect},
    {"GET", "/v1/models/", route_models, &chat_dialect},
    {"GET", "/health", route_health, &chat_dialect},
    {"GET", "/metrics", route_metrics, &chat_dialect},
    {"GET", "/machine", route_machine, &chat_dialect},
    {"POST", "/admin/load", route_load, &chat_dialect},
    {"POST", "/admin/load/cancel", route_cancel_load, &chat_dialect},
    {"POST", "/admin/unload", route_unload, &chat_dialect},
};

struct visit {
    struct request request;
    struct MHD_Connection *connection;
    const struct route *route;
    bool refused, preflight;
    uint64_t received;
};

static const char *header(const struct visit *visit, const char *name)
{
    return MHD_lookup_connection_value(visit->connection, MHD_HEADER_KIND, name);
}

static const struct route *find_route(const char *path)
{
    for (const struct route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t length = strlen(route->path);
        if (strncmp(route->path, path, length) == 0 && (route->path[length - 1] == '/' || !path[length]))
            return route;
    }
    return NULL;
}

static bool check_size(struct visit *visit, uint64_t bytes)
{
    return bytes <= BODY_LIMIT ||
           REFUSE(&visit->request.fault, HTTP_TOO_LARGE, "the request is larger than %s; send less",
                  size_text(BODY_LIMIT).text);
}

static uint64_t declared_length(const struct visit *visit)
{
    const char *length = header(visit, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return length ? strtoull(length, NULL, 10) : 0;
}

static bool admit(struct visit *visit, const char *method)
{
    struct request *request = &visit->request;
    const sl_server_options *options = &request->server->options;
    const struct route *route = visit->route = find_route(request->path);
    struct credentials given = {header(visit, MHD_HTTP_HEADER_HOST), header(visit, "Origin"),
                                header(visit, MHD_HTTP_HEADER_AUTHORIZATION), header(visit, "x-api-key")};
    request->dialect = route ? route->dialect : &chat_dialect;
    visit->preflight = route && strcmp(method, "OPTIONS") == 0;
    bool open = visit->preflight || (route && route->run == route_health);
    if (!guard_check_source(options, given, &request->fault) ||
        (!open && !guard_check_key(options, given, &request->fault)))
        return false;
    if (!route)
        return REFUSE(&request->fault, HTTP_NOT_FOUND, "there is nothing at %.200s; the APIs are under /v1",
                      request->path);
    if (!visit->preflight && strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, route->method) != 0)
        return REFUSE(&request->fault, HTTP_WRONG_METHOD, "%s does not take that method; use %s", route->path,
                      route->method);
    return check_size(visit, declared_length(visit));
}

/* A refused request is still read to its end, or the client would see a reset and not the reason. */
static void receive(struct visit *visit, const char *bytes, size_t length)
{
    struct request *request = &visit->request;
    visit->received += length;
    visit->refused = visit->refused || !check_size(visit, visit->received) ||
                     !request_hold(request, UPLOAD_COPIES * length) ||
                     !string_append(&request->body, bytes, length, &request->fault.error);
}

static ssize_t read_stream(void *context, uint64_t position, char *out, size_t size)
{
    (void)position;
    size_t count = exchange_read(context, out, size);
    return count ? (ssize_t)count : MHD_CONTENT_READER_END_OF_STREAM;
}

static void add_cors_headers(const struct visit *visit, struct MHD_Response *response)
{
    const char *origin = guard_find_origin(&visit->request.server->options, header(visit, "Origin"));
    const char *wanted = header(visit, "Access-Control-Request-Headers");
    if (!origin)
        return;
    MHD_add_response_header(response, "Access-Control-Allow-Origin", origin);
    MHD_add_response_header(response, "Vary", "Origin");
    if (visit->preflight && wanted)
        MHD_add_response_header(response, "Access-Control-Allow-Headers", wanted);
}

static enum MHD_Result respond(struct visit *visit)
{
    struct request *request = &visit->request;
    struct string *text = &request->reply.text;
    struct MHD_Response *response =
        request->streams ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_stream,
                                                             request->exchange, NULL)
        : request->reply.failed
            ? NULL
            : MHD_create_response_from_buffer(text->count, text->items, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            request->streams ? "text/event-stream" : request->content_type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    if (request->streams)
        MHD_add_response_header(response, "X-Accel-Buffering", "no");
    if (request->status == HTTP_BUSY || request->status == HTTP_UNAVAILABLE)
        MHD_add_response_header(response, MHD_HTTP_HEADER_RETRY_AFTER, "5");
    if (visit->route && request->status == HTTP_WRONG_METHOD)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, visit->route->method);
    add_cors_headers(visit, response);
    unsigned status = request->status == HTTP_BUSY && request->dialect->busy_status
                          ? request->dialect->busy_status
                          : request->status;
    request->server->answers[status / 100 - 2]++;
    enum MHD_Result result = MHD_queue_response(visit->connection, status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result refuse(struct visit *visit)
{
    struct request *request = &visit->request;
    request->status = fault_status(&request->fault);
    request->reply.text.count = 0;
    request->reply.failed = request->streams = false;
    request->dialect->write_error(&request->fault, &request->reply);
    if (visit->route && request->status != HTTP_UNAVAILABLE)
        journal_note(&request->server->journal, "%s: %u, %s", visit->route->path, request->status,
                     request->fault.error.message);
    return respond(visit);
}

static enum MHD_Result begin(sl_server *server, struct MHD_Connection *connection, const char *path,
                             const char *method, void **state)
{
    struct visit *visit = *state = calloc(1, sizeof *visit);
    if (!visit)
        return MHD_NO;
    visit->connection = connection;
    visit->request = (struct request){
        server, MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd, path,
        .status = HTTP_OK, .content_type = "application/json"};
    visit->refused = !admit(visit, method);
    return visit->refused && declared_length(visit) > 2 * BODY_LIMIT ? refuse(visit) : MHD_YES;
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
        return visit->received <= 2 * BODY_LIMIT ? MHD_YES : MHD_NO;
    }
    bool ok = !visit->refused &&
              (visit->preflight || (request_parse(&visit->request) && visit->route->run(&visit->request)));
    return ok ? respond(visit) : refuse(visit);
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode why)
{
    (void)context, (void)connection, (void)why;
    struct visit *visit = *state;
    if (!visit)
        return;
    struct request *request = &visit->request;
    exchange_free(request->exchange);
    json_object_put(request->json);
    free(request->body.items);
    free(request->reply.text.items);
    request_let_go(request, request->held);
    free(visit);
    *state = NULL;
}

bool http_start(sl_server *server, sl_error *error)
{
    int fd = listener_open(&server->options, server->url, sizeof server->url, error);
    if (fd < 0)
        return false;
    sigset_t before = thread_block_signals();
    server->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, on_request,
        server, MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, server->connection_limit,
        MHD_OPTION_CONNECTION_TIMEOUT, server->options.idle_seconds, MHD_OPTION_THREAD_STACK_SIZE,
        (size_t)SERVER_STACK_BYTES, MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL, MHD_OPTION_END);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return server->daemon ||
           FAIL(error, SL_ERROR_MEMORY, "cannot start the HTTP server; allow more threads and open files");
}

void http_stop(sl_server *server)
{
    if (server->daemon)
        MHD_stop_daemon(server->daemon);
}
