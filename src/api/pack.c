/* sl_pack, and the families that it can convert. */
#include "pack/pack.h"

#include "api/model.h"
#include "base/arith.h"
#include "base/os/os.h"
#include "base/os/thread.h"
#include "model/families/family.h"

struct pack_source {
    const sl_model *model;
    const sl_observer *observer; /* the caller's */
    sl_error change;
};

/* Progress is also reported after the last read, so a source that changes never becomes a packed file. */
static bool on_progress(void *context, const sl_progress *progress)
{
    struct pack_source *source = context;
    return observer_progress(source->observer, *progress, &(sl_error){0}) &&
           api_check_weights(source->model, &source->change);
}

static void on_notice(void *context, const char *line)
{
    observer_notice(((struct pack_source *)context)->observer, "%s", line);
}

bool sl_pack(const sl_model *model, const char *path, const sl_pack_options *given, sl_error *error)
{
    if (!api_check_whole(model, error) || !api_check_weights(model, error))
        return false;
    sl_pack_options options = given ? *given : (sl_pack_options){0};
    struct pack_source source = {.model = model, .observer = options.observer};
    options.observer = &(sl_observer){.context = &source, .progress = on_progress, .notice = on_notice};
    uint32_t threads = options.threads ? options.threads : os_core_count();
    options.threads = MIN(threads, POOL_THREAD_LIMIT);
    bool ok = pack(model->catalog, model->tokenizer, path, &options, error);
    if (source.change.status)
        *error = source.change;
    return ok;
}

void sl_families(void (*visit)(void *context, const sl_family *family), void *context)
{
    const struct family *family;
    for (size_t i = 0; (family = family_at(i)); i++)
        visit(context,
              &(sl_family){family->model_type, family->architecture, pack_supports(family->model_type)});
}
