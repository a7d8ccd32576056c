#include "server/switching.h"

#include "api/resolve.h"
#include "base/path.h"
#include "hub/local.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The model that a request asks for. */
struct wish {
    const char *name; /* or NULL */
    char *address;    /* of the local model with that name, or NULL */
};

static bool grants(const struct load_options *order, struct wish wish)
{
    if (!order->path || !wish.name)
        return false;
    if (strcmp(order->name, wish.name) == 0)
        return true;
    return wish.address &&
           (strcmp(order->path, wish.address) == 0 || path_is_same_file(order->path, wish.address));
}

static bool is_known(struct worker *host, const char *name)
{
    struct wish wish = {name, NULL};
    pthread_mutex_lock(&host->lock);
    bool known = grants(&host->absent.order, wish) || (host->loaded && grants(&host->loaded->order, wish));
    pthread_mutex_unlock(&host->lock);
    return known;
}

/* A server shows its own model without the folder or the organization, so a client may know any by such a
 * name.
 */
static bool find_by_short_name(struct wish *wish, struct http_error *fault)
{
    struct finds finds = {0};
    bool ok = local_list(&finds, NULL, &fault->error);
    for (size_t i = 0; ok && i < finds.count; i++) {
        struct load_options shown;
        load_options_name(&shown, finds.items[i].name);
        if (find_goes_by_path(&finds.items[i]) || strcmp(shown.name, wish->name) != 0)
            continue;
        ok = wish->address ? REFUSE(fault, HTTP_NOT_FOUND,
                                    "several models are called '%s'; give a name from /v1/models", shown.name)
                           : api_resolve_local(finds.items[i].name, 0, &wish->address, &fault->error);
    }
    local_free(&finds);
    return ok;
}

static bool find_local(struct wish *wish, struct http_error *fault)
{
    return api_resolve_local(wish->name, 0, &wish->address, &fault->error) &&
           (wish->address || find_by_short_name(wish, fault));
}

/* A model to load, with paths of its own. */
struct choice {
    struct load_options order;
    char *path, *drafter_path;
};

static bool copy_paths(struct choice *choice, const char *path, const char *drafter_path, sl_error *error)
{
    choice->order.path = choice->order.drafter_path = NULL;
    return (choice->path = string_format(error, "%s", path)) &&
           (!drafter_path || (choice->drafter_path = string_format(error, "%s", drafter_path)));
}

static bool invite(const sl_server *server, struct wish wish, struct choice *choice, sl_error *error)
{
    if (!server_order(server, wish.name, &choice->order, error))
        return false;
    choice->order.is_guest = true;
    snprintf(choice->order.name, sizeof choice->order.name, "%s", wish.name);
    return copy_paths(choice, wish.address, NULL, error);
}

/* It leaves the choice's path NULL if no change is needed. The lock is held. */
static bool choose(const sl_server *server, struct wish wish, struct choice *choice, sl_error *error)
{
    const struct worker *host = &server->host;
    const struct load_options *own = &host->absent.order;
    if (host->loaded && grants(&host->loaded->order, wish))
        return true;
    if (wish.address && !grants(own, wish))
        return invite(server, wish, choice, error);
    if (!own->path)
        return true;
    choice->order = *own;
    return copy_paths(choice, own->path, own->drafter_path, error);
}

/* A model that cannot run must not cost the loaded one its caches. */
static bool can_run(struct http_request *request, const char *name)
{
    char *address = NULL;
    if (!request_hold(request, HEADER_BYTES))
        return false;
    bool ok = api_resolve_local(name, HEADER_BYTES, &address, &request->fault.error);
    request_let_go(request, HEADER_BYTES);
    free(address);
    return ok;
}

static bool bring(struct http_request *request, struct choice *choice)
{
    struct http_error *fault = &request->fault;
    if (request_abandoned(request))
        return REFUSE(fault, HTTP_BAD_REQUEST, "the client left, so its request was cancelled");
    if (choice->order.is_guest && !can_run(request, choice->order.name))
        return false;
    log_note(&request->server->log, "switching to %s", choice->order.name);
    if (host_change(&request->server->host, &choice->order, choice->path, choice->drafter_path, fault))
        return true;
    if (http_error_status(fault) == HTTP_CONFLICT)
        return REFUSE(fault, HTTP_UNAVAILABLE, STILL_LOADING);
    return false;
}

/* /admin/load may come between any two steps, so the choice and the acquiring are one. */
static struct loaded_model *acquire(struct http_request *request, struct wish wish)
{
    struct worker *host = &request->server->host;
    for (;;) {
        struct choice choice = {0};
        pthread_mutex_lock(&host->lock);
        bool ok = choose(request->server, wish, &choice, &request->fault.error);
        struct loaded_model *loaded = ok && !choice.path ? host_acquire_locked(host, &request->fault) : NULL;
        pthread_mutex_unlock(&host->lock);
        bool changed = ok && choice.path && bring(request, &choice);
        free(choice.path);
        free(choice.drafter_path);
        if (!changed)
            return loaded;
    }
}

/* Requests that come during a switch wait behind it, and are not told to try again. */
struct loaded_model *switching_acquire(struct http_request *request, const char *name)
{
    struct worker *host = &request->server->host;
    struct wish wish = {name, NULL};
    pthread_mutex_lock(&host->choosing);
    bool ok = !name || is_known(host, name) || find_local(&wish, &request->fault);
    struct loaded_model *loaded = ok ? acquire(request, wish) : NULL;
    pthread_mutex_unlock(&host->choosing);
    free(wish.address);
    return loaded;
}
