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

static void read_overrides(struct fields *f, const json_object *body, struct order *order)
{
    sl_engine_options *o = &order->engine;
    o->budget = read_size(f, body, "budget", o->budget);
    o->kv_budget = read_size(f, body, "kv_budget", o->kv_budget);
    o->kv_bits = read_count(f, body, "kv_bits", o->kv_bits);
    o->context_window = read_count(f, body, "context_window", o->context_window);
    o->accept_top_k = read_count(f, body, "accept_top_k", o->accept_top_k);
    o->max_draft = read_amount(f, body, "max_draft", o->max_draft);
    o->tree = read_amount(f, body, "tree", o->tree);
    o->no_lookup_drafts = field_flag(f, body, "no_lookup_drafts", o->no_lookup_drafts);
    snprintf(order->mode, sizeof order->mode, "%s", field_text(f, body, "mode", o->mode ? o->mode : "auto"));
    if (json_member(body, "model_name"))
        snprintf(order->name, sizeof order->name, "%s", field_needed_text(f, body, "model_name"));
    ask_read_thinking(f, body, &order->thinking, &order->effort);
}

bool route_load(struct request *request)
{
    struct fields f = {.error = &request->fault.error};
    const char *model = field_needed_text(&f, request->json, "model"),
               *drafter = field_text(&f, request->json, "drafter", NULL);
    struct order order;
    if (f.failed || !server_order(request->server, model, &order, f.error))
        return false;
    read_overrides(&f, request->json, &order);
    return !f.failed && host_change(&request->server->host, &order, model, drafter, &request->fault) &&
           route_health(request);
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
