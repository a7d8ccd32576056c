/* The routes that only report. */
#include "base/os.h"
#include "server/server.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A layer never takes this many heartbeats. */
enum { STALL_BEATS = 12 };

static const char *state_of(const struct host *host)
{
    if (host->tickets && os_seconds() - host->progress_at > STALL_BEATS * host->options->heartbeat_seconds)
        return "stalled";
    if (host->draining)
        return "draining";
    if (host_is_loading(host))
        return "loading";
    return host->loaded ? "ready" : "no_model";
}

static void write_load(const struct host *host, struct json_writer *out)
{
    const char *stage = host->change && host->users           ? "waiting"
                        : host->change                        ? "opening"
                        : host->load.stage == SL_STAGE_VERIFY ? "verifying"
                                                              : "downloading";
    if (host->changing)
        json_print(out, ",'load':{'stage':%s,'done':%zu,'total':%zu}", stage, (size_t)host->load.done,
                   (size_t)host->load.total);
    else
        json_print(out, ",'load':null");
}

bool route_health(struct request *request)
{
    struct host *host = &request->server->host;
    struct json_writer *out = &request->reply;
    pthread_mutex_lock(&host->lock);
    const char *state = state_of(host);
    size_t running = MIN(host->counts.running, host->tickets);
    json_print(out, "{'state':%s,'version':%s,'model':%s,'running':%zu,'waiting':%zu", state, sl_version(),
               json_nullable(host->loaded ? host->loaded->order.name : NULL), running,
               host->tickets - running);
    write_load(host, out);
    json_print(out, ",'warnings':[");
    if (host->loaded && host->counts.withheld_bytes)
        json_print(out, "%s", "the system is short of memory, so caches were given back");
    pthread_mutex_unlock(&host->lock);
    journal_write_warnings(host->journal, out);
    json_print(out, "]}");
    request->status =
        strcmp(state, "ready") == 0 || strcmp(state, "no_model") == 0 ? HTTP_OK : HTTP_UNAVAILABLE;
    return true;
}

static void write_sample(struct json_writer *out, const char *name, const char *suffix, double value)
{
    char line[160];
    uint64_t thousandths = (uint64_t)(value * 1000);
    int length = snprintf(line, sizeof line, "sluice_%s%s %" PRIu64 ".%03" PRIu64 "\n", name, suffix,
                          thousandths / 1000, thousandths % 1000);
    json_raw(out, line, (size_t)length);
}

static void write_family(struct json_writer *out, const char *name, const char *type, const char *help)
{
    char lines[320];
    json_raw(out, lines,
             (size_t)snprintf(lines, sizeof lines, "# HELP sluice_%s %s\n# TYPE sluice_%s %s\n", name, help,
                              name, type));
}

static void write_metric(struct json_writer *out, const char *name, uint64_t value, const char *help)
{
    write_family(out, name, strstr(name, "_total") ? "counter" : "gauge", help);
    write_sample(out, name, "", (double)value);
}

bool route_metrics(struct request *request)
{
    sl_server *server = request->server;
    struct host *host = &server->host;
    struct json_writer *out = &request->reply;
    pthread_mutex_lock(&host->lock);
    struct host_counts c = host->counts;
    uint64_t tickets = host->tickets, budget = host->loaded ? host->loaded->engine->budget.bytes : 0;
    pthread_mutex_unlock(&host->lock);

    write_family(out, "responses_total", "counter", "HTTP responses, by class of status.");
    write_sample(out, "responses_total", "{class=\"2xx\"}", (double)server->answers[0]);
    write_sample(out, "responses_total", "{class=\"4xx\"}", (double)server->answers[2]);
    write_sample(out, "responses_total", "{class=\"5xx\"}", (double)server->answers[3]);
    write_family(out, "first_token_seconds", "summary", "From a request's arrival to its first token.");
    write_sample(out, "first_token_seconds", "_sum", c.first_token_seconds);
    write_sample(out, "first_token_seconds", "_count", (double)c.generations);
    write_metric(out, "prompt_tokens_total", c.prompt_tokens, "Tokens of prompts that were answered.");
    write_metric(out, "cached_tokens_total", c.cached_tokens, "Those of them that the prefix cache had.");
    write_metric(out, "generated_tokens_total", c.generated_tokens, "Tokens of replies.");
    write_metric(out, "passes_total", c.passes, "Passes of the model.");
    write_metric(out, "read_bytes_total", c.bytes_read, "Weights read from disk.");
    write_metric(out, "requests_running", MIN(c.running, tickets), "Requests that share the passes.");
    write_metric(out, "requests_waiting", saturating_sub(tickets, c.running), "Requests in the queue.");
    write_metric(out, "budget_bytes", budget, "The memory budget, or 0 with no model.");
    write_metric(out, "peak_rss_bytes", os_peak_rss(), "The most memory that the process has held.");
    write_metric(out, "kv_bytes", budget ? c.kv_bytes : 0,
                 "Keys and values in memory, cached ones included.");
    write_metric(out, "withheld_bytes", budget ? c.withheld_bytes : 0,
                 "The part of the budget left to a system short of memory.");
    request->content_type = "text/plain; version=0.0.4";
    return true;
}

bool route_machine(struct request *request)
{
    const struct loaded *loaded = host_acquire(&request->server->host, &request->fault);
    if (!loaded)
        return false;
    const sl_ceilings *c = loaded->ceilings;
    if (c)
        json_print(
            &request->reply,
            "{'disk_ceiling_bytes_s':%g,'memory_ceiling_bytes_s':%g,'integer_ceiling_multiply_adds_s':%g,"
            "'float_ceiling_multiply_adds_s':%g,'threads':%zu,'kernels':%s,'io':%s,'budget_bytes':%zu}",
            c->disk, c->memory, c->integer_multiply_adds, c->float_multiply_adds, (size_t)c->threads,
            c->kernels, c->io, (size_t)loaded->engine->budget.bytes);
    host_release(&request->server->host);
    return c || REFUSE(&request->fault, HTTP_UNAVAILABLE,
                       "the machine could not be measured; see the warnings of /health");
}

/* It has the members of both OpenAI's form and Anthropic's. */
static void write_model(const struct loaded *loaded, struct json_writer *out)
{
    char when[32];
    struct tm parts;
    strftime(when, sizeof when, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&loaded->since, &parts));
    json_print(out,
               "{'id':%s,'object':'model','created':%zu,'owned_by':'sluice','type':'model','display_name':%s,"
               "'created_at':%s,"
               "'context_length':%zu}",
               loaded->order.name, (size_t)loaded->since, loaded->order.name, when,
               (size_t)loaded->prompt_limit + 1);
}

bool route_models(struct request *request)
{
    struct host *host = &request->server->host;
    const char *name = request->path + strlen("/v1/models");
    name += *name == '/';
    pthread_mutex_lock(&host->lock);
    const struct loaded *loaded = host->loaded;
    bool found = loaded && (!*name || strcmp(name, loaded->order.name) == 0);
    json_print(&request->reply, *name ? "" : "{'object':'list','has_more':false,'data':[");
    if (found)
        write_model(loaded, &request->reply);
    json_print(&request->reply, *name ? "" : "]}");
    pthread_mutex_unlock(&host->lock);
    return found || !*name ||
           REFUSE(&request->fault, HTTP_NOT_FOUND, "there is no model '%.100s'; see /v1/models", name);
}
