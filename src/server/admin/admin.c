/* The routes that change the model. Each answers when it is done, as /health does.
 *
 * Other users of the machine can reach a server that has no key. So a client that is not trusted may choose
 * only among the listed models, within the server's budgets, and learns nothing of which paths exist. */
#include "hub/heads.h"
#include "hub/hub.h"
#include "hub/local.h"
#include "protocol/request.h"
#include "server/server.h"

#include <stdio.h>
#include <stdlib.h>

#define NEEDS_TRUST                                                                                          \
    "needs a key; start the server with SLUICE_API_KEY set, or use the page that 'sluice web' opens"

static uint64_t read_size(struct fields *f, const json_object *body, const char *key, uint64_t fallback)
{
    const char *text = json_string(body, key);
    if (!text)
        return (uint64_t)field_integer(f, body, key, BETWEEN(1, 0x1p53), (int64_t)fallback);
    uint64_t bytes = fallback;
    if (!sl_parse_size(text, &bytes))
        fields_refuse(f, "%s is '%.40s'; give bytes, or a size with its unit, such as \"4G\"", key, text);
    return bytes;
}

static int32_t read_amount(struct fields *f, const json_object *body, const char *key, int32_t fallback)
{
    const char *word = json_string(body, key);
    if (word && (is(word, "auto") || is(word, "off")))
        return is(word, "off") ? SL_OFF : 0;
    int64_t count = field_integer(f, body, key, BETWEEN(0, INT32_MAX), -1);
    return count < 0 ? fallback : count ? (int32_t)count : SL_OFF;
}

static uint32_t read_count(struct fields *f, const json_object *body, const char *key, uint32_t fallback)
{
    return (uint32_t)field_integer(f, body, key, BETWEEN(1, INT32_MAX), fallback);
}

/* The order outlives the body, and so must the name. */
static const char *read_device(struct fields *f, const json_object *body, const char *fallback)
{
    static const char *const devices[] = {"auto", "cpu", "cuda"};
    const char *name = field_text(f, body, "device", NULL);
    for (size_t i = 0; name && i < COUNT_OF(devices); i++)
        if (is(name, devices[i]))
            return devices[i];
    if (name)
        fields_refuse(f, "device is '%.40s'; give auto, cpu or cuda", name);
    return fallback;
}

static void read_overrides(struct fields *f, const json_object *body, struct load_options *order)
{
    sl_engine_options *o = &order->engine;
    o->budget = read_size(f, body, "budget", o->budget);
    o->kv_budget = read_size(f, body, "kv_budget", o->kv_budget);
    o->gpu_budget = read_size(f, body, "gpu_budget", o->gpu_budget);
    o->device = read_device(f, body, o->device);
    o->kv_bits = read_count(f, body, "kv_bits", o->kv_bits);
    o->context_window = read_count(f, body, "context_window", o->context_window);
    o->accept_top_k = read_count(f, body, "accept_top_k", o->accept_top_k);
    o->max_draft = read_amount(f, body, "max_draft", o->max_draft);
    o->tree = read_amount(f, body, "tree", o->tree);
    o->no_lookup_drafts = field_flag(f, body, "no_lookup_drafts", o->no_lookup_drafts);
    o->drafter_window = read_count(f, body, "drafter_window", o->drafter_window);
    o->confidence_threshold =
        (float)field_number(f, body, "confidence_threshold", BETWEEN(0, 1), o->confidence_threshold);
    snprintf(order->mode, sizeof order->mode, "%s", field_text(f, body, "mode", o->mode ? o->mode : "auto"));
    if (json_member(body, "model_name"))
        snprintf(order->name, sizeof order->name, "%s", field_needed_text(f, body, "model_name"));
    api_request_read_thinking(f, body, &order->thinking, &order->effort);
}

/* What to open for the model that /admin/models lists by this name. The name is never tried as a path or on
 * the hub, so any client may choose it. */
static char *find_listed(const char *name, struct http_error *fault)
{
    struct finds finds = {0};
    bool ok = local_list(&finds, NULL, &fault->error);
    const struct find *found = NULL;
    for (size_t i = 0; i < finds.count; i++)
        if (is(finds.items[i].name, name) && !find_goes_by_path(&finds.items[i]))
            found = &finds.items[i];
    ok = ok &&
         (found || REFUSE(fault, HTTP_FORBIDDEN,
                          "no listed model has that name, and a path or a download " NEEDS_TRUST)) &&
         (!found->problem || FAIL(&fault->error, SL_ERROR_UNSUPPORTED, "%.700s: %s", name, found->problem));
    /* An Ollama model's path leads to its weights alone, without its Modelfile. */
    char *address =
        ok ? string_format(&fault->error, "%s", found->manifest ? found->name : found->path) : NULL;
    local_free(&finds);
    return address;
}

/* What to resolve for a name that the client gave. The caller frees it. */
static char *locate(struct http_request *request, const char *name)
{
    return request->trusted ? string_format(&request->fault.error, "%s", name)
                            : find_listed(name, &request->fault);
}

char *admin_read_order(struct http_request *request, struct load_options *order)
{
    struct fields f = {.error = &request->fault.error};
    const char *model = field_needed_text(&f, request->json, "model");
    if (f.failed || !server_order(request->server, model, order, f.error))
        return NULL;
    read_overrides(&f, request->json, order);
    return f.failed ? NULL : locate(request, model);
}

/* A budget that the server was not given is the machine's, which the library keeps to. */
static bool is_raised(uint64_t asked, uint64_t own)
{
    return own && asked > own;
}

static bool check_budget(struct http_request *request, const char *key, uint64_t asked, uint64_t own)
{
    return request->trusted || !is_raised(asked, own) ||
           REFUSE(&request->fault, HTTP_FORBIDDEN, "a %s above the server's own of %s " NEEDS_TRUST, key,
                  size_text(own).text);
}

static void warn_of_budget(struct server_log *log, const char *key, uint64_t asked, uint64_t own)
{
    if (!is_raised(asked, own))
        return;
    char line[160];
    snprintf(line, sizeof line, "this model was loaded with a %s of %s, above the server's own of %s", key,
             size_text(asked).text, size_text(own).text);
    log_warn(log, line);
}

/* With no drafter, a mode such as dflash has the library download the head that is published for the model.
 */
static bool would_download_head(const char *path, const char *mode)
{
    const struct published_head *head = heads_next(path, NULL);
    while (head && !is(head->mode, mode))
        head = heads_next(path, head);
    if (!head)
        return false;
    char *cached = hub_resolve(head->repo, HUB_CACHE_ONLY | HUB_MAYBE_HEAD, NULL, &(sl_error){0});
    bool missing = !cached;
    free(cached);
    return missing;
}

static bool load(struct http_request *request, struct load_options *order, const char *model,
                 const char *drafter)
{
    sl_server *server = request->server;
    const sl_engine_options asked = order->engine, *own = &server->engine;
    if (!request->trusted && !drafter && would_download_head(model, order->mode))
        return REFUSE(&request->fault, HTTP_FORBIDDEN, "the mode %s downloads a head, which " NEEDS_TRUST,
                      order->mode);
    if (!check_budget(request, "budget", asked.budget, own->budget) ||
        !check_budget(request, "gpu_budget", asked.gpu_budget, own->gpu_budget) ||
        !host_change(&server->host, order, model, drafter, &request->fault))
        return false;
    warn_of_budget(&server->log, "budget", asked.budget, own->budget);
    warn_of_budget(&server->log, "gpu_budget", asked.gpu_budget, own->gpu_budget);
    return true;
}

bool route_load(struct http_request *request)
{
    struct fields f = {.error = &request->fault.error};
    struct load_options order;
    const char *drafter_name = field_text(&f, request->json, "drafter", NULL);
    char *model = f.failed ? NULL : admin_read_order(request, &order);
    char *drafter = model && drafter_name ? locate(request, drafter_name) : NULL;
    bool ok = model && (drafter || !drafter_name) && load(request, &order, model, drafter);
    free(model);
    free(drafter);
    return ok && route_health(request);
}

bool route_pull(struct http_request *request)
{
    if (!request->trusted)
        return REFUSE(&request->fault, HTTP_FORBIDDEN, "a download " NEEDS_TRUST);
    struct fields f = {.error = &request->fault.error};
    const char *model = field_needed_text(&f, request->json, "model");
    if (f.failed || !host_pull(&request->server->host, model, &request->fault) || !route_health(request))
        return false;
    request->status = HTTP_OK; /* whatever the state of the loaded model */
    return true;
}

bool route_cancel_load(struct http_request *request)
{
    json_print(&request->reply,
               host_cancel_change(&request->server->host) ? "{'cancelled':true}" : "{'cancelled':false}");
    return true;
}

bool route_unload(struct http_request *request)
{
    return host_change(&request->server->host, NULL, NULL, NULL, &request->fault) && route_health(request);
}
