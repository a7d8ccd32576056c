/* The models that a request may name, as the APIs list them. The server's own comes first. */
#include "api/resolve.h"
#include "server/server.h"

#include <string.h>

struct entry {
    char name[sizeof((struct load_options *)0)->name];
    time_t since;
    uint32_t prompt_limit; /* known only of a model that has been loaded */
};

struct listing {
    struct json_writer *out;
    const char *wanted; /* or empty for all */
    struct entry own, guest;
    bool found;
};

/* It has the members of both OpenAI's form and Anthropic's. */
static void write_entry(struct listing *listing, const char *name, time_t since, uint32_t prompt_limit)
{
    struct json_writer *out = listing->out;
    if (!*name || (*listing->wanted && (listing->found || strcmp(name, listing->wanted) != 0)))
        return;
    char when[32];
    struct tm parts;
    strftime(when, sizeof when, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&since, &parts));
    json_print(out, listing->found ? ",{" : "{");
    json_print(out, "'id':%s,'object':'model','created':%zu,'owned_by':'sluice',", name, (size_t)since);
    json_print(out, "'type':'model','display_name':%s,'created_at':%s,'lifecycle':'active'", name, when);
    if (prompt_limit)
        json_print(out, ",'max_input_tokens':%zu,'context_length':%zu", (size_t)prompt_limit,
                   (size_t)prompt_limit + 1);
    json_print(out, "}");
    listing->found = true;
}

static void write_local(void *context, const char *name)
{
    struct listing *listing = context;
    if (strcmp(name, listing->own.name) != 0 && strcmp(name, listing->guest.name) != 0)
        write_entry(listing, name, 0, 0);
}

static struct entry entry_of(const struct load_options *order, time_t since, uint32_t prompt_limit)
{
    struct entry entry = {.since = since, .prompt_limit = prompt_limit};
    memcpy(entry.name, order->name, sizeof entry.name);
    return entry;
}

static void write_loaded(struct worker *host, struct listing *listing)
{
    pthread_mutex_lock(&host->lock);
    const struct loaded_model *loaded = host->loaded;
    if (host->absent.order.path)
        listing->own = entry_of(&host->absent.order, host->absent.since, host->absent.prompt_limit);
    if (loaded) {
        struct entry *entry = loaded->order.is_guest ? &listing->guest : &listing->own;
        *entry = entry_of(&loaded->order, loaded->since, loaded->prompt_limit);
    }
    pthread_mutex_unlock(&host->lock);
    write_entry(listing, listing->own.name, listing->own.since, listing->own.prompt_limit);
    write_entry(listing, listing->guest.name, listing->guest.since, listing->guest.prompt_limit);
}

/* One request at a time reads headers, so that many which ask at once do not fill the share. */
static bool write_others(struct http_request *request, struct listing *listing)
{
    pthread_mutex_lock(&request->server->preparing);
    bool ok = request_hold(request, HEADER_BYTES);
    if (ok) {
        ok = api_local_names(HEADER_BYTES, write_local, listing, &request->fault.error);
        request_let_go(request, HEADER_BYTES);
    }
    pthread_mutex_unlock(&request->server->preparing);
    return ok;
}

bool route_models(struct http_request *request)
{
    const char *name = request->path + strlen("/v1/models");
    name += *name == '/';
    struct listing listing = {&request->reply, .wanted = name};
    json_print(&request->reply, *name ? "" : "{'object':'list','has_more':false,'data':[");
    write_loaded(&request->server->host, &listing);
    if (!(*name && listing.found) && !write_others(request, &listing))
        return false;
    json_print(&request->reply, *name ? "" : "]}");
    return listing.found || !*name ||
           REFUSE(&request->fault, HTTP_NOT_FOUND, "there is no model '%.100s'; see /v1/models", name);
}
