#include "api/resolve.h"

#include "api/sized.h"
#include "base/observer.h"
#include "base/os/os.h"
#include "base/path.h"
#include "hub/headers.h"
#include "hub/hub.h"
#include "hub/local.h"
#include "hub/modelfile.h"
#include "model/layout.h"
#include "sluice_discovery.h"
#include "spec/heads/head.h"
#include "text/tokenizer.h"

#include <stdlib.h>
#include <sys/stat.h>

/* Enough for the headers and the tokenizer of any published model. */
enum { CHECK_BYTES = 128 * MIB };

static const unsigned hub_flags[] = {
    [WANT_MODEL] = HUB_CACHE_FIRST, [WANT_DRAFTER] = HUB_MAYBE_HEAD, [WANT_NEWEST] = HUB_REFRESH};

bool api_refuse_head(const struct catalog *head, sl_error *error)
{
    return FAIL(
        error, SL_ERROR_ARGUMENT,
        "%s is a drafter and cannot run alone; give it as --drafter to the model that it was trained for",
        head->path);
}

static bool add_modelfile(struct catalog *catalog, const char *name, sl_error *error)
{
    struct find find = {0};
    bool ok = local_find_ollama(name, &find, error);
    if (ok && find.manifest) {
        json_object *modelfile = modelfile_read(find.manifest, find.path, error);
        if (!modelfile)
            error_prefix(error, "%s", name);
        ok = modelfile && (!json_object_object_length(modelfile) ||
                           json_add(catalog->settings, MODELFILE_KEY, json_object_get(modelfile), error));
        json_object_put(modelfile);
    }
    find_free(&find);
    return ok;
}

struct catalog *api_catalog(const char *name, const char *path, struct headers *headers, uint64_t room,
                            sl_error *error)
{
    struct catalog *catalog = catalog_peek(path, headers, room, error);
    if (!catalog) {
        hub_retell(error, path, name);
        headers_retell(headers, error);
    } else if (!add_modelfile(catalog, name, error)) {
        catalog_close(catalog);
        catalog = NULL;
    }
    return catalog;
}

/* Whether a failure casts no doubt on the headers that were fetched. */
static bool is_passing(const sl_error *error)
{
    return error->status == SL_ERROR_NETWORK || error->status == SL_ERROR_CANCELLED;
}

struct catalog *api_peek(const char *name, uint64_t room, const sl_observer *observer, char **path,
                         sl_error *error)
{
    sl_observer ours = SL_OBSERVER_INIT;
    struct headers *headers = NULL;
    *path = api_adopt(&ours, observer, "sl_observer", error)
                ? hub_peek(name, HUB_CACHE_FIRST, &ours, &headers, error)
                : NULL;
    struct catalog *catalog = *path ? api_catalog(name, *path, headers, room, error) : NULL;
    headers_close(headers, catalog || is_passing(error));
    return catalog;
}

/* Checking before a download */

static bool has_room_for_tokenizer(const struct model_layout *layout, uint64_t room, sl_error *error)
{
    struct stat json = {0};
    char *path = path_join(layout->catalog->path, "tokenizer.json", error);
    if (!path)
        return false;
    stat(path, &json);
    free(path);
    uint64_t bytes = catalog_bytes(layout->catalog) + (uint64_t)layout->vocab_size * TOKEN_LOAD_BYTES +
                     (uint64_t)json.st_size;
    return !room || bytes <= room || FAIL(error, SL_ERROR_BUDGET, "the budget has no room for its tokenizer");
}

/* Whether a head can be used depends on its target, so any head passes. */
static bool check_catalog(const struct catalog *catalog, enum want want, uint64_t room, sl_error *error)
{
    if (head_recognized(catalog))
        return want != WANT_MODEL || api_refuse_head(catalog, error);
    struct model_layout *layout = layout_create(catalog, error);
    bool ok = layout && has_room_for_tokenizer(layout, room, error);
    layout_free(layout);
    struct tokenizer *tokenizer = ok ? tokenizer_load(catalog, error) : NULL;
    ok = tokenizer != NULL;
    tokenizer_free(tokenizer);
    return ok;
}

static bool check_headers(const char *name, struct headers *headers, enum want want,
                          const struct lender *lender, sl_error *error)
{
    uint64_t room = lender ? lender->lend(lender->context, CHECK_BYTES) + 1 : 0; /* zero is no limit */
    struct catalog *catalog = api_catalog(name, headers_path(headers), headers, room, error);
    bool ok = catalog && check_catalog(catalog, want, room, error);
    if (catalog && !ok)
        hub_retell(error, headers_path(headers), name);
    catalog_close(catalog);
    headers_close(headers, ok || is_passing(error));
    os_trim_heap();
    if (lender)
        lender->lend(lender->context, 0);
    return ok;
}

/* The path of a model that needs no download, or else of one that was checked and then downloaded. */
static char *fetch(const char *name, enum want want, const struct lender *lender, const sl_observer *observer,
                   sl_error *error)
{
    struct headers *headers;
    char *path = hub_peek(name, hub_flags[want], observer, &headers, error);
    if (path && !headers && want != WANT_NEWEST)
        return path;
    bool ok = headers ? check_headers(name, headers, want, lender, error) : path != NULL;
    free(path);
    /* A lack of memory, or of a folder for the headers, says nothing against the model. */
    if (!ok && (error->status == SL_ERROR_BUDGET || error->status == SL_ERROR_IO) &&
        hub_is_repository(name)) {
        observer_notice(observer, "downloading %s without checking that it can run: %s", name,
                        error->message);
        ok = true;
    }
    return ok ? hub_resolve(name, hub_flags[want], observer, error) : NULL;
}

char *api_fetch(const char *name, enum want want, const sl_observer *observer, sl_error *error)
{
    sl_observer ours = SL_OBSERVER_INIT;
    return api_adopt(&ours, observer, "sl_observer", error) ? fetch(name, want, NULL, &ours, error) : NULL;
}

char *sl_pull(const char *name, const sl_observer *observer, sl_error *error)
{
    return api_fetch(name, WANT_NEWEST, observer, error);
}

char *sl_pull_unchecked(const char *name, const sl_observer *observer, sl_error *error)
{
    sl_observer ours = SL_OBSERVER_INIT;
    return api_adopt(&ours, observer, "sl_observer", error) ? hub_resolve(name, HUB_REFRESH, &ours, error)
                                                            : NULL;
}

/* Names for a server */

/* Takes over the path, which may be NULL. */
static char *address_of(const char *name, char *path, sl_error *error)
{
    struct find find = {0};
    bool ok = path && local_find_ollama(name, &find, error);
    if (ok && !find.manifest)
        return path;
    char *address = ok ? string_format(error, "%s", find.name) : NULL;
    find_free(&find);
    free(path);
    return address;
}

char *api_resolve(const char *name, enum want want, const struct lender *lender, const sl_observer *observer,
                  sl_error *error)
{
    return address_of(name, fetch(name, want, lender, observer, error), error);
}

static bool can_run(const char *name, const char *path, uint64_t room, sl_error *error)
{
    struct catalog *catalog = api_catalog(name, path, NULL, room, error);
    if (!catalog)
        return error->status == SL_ERROR_BUDGET;
    struct model_layout *layout =
        !head_recognized(catalog) || api_refuse_head(catalog, error) ? layout_create(catalog, error) : NULL;
    bool ok = layout != NULL;
    if (!ok)
        hub_retell(error, path, name);
    layout_free(layout);
    catalog_close(catalog);
    return ok;
}

bool api_resolve_local(const char *name, uint64_t room, char **address, sl_error *error)
{
    *address = NULL;
    char *path = hub_resolve(name, HUB_CACHE_ONLY | HUB_NO_PATH, NULL, error);
    if (!path)
        return error->status != SL_ERROR_UNSUPPORTED && error->status != SL_ERROR_MEMORY;
    if (room && !can_run(name, path, room, error)) {
        free(path);
        return false;
    }
    return (*address = address_of(name, path, error)) != NULL;
}

bool api_local_names(uint64_t room, void (*visit)(void *context, const char *name), void *context,
                     sl_error *error)
{
    struct finds finds = {0};
    bool ok = local_list(&finds, NULL, error);
    for (size_t i = 0; ok && i < finds.count; i++) {
        const struct find *find = &finds.items[i];
        if (!find->problem && !find_goes_by_path(find) &&
            can_run(find->name, find->path, room, &(sl_error){0}))
            visit(context, find->name);
    }
    local_free(&finds);
    return ok;
}
