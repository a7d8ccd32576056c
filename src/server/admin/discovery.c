/* The routes that tell of models which are not loaded: those on this machine, and how one would run. */
#include "api/plan/preview.h"
#include "base/os/os.h"
#include "protocol/fields.h"
#include "server/http/redact.h"
#include "server/server.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* The headers of a checkpoint with 100,000 tensors need this beside HEADER_BYTES. */
    HEADER_LOAN = 64 * MIB,
    /* With less, the CPU's caches would flatter the measurement. */
    LEAST_MEASURING_LOAN = 64 * MIB,
    MEASURING_LOAN = 256 * MIB,
};

static const double MEASURING_SECONDS = 1.5;

static bool is_wanted(void *context, const sl_progress *progress)
{
    (void)progress;
    const struct http_request *request = context;
    return !request->server->host.closing && !request_abandoned(request);
}

static sl_observer observer_of(struct http_request *request)
{
    return (sl_observer){sizeof(sl_observer), request, .progress = is_wanted};
}

static bool begin(struct http_request *request)
{
    return request_hold(request, HEADER_BYTES) && loan_open(&request->server->host, &request->fault);
}

/* A model goes by its path when another has its name. */
static void write_listing(void *context, const sl_listing *model)
{
    struct http_request *request = context;
    struct json_writer *out = &request->reply;
    char problem[sizeof(sl_error)];
    snprintf(problem, sizeof problem, "%s", model->problem ? model->problem : "");
    if (!request->trusted) {
        if (strcmp(model->name, model->path) == 0)
            return;
        redact_paths(problem);
    }
    json_next(out);
    json_print(out,
               "{'name':%s,'source':%s,'problem':%s,'family':%s,'type':%s,'bytes':%zu,'parameters':%zu,"
               "'experts':%zu,'active_experts':%zu,'context_window':%zu,'head':",
               model->name, model->source, json_nullable(*problem ? problem : NULL),
               json_nullable(model->family), json_nullable(model->type), (size_t)model->bytes,
               (size_t)model->parameters, (size_t)model->experts, (size_t)model->active_experts,
               (size_t)model->context_window);
    json_print(out, model->head ? "true}" : "false}");
}

bool route_local_models(struct http_request *request)
{
    struct worker *host = &request->server->host;
    sl_observer observer = observer_of(request);
    if (!begin(request))
        return false;
    uint64_t room = HEADER_BYTES + loan_set(host, HEADER_LOAN);
    json_print(&request->reply, "{'models':[");
    bool ok = sl_models_within(room, write_listing, request, &observer, &request->fault.error);
    json_print(&request->reply, request->trusted ? "],'listed_only':false}" : "],'listed_only':true}");
    loan_close(host);
    return ok;
}

/* The saved ones, or else those that this server measures once. The loan keeps other threads away. */
static const sl_speeds *find_speeds(sl_server *server, const sl_engine_options *options, sl_error *why_not)
{
    struct worker *host = &server->host;
    sl_speeds *saved = sl_speeds_recall(options, why_not);
    if (saved) {
        free(server->speeds);
        server->speeds = saved;
    }
    if (server->speeds)
        return server->speeds;
    pthread_mutex_lock(&host->lock);
    bool busy = host->tickets || host->changing;
    pthread_mutex_unlock(&host->lock);
    uint64_t memory = busy ? 0 : loan_set(host, MEASURING_LOAN);
    if (memory >= LEAST_MEASURING_LOAN)
        server->speeds = sl_speeds_measure(NULL, options, memory, MEASURING_SECONDS, why_not);
    else
        error_set(why_not, SL_ERROR_BUDGET, "%s",
                  busy ? "the machine cannot be measured while the server works; ask again when it is idle"
                       : "the budget has no room to measure the machine; run 'sluice doctor' once");
    return server->speeds;
}

/* The requests' share follows the budget, so another budget than the planned one has another share. */
static uint64_t with_own_share(uint64_t budget, uint64_t planned_share)
{
    uint64_t rest = budget - planned_share, whole = rest;
    while (whole < rest + share_of(whole))
        whole = round_up(rest + share_of(whole), MIB);
    return whole;
}

static void write_preview(const sl_preview *preview, uint64_t budget, struct json_writer *out)
{
    const sl_plan *plan = preview->plan;
    uint64_t share = share_of(budget), available = os_available_memory();
    budget = preview->fits ? plan->budget : budget ? budget : available;
    json_print(out, preview->fits ? "{'fits':true," : "{'fits':false,");
    json_print(out,
               "'budget_bytes':%zu,'available_bytes':%zu,'smallest_budget':%zu,'resident_budget':%zu,"
               "'download_bytes':%zu,'weight_bytes':%zu,'family':%s,'layers':%zu,'experts':%zu,"
               "'active_experts':%zu,'context_window':%zu,'tokens':%zu,",
               (size_t)budget, (size_t)available, (size_t)with_own_share(plan->smallest_budget, share),
               (size_t)with_own_share(plan->resident_budget, share), (size_t)preview->download_bytes,
               (size_t)(plan->dense_bytes + plan->expert_bytes + plan->embedding_bytes), plan->family,
               (size_t)plan->layers, (size_t)plan->experts, (size_t)plan->active_experts,
               (size_t)plan->context_window, (size_t)plan->tokens);
    uint64_t other = plan->runtime + plan->text + plan->scratch + plan->drafter;
    json_print(out, "'memory':{'kept':%zu,'ring':%zu,'expert_cache':%zu,'kv':%zu,'other':%zu,'unused':%zu}",
               (size_t)plan->kept, (size_t)plan->ring, (size_t)plan->expert_cache, (size_t)plan->state,
               (size_t)other, (size_t)plan->unused);
}

static void write_speed(const sl_prediction *speed, const sl_error *why_not, struct json_writer *out)
{
    if (speed)
        json_print(out,
                   ",'speed':{'decode_tok_s':%g,'prefill_tok_s':%g,'bytes_read':%zu,'expert_hit_rate':%g},"
                   "'speed_unknown':null}",
                   speed->decode_tok_s, speed->prefill_tok_s, (size_t)speed->bytes_read,
                   speed->expert_hit_rate);
    else
        json_print(out, ",'speed':null,'speed_unknown':%s}", why_not->message);
}

bool route_plan(struct http_request *request)
{
    sl_server *server = request->server;
    struct fields f = {.error = &request->fault.error};
    uint32_t tokens = (uint32_t)field_integer(&f, request->json, "tokens", BETWEEN(1, INT32_MAX), 0);
    struct load_options order;
    char *model = f.failed ? NULL : admin_read_order(request, &order);
    if (!model || !begin(request)) {
        free(model);
        return false;
    }
    sl_observer observer = observer_of(request);
    sl_engine_options *options = &order.engine;
    options->observer = &observer;
    sl_error why_not = {0};
    const sl_speeds *speeds = find_speeds(server, options, &why_not);
    uint64_t room = HEADER_BYTES + loan_set(&server->host, HEADER_LOAN);
    uint64_t set_aside = server->host.connection_bytes + share_of(options->budget) +
                         (server->options.no_prefix_cache ? 0 : preview_prefix_cache_bytes());
    sl_preview *preview = sl_model_preview(model, options, tokens, set_aside, room, speeds, f.error);
    loan_close(&server->host);
    free(model);
    if (!preview)
        return false;
    redact_paths(why_not.message);
    write_preview(preview, options->budget, &request->reply);
    write_speed(preview->prediction, &why_not, &request->reply);
    free(preview);
    return true;
}
