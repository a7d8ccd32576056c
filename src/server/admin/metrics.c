/* The server's counts, as Prometheus reads them. */
#include "base/os/os.h"
#include "server/server.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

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

bool route_metrics(struct http_request *request)
{
    sl_server *server = request->server;
    struct worker *host = &server->host;
    struct json_writer *out = &request->reply;
    pthread_mutex_lock(&host->lock);
    struct host_counts c = host->counts;
    uint64_t tickets = host->tickets, budget = host->loaded ? host->loaded->engine->planner.budget : 0;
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
