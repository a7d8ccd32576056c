/* The routes that change the model. Each answers when it is done, as /health does. */
#include "server/ask.h"
#include "server/server.h"

#include <stdio.h>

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

static void read_overrides(struct fields *f, const json_object *body, struct order *order)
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
    ask_read_thinking(f, body, &order->thinking, &order->effort);
}

const char *admin_read_order(struct request *request, struct order *order)
{
    struct fields f = {.error = &request->fault.error};
    const char *model = field_needed_text(&f, request->json, "model");
    if (f.failed || !server_order(request->server, model, order, f.error))
        return NULL;
    read_overrides(&f, request->json, order);
    return f.failed ? NULL : model;
}

bool route_load(struct request *request)
{
    struct fields f = {.error = &request->fault.error};
    struct order order;
    const char *drafter = field_text(&f, request->json, "drafter", NULL),
               *model = f.failed ? NULL : admin_read_order(request, &order);
    return model && host_change(&request->server->host, &order, model, drafter, &request->fault) &&
           route_health(request);
}

bool route_pull(struct request *request)
{
    struct fields f = {.error = &request->fault.error};
    const char *model = field_needed_text(&f, request->json, "model");
    return !f.failed && host_pull(&request->server->host, model, &request->fault) && route_health(request);
}

bool route_cancel_load(struct request *request)
{
    json_print(&request->reply,
               host_cancel_change(&request->server->host) ? "{'cancelled':true}" : "{'cancelled':false}");
    return true;
}

bool route_unload(struct request *request)
{
    return host_change(&request->server->host, NULL, NULL, NULL, &request->fault) && route_health(request);
}
