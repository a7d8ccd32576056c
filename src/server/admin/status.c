/* The routes that report on the server, the machine and the engine. */
#include "api/model.h"
#include "base/os/os.h"
#include "server/server.h"

#include <math.h>
#include <string.h>

/* A layer never takes this many heartbeats. */
enum { STALL_BEATS = 12 };

/* Weights are read as they are needed, and that fails once their file has been written to. */
static bool has_changed(const sl_model *model)
{
    return model && !api_check_weights(model, &(sl_error){0});
}

static const char *state_of(const struct worker *host)
{
    if (host->tickets && os_seconds() - host->progress_at > STALL_BEATS * host->options->heartbeat_seconds)
        return "stalled";
    if (host->draining)
        return "draining";
    if (host_is_loading(host))
        return "loading";
    if (!host->loaded)
        return "no_model";
    return has_changed(host->loaded->model) || has_changed(host->loaded->drafter) ? "changed" : "ready";
}

static void write_load(const struct worker *host, struct json_writer *out)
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

bool route_health(struct http_request *request)
{
    struct worker *host = &request->server->host;
    struct json_writer *out = &request->reply;
    pthread_mutex_lock(&host->lock);
    const char *state = state_of(host);
    size_t running = MIN(host->counts.running, host->tickets);
    json_print(out, "{'state':%s,'version':%s,'model':%s,'running':%zu,'waiting':%zu", state, sl_version(),
               json_nullable(host->loaded ? host->loaded->order.name : NULL), running,
               host->tickets - running);
    json_print(out, ",'fingerprint':%s", json_nullable(host->loaded ? host->loaded->fingerprint : NULL));
    write_load(host, out);
    json_print(out, ",'warnings':[");
    if (strcmp(state, "changed") == 0)
        json_print(out, "%s",
                   "the model's files have changed since it was loaded; load the model again, or restart the "
                   "server");
    if (host->loaded && host->counts.withheld_bytes) {
        json_next(out);
        json_print(out, "%s", "the system is short of memory, so caches were given back");
    }
    pthread_mutex_unlock(&host->lock);
    log_write_warnings(host->log, out);
    json_print(out, "]}");
    request->status =
        strcmp(state, "ready") == 0 || strcmp(state, "no_model") == 0 ? HTTP_OK : HTTP_UNAVAILABLE;
    return true;
}

bool route_machine(struct http_request *request)
{
    const struct loaded_model *loaded = host_acquire(&request->server->host, &request->fault);
    if (!loaded)
        return false;
    const sl_ceilings *c = loaded->ceilings;
    if (c)
        json_print(
            &request->reply,
            "{'disk_ceiling_bytes_s':%g,'memory_ceiling_bytes_s':%g,'integer_ceiling_multiply_adds_s':%g,"
            "'float_ceiling_multiply_adds_s':%g,'link_ceiling_bytes_s':%g,'threads':%zu,'kernels':%s,'io':%s,"
            "'budget_bytes':%zu}",
            c->disk, c->memory, c->integer_multiply_adds, c->float_multiply_adds, c->link > 0 ? c->link : NAN,
            (size_t)c->threads, c->kernels, c->io, (size_t)loaded->engine->planner.budget);
    host_release(&request->server->host);
    return c || REFUSE(&request->fault, HTTP_UNAVAILABLE,
                       "the machine could not be measured; see the warnings of /health");
}

static void write_engine(const struct worker *host, const struct loaded_model *loaded,
                         struct json_writer *out)
{
    const struct planner *planner = &loaded->engine->planner;
    const struct model_config *config = &planner->layout->config;
    const char *drafter = planner->head          ? head_summary(planner->head).mode
                          : planner->draft_model ? "draft"
                          : planner->spec.lookup ? "lookup"
                                                 : NULL;
    json_print(out,
               "{'model':%s,'family':%s,'experts':%zu,'active_experts':%zu,'drafter':%s,'max_batch':%zu,"
               "'requests':%zu,'device':%s,",
               loaded->order.name, config->family, (size_t)config->moe.experts,
               (size_t)config->moe.active_experts, json_nullable(drafter), (size_t)host->options->max_batch,
               host->tickets, planner->gpu ? "cuda" : "cpu");
    monitor_write(&loaded->monitor, loaded->ceilings, out);
    json_print(out, "}");
}

bool route_engine(struct http_request *request)
{
    enum { COPIES = 2 }; /* as the text grows */
    struct worker *host = &request->server->host;
    const struct loaded_model *loaded = host_acquire(host, &request->fault);
    if (!loaded)
        return false;
    bool ok = request_hold(request, COPIES * monitor_text_bytes(&loaded->monitor));
    pthread_mutex_lock(&host->lock);
    if (ok)
        write_engine(host, loaded, &request->reply);
    pthread_mutex_unlock(&host->lock);
    host_release(host);
    return ok;
}
