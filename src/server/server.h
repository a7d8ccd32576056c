/* The HTTP server, and one request to it.
 *
 * Each connection has a thread, which may block. It parses a request (http/), has a protocol read it, makes
 * the prompt, and hands the task to the worker, the one thread that steps the session (worker.h). It then
 * collects the reply from the request's handle (handle.h) and writes it out (response_stream.c). */
#pragma once

#include "server/http/connections.h"
#include "server/worker.h"
#include "sluice_discovery.h"

enum {
    BODY_LIMIT = 32 * MIB,
    CONNECTION_LIMIT = 256,
    HEADER_BYTES = 4 * MIB, /* of memory, in which the headers of most models fit */
};

struct sl_server {
    sl_server_options options;
    struct load_options load_defaults; /* from the options; it names no model */
    struct server_log log;
    struct worker worker;
    struct MHD_Daemon *daemon;
    char url[80];

    unsigned connection_limit;
    struct connections connections;
    double refusal_logged_at;  /* when the log last said that a connection was turned away */
    pthread_mutex_t preparing; /* making a prompt takes many times its size, so one is made at a time */

    sl_speeds *speeds; /* or NULL; only for the thread that has the admin memory */

    _Atomic uint64_t responses[4]; /* counts of those with a status in the 200s, 300s, 400s and 500s */
};

struct http_request {
    sl_server *server;
    const char *path;
    const char *encoding;       /* from the query, or NULL */
    const char *allowed_origin; /* the entry of --allow-origin that its Origin matches, or NULL */
    const struct protocol *protocol;
    bool trusted; /* it came with the API key or the admin token */
    struct string body;
    json_object *json;     /* NULL if there is no body */
    _Atomic uint64_t held; /* of the request memory; the worker adds to it for the reply */
    struct http_error failure;

    /* A route writes its reply, or else starts a stream. */
    struct json_writer reply;
    const char *fixed_reply; /* in place of `reply`, and never freed */
    enum http_status status;
    const char *content_type;
    struct response_stream *stream; /* of any route that reads a prompt */
    bool streams;

    /* http.c's own. */
    struct MHD_Connection *mhd;
    struct connection *connection;
    const struct route *route;
    uint64_t received;
    bool refused, preflight, finished;
    bool body_unread; /* it was refused before its body came */
};

bool http_start(sl_server *server, sl_error *error);
void http_stop(sl_server *server);

/* Holds request memory until the request ends or releases it. */
bool http_request_hold(struct http_request *http, uint64_t bytes);
void http_request_release(struct http_request *http, uint64_t bytes);

/* Fails if the client has closed the connection. */
bool http_request_check_client(struct http_request *http);

/* NULL if the request lacks it. */
const char *http_request_header(const struct http_request *http, const char *name);

/* The request's failure as a protocol writes it. Paths are first cut out of the message unless the client is
 * trusted, so log the failure before this. */
struct api_error http_request_api_error(struct http_request *http);

/* What a route asks of its clients, if the server has a key. */
enum auth_need { AUTH_KEY, AUTH_KEY_OR_ADMIN_TOKEN, AUTH_NOTHING };

/* Checks the Host, the Origin and the key. It sets `trusted` and `allowed_origin` even if it fails. */
bool auth_check(struct http_request *http, enum auth_need need);

/* Waits for more events. Zero is the end. Once the last event is written, it sets *over. */
size_t response_stream_read(struct response_stream *stream, char *out, size_t size, bool *over);

/* A stream ends in two steps, and keeps the model until the second, so that a shutdown waits for its last
 * bytes. Between the steps it can only be read, and only if it is over. */
void response_stream_finish(struct response_stream *stream);
void response_stream_free(struct response_stream *stream);

/* The routes. One that fails has set the request's failure. */
bool route_generate(struct http_request *http);
bool route_count_tokens(struct http_request *http);
bool route_health(struct http_request *http);
bool route_metrics(struct http_request *http);
bool route_machine(struct http_request *http);
bool route_engine(struct http_request *http);
bool route_models(struct http_request *http);
bool route_load(struct http_request *http);
bool route_pull(struct http_request *http);
bool route_cancel_load(struct http_request *http);
bool route_unload(struct http_request *http);
bool route_local_models(struct http_request *http);
bool route_plan(struct http_request *http);
bool route_decode(struct http_request *http);
bool route_page(struct http_request *http);

/* The load options that the server's own options give a model. */
struct load_options server_load_options(const sl_server *server, const char *model);

/* Reads the body of /admin/load over those. Returns the model to open, for the caller to free, or NULL. */
char *admin_read_load(struct http_request *http, struct load_options *load);

/* Loads the model of this name if need be, and keeps it until worker_release. The name may be NULL. */
struct loaded_model *switching_acquire(struct http_request *http, const char *name);
