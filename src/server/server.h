/* The server, and one HTTP request to it. Each connection has a thread, which may block. */
#pragma once

#include "server/http/connections.h"
#include "server/worker.h"
#include "sluice_discovery.h"

enum {
    BODY_LIMIT = 32 * MIB,
    CONNECTION_LIMIT = 256,
    HEADER_BYTES = 4 * MIB, /* of memory, which the headers of most models fit */
};

struct sl_server {
    sl_server_options options;
    sl_engine_options engine;
    struct server_log log;
    struct worker host;
    struct MHD_Daemon *daemon;
    char url[80];

    unsigned connection_limit;
    struct connections connections;
    double crowd_noted_at;     /* when the log last said that a connection was turned away */
    pthread_mutex_t preparing; /* a prompt takes many times its size to make, so one is made at a time */

    sl_speeds *speeds; /* or NULL; for the thread that has the loan */

    _Atomic uint64_t answers[4]; /* with a status in the 200s, 300s, 400s and 500s */
};

struct http_request {
    sl_server *server;
    int socket;
    const char *path;
    const struct protocol *protocol;
    struct string body;
    json_object *json;     /* NULL if there is no body */
    _Atomic uint64_t held; /* of the share; the engine's thread adds to it through the ticket */
    struct http_error fault;

    /* A route writes its reply, or else starts a stream. */
    struct json_writer reply;
    const char *fixed_reply; /* in its place, and never freed */
    enum http_status status;
    const char *content_type;
    struct exchange *exchange;
    bool streams, settled;
    const char *encoding; /* the query's, or NULL */
    bool trusted;         /* it came with the API key or the admin token */
};

/* Memory from the server's share, until the request ends or lets it go. */
bool request_hold(struct http_request *request, uint64_t bytes);
void request_let_go(struct http_request *request, uint64_t bytes);

/* Sets `json`, and frees the body. */
bool request_parse(struct http_request *request);

/* Frees the body, while it is all that the request holds. */
void request_drop_body(struct http_request *request);

/* Frees all but the reply. Do it before the reply's end is sent: the client may ask again at once. */
void request_settle(struct http_request *request);
void request_free(struct http_request *request);

bool request_abandoned(const struct http_request *request);

/* Takes the folders out of its fault, unless the client is trusted. Log the fault first. */
void request_redact(struct http_request *request);

bool http_start(sl_server *server, sl_error *error);
void http_stop(sl_server *server);

/* The routes. One that fails has set the request's fault. */
bool route_generate(struct http_request *request);
bool route_count_tokens(struct http_request *request);
bool route_health(struct http_request *request);
bool route_metrics(struct http_request *request);
bool route_machine(struct http_request *request);
bool route_engine(struct http_request *request);
bool route_models(struct http_request *request);
bool route_load(struct http_request *request);
bool route_pull(struct http_request *request);
bool route_cancel_load(struct http_request *request);
bool route_unload(struct http_request *request);
bool route_local_models(struct http_request *request);
bool route_plan(struct http_request *request);
bool route_decode(struct http_request *request);
bool route_page(struct http_request *request);

/* The order that the body of /admin/load makes. It returns the model to open, for the caller to free, or
 * NULL. */
char *admin_read_order(struct http_request *request, struct load_options *order);

/* The order that the server's options make for a model. */
bool server_order(const sl_server *server, const char *model, struct load_options *order, sl_error *error);
