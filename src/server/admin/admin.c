/* The routes that change the model. Each answers when it is done, as /health does.
 *
 * Other users of the machine can reach a server that has no key. So a client that is not trusted may choose
 * only among the listed models, within the server's budgets, and learns nothing of which paths exist. */
#include "base/ledger.h"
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

static int32_t read_draft_count(struct fields *f, const json_object *body, const char *key, int32_t fallback)
{
    if (text_equals(json_string(body, key), "auto"))
        return 0;
    if (text_equals(json_string(body, key), "off"))
        return SL_OFF;
    int64_t count = field_integer(f, body, key, BETWEEN(0, INT32_MAX), -1);
    if (count < 0)
        return fallback;
    return count ? (int32_t)count : SL_OFF;
}

static uint32_t read_count(struct fields *f, const json_object *body, const char *key, uint32_t fallback)
{
    return (uint32_t)field_integer(f, body, key, BETWEEN(1, INT32_MAX), fallback);
}

/* Returns a static string, since the options outlive the body. */
static const char *read_device(struct fields *f, const json_object *body, const char *fallback)
{
    static const char *const devices[] = {"auto", "cpu", "cuda"};
    const char *name = field_text(f, body, "device", NULL);
    for (size_t i = 0; name && i < COUNT_OF(devices); i++)
        if (text_equals(name, devices[i]))
            return devices[i];
    if (name)
        fields_refuse(f, "device is '%.40s'; give auto, cpu or cuda", name);
    return fallback;
}

static void read_overrides(struct fields *f, const json_object *body, struct load_options *load)
{
    sl_engine_options *o = &load->engine;
    o->budget = read_size(f, body, "budget", o->budget);
    o->kv_budget = read_size(f, body, "kv_budget", o->kv_budget);
    o->gpu_budget = read_size(f, body, "gpu_budget", o->gpu_budget);
    o->device = read_device(f, body, o->device);
    o->kv_bits = read_count(f, body, "kv_bits", o->kv_bits);
    o->context_window = read_count(f, body, "context_window", o->context_window);
    o->accept_top_k = read_count(f, body, "accept_top_k", o->accept_top_k);
    o->max_draft = read_draft_count(f, body, "max_draft", o->max_draft);
    o->tree = read_draft_count(f, body, "tree", o->tree);
    o->no_lookup_drafts = field_flag(f, body, "no_lookup_drafts", o->no_lookup_drafts);
    o->drafter_window = read_count(f, body, "drafter_window", o->drafter_window);
    o->confidence_threshold =
        (float)field_number(f, body, "confidence_threshold", BETWEEN(0, 1), o->confidence_threshold);
    snprintf(load->mode, sizeof load->mode, "%s", field_text(f, body, "mode", o->mode ? o->mode : "auto"));
    if (json_member(body, "model_name"))
        snprintf(load->name, sizeof load->name, "%s", field_needed_text(f, body, "model_name"));
    settings_read_thinking(f, body, &load->thinking, &load->effort);
}

/* What to resolve for a name that the client gave. The caller frees it. */
static char *locate(struct http_request *http, const char *name)
{
    if (http->trusted)
        return string_format(&http->failure.error, "%s", name);
    char *address;
    if (api_find_listed(name, &address, &http->failure.error) && !address)
        (void)REFUSE(&http->failure, HTTP_FORBIDDEN,
                     "no listed model has that name, and a path or a download " NEEDS_TRUST);
    return address;
}

char *admin_read_load(struct http_request *http, struct load_options *load)
{
    struct fields f = {.error = &http->failure.error};
    const char *model = field_needed_text(&f, http->json, "model");
    *load = server_load_options(http->server, model);
    read_overrides(&f, http->json, load);
    return f.failed ? NULL : locate(http, model);
}

/* A server that was given no budget has the machine's, which the library never exceeds. */
static bool is_raised(uint64_t asked, uint64_t own)
{
    return own && asked > own;
}

static bool check_budget(struct http_request *http, const char *key, uint64_t asked, uint64_t own)
{
    return http->trusted || !is_raised(asked, own) ||
           REFUSE(&http->failure, HTTP_FORBIDDEN, "a %s above the server's own of %s " NEEDS_TRUST, key,
                  size_text(own).text);
}

static void warn_of_budget(struct server_log *log, const char *key, uint64_t asked, uint64_t own)
{
    if (!is_raised(asked, own))
        return;
    log_warn(log, phrase("this model was loaded with a %s of %s, above the server's own of %s", key,
                         size_text(asked).text, size_text(own).text)
                      .text);
}

static bool load_model(struct http_request *http, struct load_options *load, const char *model,
                       const char *drafter)
{
    sl_server *server = http->server;
    const sl_engine_options asked = load->engine, *own = &server->load_defaults.engine;
    if (!http->trusted && !drafter && api_mode_downloads_head(model, load->mode))
        return REFUSE(&http->failure, HTTP_FORBIDDEN, "the mode %s downloads a head, which " NEEDS_TRUST,
                      load->mode);
    if (!check_budget(http, "budget", asked.budget, own->budget) ||
        !check_budget(http, "gpu_budget", asked.gpu_budget, own->gpu_budget) ||
        !worker_change_model(&server->worker, load, model, drafter, &http->failure))
        return false;
    warn_of_budget(&server->log, "budget", asked.budget, own->budget);
    warn_of_budget(&server->log, "gpu_budget", asked.gpu_budget, own->gpu_budget);
    return true;
}

bool route_load(struct http_request *http)
{
    struct fields f = {.error = &http->failure.error};
    struct load_options load;
    const char *drafter_name = field_text(&f, http->json, "drafter", NULL);
    char *model = f.failed ? NULL : admin_read_load(http, &load);
    char *drafter = model && drafter_name ? locate(http, drafter_name) : NULL;
    bool ok = model && (drafter || !drafter_name) && load_model(http, &load, model, drafter);
    free(model);
    free(drafter);
    return ok && route_health(http);
}

bool route_pull(struct http_request *http)
{
    if (!http->trusted)
        return REFUSE(&http->failure, HTTP_FORBIDDEN, "a download " NEEDS_TRUST);
    struct fields f = {.error = &http->failure.error};
    const char *model = field_needed_text(&f, http->json, "model");
    if (f.failed || !worker_pull(&http->server->worker, model, &http->failure) || !route_health(http))
        return false;
    http->status = HTTP_OK; /* whatever the state of the loaded model */
    return true;
}

bool route_cancel_load(struct http_request *http)
{
    json_print(&http->reply,
               worker_cancel_change(&http->server->worker) ? "{'cancelled':true}" : "{'cancelled':false}");
    return true;
}

bool route_unload(struct http_request *http)
{
    return worker_change_model(&http->server->worker, NULL, NULL, NULL, &http->failure) && route_health(http);
}
