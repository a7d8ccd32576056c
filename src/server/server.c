/* The public calls on a server. */
#include "server/server.h"

#include "base/ledger.h"
#include "base/os/os.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    CONNECTION_BYTES = 96 * KIB, /* a connection's buffer, touched stack and socket buffers */
    QUEUE_LIMIT = 4096,
};

static bool read_options(const sl_server_options *options, struct load_options *defaults, sl_error *error)
{
    if (options->port > UINT16_MAX || options->max_batch > SESSION_BATCH_LIMIT ||
        options->max_queue > QUEUE_LIMIT)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "the port, the batch or the queue is too large; give at most %d, %d and %d", UINT16_MAX,
                    SESSION_BATCH_LIMIT, QUEUE_LIMIT);
    if (options->api_key && !*options->api_key)
        return FAIL(error, SL_ERROR_ARGUMENT, "the API key is empty; give one, or leave it out");
    if (options->admin_token && !*options->admin_token)
        return FAIL(error, SL_ERROR_ARGUMENT, "the admin token is empty; give one, or leave it out");
    defaults->thinking = options->no_thinking ? THINKING_OFF : THINKING_DEFAULT;
    return !options->reasoning_effort || effort_parse(options->reasoning_effort, &defaults->effort, error);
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

static void divide_budget(sl_server *server)
{
    sl_engine_options *engine = &server->load_defaults.engine;
    engine->budget = budget_within_limit(engine->budget, &server->log.observer);
    uint64_t requests = request_memory_for(engine->budget);
    server->connection_limit = (unsigned)MIN(requests / 2 / CONNECTION_BYTES, CONNECTION_LIMIT);
    server->worker =
        (struct worker){.options = &server->options,
                        .log = &server->log,
                        .budget = engine->budget,
                        .connection_bytes = (uint64_t)server->connection_limit * CONNECTION_BYTES,
                        .request_memory.bytes = requests};
}

sl_server *sl_server_start(const sl_server_options *options, const sl_engine_options *engine, sl_error *error)
{
    sl_server *server = allocate(1, sizeof *server, error);
    if (!server)
        return NULL;
    *server = (sl_server){.options = options ? *options : (sl_server_options)SL_SERVER_OPTIONS_INIT,
                          .load_defaults.engine = engine ? *engine : (sl_engine_options){0},
                          .log.lock = PTHREAD_MUTEX_INITIALIZER,
                          .preparing = PTHREAD_MUTEX_INITIALIZER};
    if (engine && engine->observer)
        server->log.observer = *engine->observer;
    bool ok = read_options(&server->options, &server->load_defaults, error);
    if (ok) {
        fill_in_defaults(&server->options);
        divide_budget(server);
        os_share_heap();
    }
    if (!ok || !worker_start(&server->worker, error)) {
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

struct load_options server_load_options(const sl_server *server, const char *model)
{
    struct load_options load = server->load_defaults;
    if (server->options.model_name)
        snprintf(load.name, sizeof load.name, "%s", server->options.model_name);
    else
        api_short_name(model, load.name, sizeof load.name);
    return load;
}

bool sl_server_load(sl_server *server, const char *model, const char *drafter, sl_error *error)
{
    struct load_options load = server_load_options(server, model);
    struct http_error failure = {0};
    bool ok = worker_change_model(&server->worker, &load, model, drafter, &failure);
    if (!ok)
        *error = failure.error;
    return ok;
}

bool sl_server_drain(sl_server *server, double seconds)
{
    return worker_drain(&server->worker, seconds);
}

void sl_server_close(sl_server *server)
{
    enum { GRACE_SECONDS = 2 }; /* in which to tell clients of the shutdown */
    if (!server)
        return;
    worker_cancel(&server->worker);
    worker_drain(&server->worker, GRACE_SECONDS);
    http_stop(server);
    worker_stop(&server->worker);
    free(server->speeds);
    free(server);
}
