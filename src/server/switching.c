/* Answering each request with the model that it names.
 *
 * The default model is the one that the server's flags or /admin/load chose. A request that names another
 * model of this machine has that loaded on demand. Any other name stands for the default model, since clients
 * send names such as "gpt-4o" that their users cannot change. */
#include "base/file.h"
#include "server/server.h"

#include <stdio.h>
#include <stdlib.h>

struct requested_model {
    const char *name; /* or NULL */
    char *address;    /* of the local model with that name, or NULL */
};

static bool matches(const struct load_options *load, struct requested_model requested)
{
    if (!*load->path || !requested.name)
        return false;
    if (text_equals(load->name, requested.name))
        return true;
    return requested.address &&
           (text_equals(load->path, requested.address) || path_is_same_file(load->path, requested.address));
}

static bool is_loaded_or_default(struct worker *worker, struct requested_model requested)
{
    pthread_mutex_lock(&worker->lock);
    bool known = matches(&worker->default_model, requested) ||
                 (worker->model && matches(&worker->model->load, requested));
    pthread_mutex_unlock(&worker->lock);
    return known;
}

/* The model to switch to, whose path is empty if no switch is needed. Call it with the lock. */
static struct load_options choose(const sl_server *server, struct requested_model requested)
{
    const struct worker *worker = &server->worker;
    if (worker->model && matches(&worker->model->load, requested))
        return (struct load_options){0};
    if (!requested.address || matches(&worker->default_model, requested))
        return worker->default_model;
    struct load_options load = server->load_defaults;
    load.on_demand = true;
    snprintf(load.name, sizeof load.name, "%s", requested.name);
    snprintf(load.path, sizeof load.path, "%s", requested.address);
    return load;
}

/* A model that cannot run must not cost the loaded one its caches. */
static bool can_run(struct http_request *http, const char *name)
{
    if (!http_request_hold(http, HEADER_BYTES))
        return false;
    bool ok = api_check_local(name, HEADER_BYTES, &http->failure.error);
    http_request_release(http, HEADER_BYTES);
    return ok;
}

static bool switch_model(struct http_request *http, struct load_options *to)
{
    if (!http_request_check_client(http) || (to->on_demand && !can_run(http, to->name)))
        return false;
    log_note(&http->server->log, "switching to %s", to->name);
    const char *drafter = *to->drafter_path ? to->drafter_path : NULL;
    if (worker_change_model(&http->server->worker, to, to->path, drafter, &http->failure))
        return true;
    if (http_error_status(&http->failure) == HTTP_CONFLICT)
        return REFUSE(&http->failure, HTTP_UNAVAILABLE, STILL_LOADING);
    return false;
}

/* /admin/load may come between any two steps, so choosing and acquiring happen under one lock. */
static struct loaded_model *acquire(struct http_request *http, struct requested_model requested)
{
    struct worker *worker = &http->server->worker;
    for (;;) {
        pthread_mutex_lock(&worker->lock);
        struct load_options to = choose(http->server, requested);
        struct loaded_model *model = *to.path ? NULL : worker_ready_model(worker, &http->failure);
        if (model)
            worker->users++;
        pthread_mutex_unlock(&worker->lock);
        if (!*to.path || !switch_model(http, &to))
            return model;
    }
}

/* Requests that come during a switch wait behind it, and are not told to try again. */
struct loaded_model *switching_acquire(struct http_request *http, const char *name)
{
    struct worker *worker = &http->server->worker;
    struct requested_model requested = {.name = name};
    pthread_mutex_lock(&worker->choosing);
    bool ok = !name || is_loaded_or_default(worker, requested) ||
              api_find_local(name, &requested.address, &http->failure.error);
    struct loaded_model *model = ok ? acquire(http, requested) : NULL;
    pthread_mutex_unlock(&worker->choosing);
    free(requested.address);
    return model;
}
