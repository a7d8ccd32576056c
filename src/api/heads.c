/* Finding the head that is published for a model. */
#include "hub/heads.h"
#include "api/model.h"
#include "api/sized.h"
#include "base/observer.h"
#include "hub/hub.h"

#include <stdlib.h>
#include <string.h>

/* One that is there but does not open is no reason to fail. */
static sl_model *open_cached(const struct published_head *head, const sl_observer *observer)
{
    sl_error error;
    char *path = hub_resolve(head->repo, HUB_CACHE_ONLY | HUB_MAYBE_HEAD, NULL, &error);
    sl_model *drafter = path ? sl_drafter_open(path, NULL, &error) : NULL;
    if (path && !drafter)
        observer_notice(observer, "not drafting with %s: %s", head->repo, error.message);
    free(path);
    return drafter;
}

static sl_model *find_unasked(const char *path, const sl_observer *observer)
{
    const struct published_head *best = heads_next(path, NULL);
    for (const struct published_head *head = best; head; head = heads_next(path, head)) {
        sl_model *drafter = open_cached(head, observer);
        if (drafter) {
            drafter->unasked = true;
            return drafter;
        }
    }
    if (best)
        observer_notice(observer,
                        "%s can draft for this model; --mode %s downloads it, and later runs then use it",
                        best->repo, best->mode);
    return NULL;
}

bool sl_drafter_find(const sl_model *model, const sl_engine_options *given, sl_model **drafter,
                     sl_error *error)
{
    sl_engine_options options = SL_ENGINE_OPTIONS_INIT;
    sl_observer observer = SL_OBSERVER_INIT;
    *drafter = NULL;
    if (!api_adopt(&options, given, "sl_engine_options", error) ||
        !api_adopt(&observer, options.observer, "sl_observer", error))
        return false;
    const char *path = model->catalog->path;
    if (options.max_draft == SL_OFF)
        return true;
    if (!options.mode || strcmp(options.mode, "auto") == 0) {
        *drafter = find_unasked(path, &observer);
        return true;
    }
    const struct published_head *head = heads_next(path, NULL);
    while (head && strcmp(head->mode, options.mode) != 0)
        head = heads_next(path, head);
    return !head || (*drafter = sl_drafter_open(head->repo, &observer, error));
}
