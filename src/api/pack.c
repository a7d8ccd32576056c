#include "pack/pack.h"

#include "api/model.h"
#include "api/sized.h"
#include "base/arith.h"
#include "base/os.h"
#include "base/pool.h"

bool sl_pack(const sl_model *model, const char *path, const sl_pack_options *given, sl_error *error)
{
    sl_pack_options options = SL_PACK_OPTIONS_INIT;
    sl_observer observer = SL_OBSERVER_INIT;
    if (!api_adopt(&options, given, "sl_pack_options", error) ||
        !api_adopt(&observer, options.observer, "sl_observer", error))
        return false;
    options.observer = &observer;
    uint32_t threads = options.threads ? options.threads : os_core_count();
    options.threads = MIN(threads, POOL_THREAD_LIMIT);
    return pack(model->catalog, model->tokenizer, path, &options, error);
}
