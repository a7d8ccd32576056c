/* The server, and one HTTP request to it. Each connection has a thread, which may block. */
#pragma once

#include "server/host.h"

enum { BODY_LIMIT = 32 * MIB };

struct sl_server {
    sl_server_options options;
    sl_engine_options engine;
    struct journal journal;
    struct host host;
    struct MHD_Daemon *daemon;
    char url[80];

    unsigned connection_limit;
    _Atomic uint64_t held;     /* of the host's request_bytes */
    pthread_mutex_t preparing; /* a prompt takes many times its size to make, so one is made at a time */

    _Atomic uint64_t answers[4]; /* with a status in the 200s, 300s, 400s and 500s */
};

struct request {
    sl_server *server;
    int socket;
    const char *path;
    const struct dialect *dialect;
    struct string body;
    json_object *json; /* NULL if there is no body */
    uint64_t held;
    struct fault fault;

    /* A route writes its reply, or else starts a stream. */
    struct json_writer reply;
    enum http_status status;
    const char *content_type;
    struct exchange *exchange;
    bool streams;
};

/* Memory from the server's share, until the request ends or lets it go. */
bool request_hold(struct request *request, uint64_t bytes);
void request_let_go(struct request *request, uint64_t bytes);

/* Sets `json`, and frees the body. */
bool request_parse(struct request *request);

bool request_abandoned(const struct request *request);

bool http_start(sl_server *server, sl_error *error);
void http_stop(sl_server *server);

/* The routes. One that fails has set the request's fault. */
bool route_generate(struct request *request);
bool route_count_tokens(struct request *request);
bool route_health(struct request *request);
bool route_metrics(struct request *request);
bool route_machine(struct request *request);
bool route_models(struct request *request);
bool route_load(struct request *request);
bool route_cancel_load(struct request *request);
bool route_unload(struct request *request);

/* The order that the server's options make for a model. */
bool server_order(const sl_server *server, const char *model, struct order *order, sl_error *error);
