/* The routes that report on the server: /health, /machine, /engine, /metrics and /v1/models. */
#include "base/os/os.h"
#include "server/server.h"

#include <inttypes.h>
#include <math.h>

/* The server counts as stalled after this many heartbeats with no progress. No layer takes that long. */
enum { STALL_BEATS = 12 };

static const char *state_of(const struct worker *worker)
{
    if (worker->open_requests &&
        os_seconds() - worker->progress_at > STALL_BEATS * worker->options->heartbeat_seconds)
        return "stalled";
    if (worker->draining)
        return "draining";
    if (worker_is_loading(worker))
        return "loading";
    if (!worker->model)
        return "no_model";
    return session_files_changed(worker->model->session) ? "changed" : "ready";
}

static const char *load_stage(const struct worker *worker)
{
    if (worker->change)
        return worker->users ? "waiting" : "opening";
    return worker->load_progress.stage == SL_STAGE_VERIFY ? "verifying" : "downloading";
}

bool route_health(struct http_request *http)
{
    struct worker *worker = &http->server->worker;
    struct json_writer *out = &http->reply;
    pthread_mutex_lock(&worker->lock);
    const char *state = state_of(worker);
    size_t running = MIN(worker->engine_counts.running, worker->open_requests);
    json_print(out, "{'state':%s,'version':%s,'model':%s,'running':%zu,'waiting':%zu", state, sl_version(),
               json_nullable(worker->model ? worker->model->load.name : NULL), running,
               worker->open_requests - running);
    json_print(out, ",'fingerprint':%s", json_nullable(worker->model ? worker->model->fingerprint : NULL));
    if (worker->changing)
        json_print(out, ",'load':{'stage':%s,'done':%zu,'total':%zu}", load_stage(worker),
                   (size_t)worker->load_progress.done, (size_t)worker->load_progress.total);
    else
        json_print(out, ",'load':null");
    json_print(out, ",'warnings':[");
    if (strcmp(state, "changed") == 0)
        json_print(out, "%s",
                   "the model's files have changed since it was loaded; load the model again, or restart the "
                   "server");
    if (worker->model && worker->engine_counts.withheld_bytes) {
        json_next(out);
        json_print(out, "%s", "the system is short of memory, so caches were given back");
    }
    pthread_mutex_unlock(&worker->lock);
    log_write_warnings(worker->log, out);
    json_print(out, "]}");
    http->status = strcmp(state, "ready") == 0 || strcmp(state, "no_model") == 0 ? HTTP_OK : HTTP_UNAVAILABLE;
    return true;
}

bool route_machine(struct http_request *http)
{
    struct worker *worker = &http->server->worker;
    pthread_mutex_lock(&worker->lock);
    const struct loaded_model *model = worker_ready_model(worker, &http->failure);
    const sl_ceilings *c = model ? model->ceilings : NULL;
    if (c)
        json_print(
            &http->reply,
            "{'disk_ceiling_bytes_s':%g,'memory_ceiling_bytes_s':%g,'integer_ceiling_multiply_adds_s':%g,"
            "'float_ceiling_multiply_adds_s':%g,'link_ceiling_bytes_s':%g,'threads':%zu,'kernels':%s,'io':%s,"
            "'budget_bytes':%zu}",
            c->disk, c->memory, c->integer_multiply_adds, c->float_multiply_adds, c->link > 0 ? c->link : NAN,
            (size_t)c->threads, c->kernels, c->io, (size_t)model->info.budget);
    else if (model)
        (void)REFUSE(&http->failure, HTTP_UNAVAILABLE,
                     "the machine could not be measured; see the warnings of /health");
    pthread_mutex_unlock(&worker->lock);
    return c != NULL;
}

bool route_engine(struct http_request *http)
{
    enum { COPIES = 2 }; /* as the text grows */
    struct worker *worker = &http->server->worker;
    pthread_mutex_lock(&worker->lock);
    const struct loaded_model *model = worker_ready_model(worker, &http->failure);
    bool ok = model && http_request_hold(http, COPIES * monitor_text_bytes(model->monitor));
    if (ok) {
        json_print(&http->reply, "{'model':%s,'max_batch':%zu,'requests':%zu", model->load.name,
                   (size_t)worker->options->max_batch, worker->open_requests);
        monitor_write(model->monitor, model->ceilings, &http->reply);
        json_print(&http->reply, "}");
    }
    pthread_mutex_unlock(&worker->lock);
    return ok;
}

/* Metrics, in Prometheus's text format */

static void write_sample(struct json_writer *out, const char *name, const char *suffix, double value)
{
    uint64_t milli = (uint64_t)(value * 1000); /* %f would follow the locale */
    struct phrase line =
        phrase("sluice_%s%s %" PRIu64 ".%03" PRIu64 "\n", name, suffix, milli / 1000, milli % 1000);
    json_raw(out, line.text, strlen(line.text));
}

static void write_family(struct json_writer *out, const char *name, const char *type, const char *help)
{
    struct phrase lines = phrase("# HELP sluice_%s %s\n# TYPE sluice_%s %s\n", name, help, name, type);
    json_raw(out, lines.text, strlen(lines.text));
}

static void write_metric(struct json_writer *out, const char *name, uint64_t value, const char *help)
{
    write_family(out, name, strstr(name, "_total") ? "counter" : "gauge", help);
    write_sample(out, name, "", (double)value);
}

bool route_metrics(struct http_request *http)
{
    sl_server *server = http->server;
    struct worker *worker = &server->worker;
    struct json_writer *out = &http->reply;
    pthread_mutex_lock(&worker->lock);
    struct reply_counts c = worker->reply_counts;
    struct engine_counts engine = worker->engine_counts;
    uint64_t requests = worker->open_requests, budget = worker->model ? worker->model->info.budget : 0;
    pthread_mutex_unlock(&worker->lock);

    write_family(out, "responses_total", "counter", "HTTP responses, by class of status.");
    write_sample(out, "responses_total", "{class=\"2xx\"}", (double)server->responses[0]);
    write_sample(out, "responses_total", "{class=\"4xx\"}", (double)server->responses[2]);
    write_sample(out, "responses_total", "{class=\"5xx\"}", (double)server->responses[3]);
    write_family(out, "first_token_seconds", "summary", "From a request's arrival to its first token.");
    write_sample(out, "first_token_seconds", "_sum", c.first_token_seconds);
    write_sample(out, "first_token_seconds", "_count", (double)c.replies);
    write_metric(out, "prompt_tokens_total", c.prompt_tokens, "Tokens of prompts that were answered.");
    write_metric(out, "cached_tokens_total", c.cached_tokens, "Those of them that the prefix cache had.");
    write_metric(out, "generated_tokens_total", c.generated_tokens, "Tokens of replies.");
    write_metric(out, "passes_total", engine.passes, "Passes of the model.");
    write_metric(out, "read_bytes_total", engine.bytes_read, "Weights read from disk.");
    write_metric(out, "requests_running", MIN(engine.running, requests), "Requests that share the passes.");
    write_metric(out, "requests_waiting", saturating_sub(requests, engine.running), "Requests in the queue.");
    write_metric(out, "budget_bytes", budget, "The memory budget, or 0 with no model.");
    write_metric(out, "peak_rss_bytes", os_peak_rss(), "The most memory that the process has held.");
    write_metric(out, "kv_bytes", budget ? engine.kv_bytes : 0,
                 "Keys and values in memory, cached ones included.");
    write_metric(out, "withheld_bytes", budget ? engine.withheld_bytes : 0,
                 "The part of the budget left to a system short of memory.");
    http->content_type = "text/plain; version=0.0.4";
    return true;
}

/* The models that a request may name. The default model comes first. */

struct model_list {
    struct json_writer *out;
    const char *wanted;                           /* or empty for all */
    struct load_options default_model, on_demand; /* an empty name is none */
    bool found;
};

/* An entry has the members of both OpenAI's form and Anthropic's. Only a model that has been loaded has a
 * prompt limit. */
static void write_entry(struct model_list *list, const char *name, time_t created, uint32_t prompt_limit)
{
    struct json_writer *out = list->out;
    if (!*name || (*list->wanted && (list->found || strcmp(name, list->wanted) != 0)))
        return;
    char when[32];
    struct tm parts;
    strftime(when, sizeof when, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&created, &parts));
    json_print(out, list->found ? ",{" : "{");
    json_print(out, "'id':%s,'object':'model','created':%zu,'owned_by':'sluice',", name, (size_t)created);
    json_print(out, "'type':'model','display_name':%s,'created_at':%s,'lifecycle':'active'", name, when);
    if (prompt_limit)
        json_print(out, ",'max_input_tokens':%zu,'context_length':%zu", (size_t)prompt_limit,
                   (size_t)prompt_limit + 1);
    json_print(out, "}");
    list->found = true;
}

static void write_local(void *context, const char *name)
{
    struct model_list *list = context;
    if (strcmp(name, list->default_model.name) != 0 && strcmp(name, list->on_demand.name) != 0)
        write_entry(list, name, 0, 0);
}

static void write_loaded(struct worker *worker, struct model_list *list)
{
    pthread_mutex_lock(&worker->lock);
    list->default_model = worker->default_model;
    if (worker->model && worker->model->load.on_demand)
        list->on_demand = worker->model->load;
    else if (worker->model)
        list->default_model = worker->model->load;
    pthread_mutex_unlock(&worker->lock);
    write_entry(list, list->default_model.name, list->default_model.loaded_at,
                list->default_model.prompt_limit);
    write_entry(list, list->on_demand.name, list->on_demand.loaded_at, list->on_demand.prompt_limit);
}

/* One request at a time reads headers, so that many which ask at once do not fill the request memory. */
static bool write_others(struct http_request *http, struct model_list *list)
{
    pthread_mutex_lock(&http->server->preparing);
    bool ok = http_request_hold(http, HEADER_BYTES);
    if (ok) {
        ok = api_local_names(HEADER_BYTES, write_local, list, &http->failure.error);
        http_request_release(http, HEADER_BYTES);
    }
    pthread_mutex_unlock(&http->server->preparing);
    return ok;
}

bool route_models(struct http_request *http)
{
    const char *name = http->path + strlen("/v1/models");
    if (*name == '/')
        name++;
    struct model_list list = {&http->reply, .wanted = name};
    json_print(&http->reply, *name ? "" : "{'object':'list','has_more':false,'data':[");
    write_loaded(&http->server->worker, &list);
    if (!(*name && list.found) && !write_others(http, &list))
        return false;
    json_print(&http->reply, *name ? "" : "]}");
    return list.found || !*name ||
           REFUSE(&http->failure, HTTP_NOT_FOUND, "there is no model '%.100s'; see /v1/models", name);
}
