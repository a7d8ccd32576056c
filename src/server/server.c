/* The server's part of sluice.h. */
#include "server/server.h"

#include "api/sized.h"
#include "base/os/os.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    CONNECTION_BYTES = 96 * KIB, /* its buffer, the touched part of its stack, and its socket's buffers */
    QUEUE_LIMIT = 4096,
};

static bool check(const sl_server_options *options, sl_error *error)
{
    if (options->port > UINT16_MAX || options->max_batch > BATCH_LIMIT || options->max_queue > QUEUE_LIMIT)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "the port, the batch or the queue is too large; give at most %d, %d and %d", UINT16_MAX,
                    BATCH_LIMIT, QUEUE_LIMIT);
    if (options->api_key && !*options->api_key)
        return FAIL(error, SL_ERROR_ARGUMENT, "the API key is empty; give one, or leave it out");
    if (options->admin_token && !*options->admin_token)
        return FAIL(error, SL_ERROR_ARGUMENT, "the admin token is empty; give one, or leave it out");
    return !options->reasoning_effort || effort_parse(options->reasoning_effort, &(enum effort){0}, error);
}

static void fill_in_defaults(sl_server_options *o)
{
    o->host = o->host ? o->host : "127.0.0.1";
    o->max_batch = o->max_batch ? o->max_batch : 4;
    o->cache_dir = o->no_disk_cache ? NULL : o->cache_dir;
    o->cache_size = o->cache_size ? o->cache_size : 10 * GIB;
    o->idle_seconds = o->idle_seconds ? o->idle_seconds : 120;
    o->heartbeat_seconds =
        MIN(o->heartbeat_seconds > 0 ? o->heartbeat_seconds : 10, (float)o->idle_seconds / 2);
}

static void take_share(sl_server *server)
{
    server->engine.budget = budget_within_limit(server->engine.budget, &server->log.observer);
    uint64_t requests = share_of(server->engine.budget);
    server->connection_limit = (unsigned)MIN(requests / 2 / CONNECTION_BYTES, CONNECTION_LIMIT);
    server->host =
        (struct worker){&server->options, &server->log, server->engine.budget,
                        (uint64_t)server->connection_limit * CONNECTION_BYTES, .share.bytes = requests};
}

sl_server *sl_server_start(const sl_server_options *options, const sl_engine_options *engine, sl_error *error)
{
    sl_server *server = allocate(1, sizeof *server, error);
    if (!server)
        return NULL;
    *server = (sl_server){SL_SERVER_OPTIONS_INIT, SL_ENGINE_OPTIONS_INIT,
                          .log = {PTHREAD_MUTEX_INITIALIZER, .observer = SL_OBSERVER_INIT},
                          .preparing = PTHREAD_MUTEX_INITIALIZER};
    bool ok = api_adopt(&server->options, options, "sl_server_options", error) &&
              api_adopt(&server->engine, engine, "sl_engine_options", error) &&
              api_adopt(&server->log.observer, server->engine.observer, "sl_observer", error) &&
              check(&server->options, error);
    if (ok) {
        fill_in_defaults(&server->options);
        take_share(server);
        os_share_heap();
    }
    if (!ok || !host_start(&server->host, error)) {
        free(server);
        return NULL;
    }
    if (http_start(server, error))
        return server;
    sl_server_close(server);
    return NULL;
}

const char *sl_server_url(const sl_server *server)
{
    return server->url;
}

bool server_order(const sl_server *server, const char *model, struct load_options *order, sl_error *error)
{
    const sl_server_options *options = &server->options;
    *order = (struct load_options){.engine = server->engine,
                                   .thinking = options->no_thinking ? THINKING_OFF : THINKING_DEFAULT};
    if (options->model_name)
        snprintf(order->name, sizeof order->name, "%s", options->model_name);
    else
        load_options_name(order, model);
    return !options->reasoning_effort || effort_parse(options->reasoning_effort, &order->effort, error);
}

bool sl_server_load(sl_server *server, const char *model, const char *drafter, sl_error *error)
{
    struct load_options order;
    struct http_error fault = {0};
    bool ok = server_order(server, model, &order, &fault.error) &&
              host_change(&server->host, &order, model, drafter, &fault);
    if (!ok)
        *error = fault.error;
    return ok;
}

bool sl_server_drain(sl_server *server, double seconds)
{
    return host_drain(&server->host, seconds);
}

void sl_server_close(sl_server *server)
{
    enum { FAREWELL_SECONDS = 2 }; /* in which clients can be told */
    if (!server)
        return;
    host_cancel(&server->host);
    host_drain(&server->host, FAREWELL_SECONDS);
    http_stop(server);
    host_stop(&server->host);
    free(server->speeds);
    free(server);
}
