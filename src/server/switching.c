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
    if (!load->path || !requested.name)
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

/* A model to switch to. It has its own copies of the paths, which outlive the lock. */
struct model_switch {
    struct load_options load;
    char *path, *drafter_path;
};

static bool copy_paths(struct model_switch *to, const char *path, const char *drafter_path, sl_error *error)
{
    to->load.path = to->load.drafter_path = NULL;
    to->path = string_format(error, "%s", path);
    if (!to->path || !drafter_path)
        return to->path != NULL;
    to->drafter_path = string_format(error, "%s", drafter_path);
    return to->drafter_path != NULL;
}

/* Leaves to->path NULL if no switch is needed. Call it with the lock. */
static bool choose(const sl_server *server, struct requested_model requested, struct model_switch *to,
                   sl_error *error)
{
    const struct worker *worker = &server->worker;
    const struct load_options *default_model = &worker->default_model;
    if (worker->model && matches(&worker->model->load, requested))
        return true;
    if (requested.address && !matches(default_model, requested)) {
        if (!server_load_options(server, requested.name, &to->load, error))
            return false;
        to->load.on_demand = true;
        snprintf(to->load.name, sizeof to->load.name, "%s", requested.name);
        return copy_paths(to, requested.address, NULL, error);
    }
    if (!default_model->path)
        return true;
    to->load = *default_model;
    return copy_paths(to, default_model->path, default_model->drafter_path, error);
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

static bool switch_model(struct http_request *http, struct model_switch *to)
{
    if (http_request_abandoned(http))
        return REFUSE(&http->failure, HTTP_BAD_REQUEST, "the client left, so its request was cancelled");
    if (to->load.on_demand && !can_run(http, to->load.name))
        return false;
    log_note(&http->server->log, "switching to %s", to->load.name);
    if (worker_change_model(&http->server->worker, &to->load, to->path, to->drafter_path, &http->failure))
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
        struct model_switch to = {0};
        pthread_mutex_lock(&worker->lock);
        bool ok = choose(http->server, requested, &to, &http->failure.error);
        struct loaded_model *model = ok && !to.path ? worker_acquire_locked(worker, &http->failure) : NULL;
        pthread_mutex_unlock(&worker->lock);
        bool switched = ok && to.path && switch_model(http, &to);
        free(to.path);
        free(to.drafter_path);
        if (!switched)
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
