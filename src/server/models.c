/* The loaded model, as the APIs list it. */
#include "server/server.h"

#include <string.h>

/* It has the members of both OpenAI's form and Anthropic's. */
static void write_model(const struct loaded *loaded, struct json_writer *out)
{
    char when[32];
    struct tm parts;
    strftime(when, sizeof when, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&loaded->since, &parts));
    const char *name = loaded->order.name;
    json_print(out, "{'id':%s,'object':'model','created':%zu,'owned_by':'sluice',", name,
               (size_t)loaded->since);
    json_print(out, "'type':'model','display_name':%s,'created_at':%s,'lifecycle':'active',", name, when);
    json_print(out, "'max_input_tokens':%zu,'context_length':%zu}", (size_t)loaded->prompt_limit,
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
