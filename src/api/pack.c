#include "pack/pack.h"

#include "api/model.h"
#include "api/sized.h"
#include "base/arith.h"
#include "base/observer.h"
#include "base/os/os.h"
#include "base/pool.h"

struct watch {
    const sl_model *model;
    sl_observer observer; /* the caller's */
    sl_error change;
};

/* Progress is also reported after the last read, so a source that changes never becomes a packed file. */
static bool on_progress(void *context, const sl_progress *progress)
{
    struct watch *watch = context;
    return observer_progress(&watch->observer, *progress, &(sl_error){0}) &&
           api_check_weights(watch->model, &watch->change);
}

static void on_notice(void *context, const char *line)
{
    observer_notice(&((struct watch *)context)->observer, "%s", line);
}

bool sl_pack(const sl_model *model, const char *path, const sl_pack_options *given, sl_error *error)
{
    sl_pack_options options = SL_PACK_OPTIONS_INIT;
    struct watch watch = {model, .observer = SL_OBSERVER_INIT};
    if (!api_check_whole(model, error) || !api_check_weights(model, error) ||
        !api_adopt(&options, given, "sl_pack_options", error) ||
        !api_adopt(&watch.observer, options.observer, "sl_observer", error))
        return false;
    options.observer = &(sl_observer){sizeof(sl_observer), &watch, on_progress, on_notice};
    uint32_t threads = options.threads ? options.threads : os_core_count();
    options.threads = MIN(threads, POOL_THREAD_LIMIT);
    bool ok = pack(model->catalog, model->tokenizer, path, &options, error);
    if (watch.change.status)
        *error = watch.change;
    return ok;
}
