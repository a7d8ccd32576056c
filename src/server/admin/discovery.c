/* The routes that tell of models which are not loaded: those on this machine, and how one would run. */
#include "base/os/os.h"
#include "server/server.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* The headers of a checkpoint with 100,000 tensors need this beside HEADER_BYTES. */
    MORE_HEADER_BYTES = 64 * MIB,
    /* With less, the CPU's caches would flatter the measurement. */
    LEAST_PROBE_BYTES = 64 * MIB,
    PROBE_BYTES = 256 * MIB,
};

static const double PROBE_SECONDS = 1.5;

static bool is_wanted(void *context, const sl_progress *progress)
{
    (void)progress;
    const struct http_request *http = context;
    return !http->server->worker.closing && !os_peer_closed(http->connection->socket);
}

static bool begin(struct http_request *http)
{
    return http_request_hold(http, HEADER_BYTES) && admin_memory_open(&http->server->worker, &http->failure);
}

/* A model's name is its path when another model has its name. Only a trusted client may see paths. */
static void write_listing(void *context, const sl_listing *model)
{
    struct http_request *http = context;
    struct json_writer *out = &http->reply;
    char problem[sizeof(sl_error)];
    snprintf(problem, sizeof problem, "%s", model->problem ? model->problem : "");
    if (!http->trusted) {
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

bool route_local_models(struct http_request *http)
{
    struct worker *worker = &http->server->worker;
    sl_observer observer = {.context = http, .progress = is_wanted};
    if (!begin(http))
        return false;
    uint64_t room = HEADER_BYTES + admin_memory_set(worker, MORE_HEADER_BYTES);
    json_print(&http->reply, "{'models':[");
    bool ok = sl_models_within(room, write_listing, http, &observer, &http->failure.error);
    json_print(&http->reply, http->trusted ? "],'listed_only':false}" : "],'listed_only':true}");
    admin_memory_close(worker);
    return ok;
}

/* A measurement, which is cancelled as soon as the engine does any work. The probe cannot tell that by
 * itself, since the engine's CPU time is its own process's. */
struct idle_watch {
    struct http_request *http;
    uint64_t passes; /* the engine's count at the start */
    bool started, disturbed;
};

static bool engine_stays_idle(void *context, const sl_progress *progress)
{
    struct idle_watch *watch = context;
    struct worker *worker = &watch->http->server->worker;
    pthread_mutex_lock(&worker->lock);
    watch->disturbed = worker->open_requests || worker->changing ||
                       (watch->started && worker->engine_counts.passes != watch->passes);
    watch->passes = worker->engine_counts.passes;
    watch->started = true;
    pthread_mutex_unlock(&worker->lock);
    return !watch->disturbed && is_wanted(watch->http, progress);
}

static sl_speeds *measure_speeds(struct http_request *http, sl_engine_options options, sl_error *why_not)
{
    struct idle_watch watch = {.http = http};
    options.observer = &(sl_observer){.context = &watch, .progress = engine_stays_idle};
    uint64_t memory =
        engine_stays_idle(&watch, NULL) ? admin_memory_set(&http->server->worker, PROBE_BYTES) : 0;
    sl_speeds *speeds = NULL;
    if (memory >= LEAST_PROBE_BYTES)
        speeds = sl_speeds_measure(NULL, &options, memory, PROBE_SECONDS, why_not);
    else
        error_set(why_not, SL_ERROR_BUDGET,
                  "the budget has no room to measure the machine; run 'sluice doctor' once");
    if (watch.disturbed)
        error_set(why_not, SL_ERROR_CANCELLED,
                  "the machine cannot be measured while the server works; ask again when it is idle");
    return speeds;
}

/* The speeds that doctor saved, or else this server's own until they expire. The caller has the admin memory,
 * which keeps other threads away from server->speeds. */
static const sl_speeds *find_speeds(struct http_request *http, const sl_engine_options *options,
                                    sl_error *why_not)
{
    sl_server *server = http->server;
    sl_speeds *saved = sl_speeds_recall(options, why_not);
    if (saved || !server->speeds || api_speeds_expired(server->speeds)) {
        free(server->speeds);
        server->speeds = saved ? saved : measure_speeds(http, *options, why_not);
    }
    return server->speeds;
}

/* The memory for requests is a share of the budget. This corrects a budget that was worked out with another
 * budget's share. */
static uint64_t with_own_share(uint64_t budget, uint64_t planned_share)
{
    uint64_t rest = budget - planned_share, whole = rest;
    while (whole < rest + request_memory_for(whole))
        whole = round_up(rest + request_memory_for(whole), MIB);
    return whole;
}

static void write_preview(const sl_preview *preview, uint64_t budget, struct json_writer *out)
{
    const sl_plan *plan = preview->plan;
    uint64_t share = request_memory_for(budget), available = os_available_memory();
    if (preview->fits)
        budget = plan->budget;
    else if (!budget)
        budget = available;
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

/* As a member of an object. `p` may be NULL. */
static void write_speed(const char *key, const sl_prediction *p, struct json_writer *out)
{
    if (!p) {
        json_print(out, ",%s:null", key);
        return;
    }
    json_print(out, ",%s:{'decode_tok_s':%g,'prefill_tok_s':%g,'bytes_read':%zu,'expert_hit_rate':%g,", key,
               p->decode_tok_s, p->prefill_tok_s, (size_t)p->bytes_read, p->expert_hit_rate);
    json_print(out, "'decode_tok_s_range':[%g,%g],'prefill_tok_s_range':[%g,%g],", p->decode_range.low,
               p->decode_range.high, p->prefill_range.low, p->prefill_range.high);
    json_print(out, "'bytes_read_range':[%g,%g],'expert_hit_rate_range':[%g,%g],", p->bytes_read_range.low,
               p->bytes_read_range.high, p->expert_hit_range.low, p->expert_hit_range.high);
    json_print(out, "'longest_tokens':%zu,'longest_decode_tok_s':%g,'longest_decode_tok_s_range':[%g,%g],",
               (size_t)p->longest_tokens, p->longest_decode_tok_s, p->longest_decode_range.low,
               p->longest_decode_range.high);
    const sl_drafter_gain *gain = &p->drafter;
    json_print(out, "'drafter_gain':{'bytes':%zu,'acceptance_rate':[%g,%g],'speedup':[%g,%g]",
               (size_t)gain->bytes, gain->acceptance.low, gain->acceptance.high, gain->speedup.low,
               gain->speedup.high);
    json_field_bool(out, "fits", gain->fits);
    json_field_bool(out, "pays", gain->pays);
    json_print(out, "}}");
}

bool route_plan(struct http_request *http)
{
    sl_server *server = http->server;
    struct fields f = {.error = &http->failure.error};
    uint32_t tokens = (uint32_t)field_integer(&f, http->json, "tokens", BETWEEN(1, INT32_MAX), 0);
    struct load_options load;
    char *model = f.failed ? NULL : admin_read_load(http, &load);
    if (!model || !begin(http)) {
        free(model);
        return false;
    }
    sl_observer observer = {.context = http, .progress = is_wanted};
    sl_engine_options *options = &load.engine;
    options->observer = &observer;
    sl_error why_not = {0};
    const sl_speeds *speeds = find_speeds(http, options, &why_not);
    sl_speeds *typical = speeds ? NULL : sl_speeds_typical(options, f.error);
    uint64_t room = HEADER_BYTES + admin_memory_set(&server->worker, MORE_HEADER_BYTES);
    uint64_t set_aside = server->worker.connection_bytes + request_memory_for(options->budget) +
                         (server->options.no_prefix_cache ? 0 : session_prefix_cache_bytes());
    sl_preview *preview =
        sl_model_preview(model, options, tokens, set_aside, room, speeds ? speeds : typical, f.error);
    bool measured = speeds != NULL;
    admin_memory_close(&server->worker);
    free(typical);
    free(model);
    if (!preview)
        return false;
    redact_paths(why_not.message);
    write_preview(preview, options->budget, &http->reply);
    write_speed("speed", measured ? preview->prediction : NULL, &http->reply);
    write_speed("typical_speed", measured ? NULL : preview->prediction, &http->reply);
    write_speed("gpu_speed", preview->gpu_prediction, &http->reply);
    json_print(&http->reply, ",'speed_unknown':%s}", json_nullable(measured ? NULL : why_not.message));
    free(preview);
    return true;
}
