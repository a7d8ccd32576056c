#include "api/model.h"

#include "api/sized.h"
#include "hub/hub.h"

#include <stdlib.h>
#include <string.h>

const char *sl_version(void)
{
    return SLUICE_VERSION;
}

void sl_free(void *memory)
{
    free(memory);
}

static char *resolve(const char *name, enum hub_mode mode, const sl_observer *given, sl_error *error)
{
    sl_observer observer = SL_OBSERVER_INIT;
    return api_adopt(&observer, given, "sl_observer", error) ? hub_resolve(name, mode, &observer, error)
                                                             : NULL;
}

char *sl_pull(const char *name, const sl_observer *observer, sl_error *error)
{
    return resolve(name, HUB_REFRESH, observer, error);
}

static bool load(sl_model *model, const char *path, sl_error *error)
{
    model->catalog = catalog_open(path, error);
    if (!model->catalog)
        return false;
    model->tokenizer = tokenizer_load(model->catalog, error);
    if (!model->tokenizer)
        return false;
    model->chat = chat_template_load(model->catalog, model->tokenizer, error);
    return model->chat != NULL;
}

sl_model *sl_model_open(const char *name, const sl_observer *observer, sl_error *error)
{
    char *path = resolve(name, HUB_CACHE_FIRST, observer, error);
    sl_model *model = path ? allocate(1, sizeof *model, error) : NULL;
    if (model && !load(model, path, error)) {
        sl_model_close(model);
        model = NULL;
    }
    free(path);
    return model;
}

void sl_model_close(sl_model *model)
{
    if (!model)
        return;
    chat_template_free(model->chat);
    tokenizer_free(model->tokenizer);
    catalog_close(model->catalog);
    free(model);
}

bool api_tokenize(const sl_model *model, const char *text, size_t length, unsigned flags, struct tokens *out,
                  sl_error *error)
{
    sl_token bos = flags & SL_TOKENIZE_BOS ? tokenizer_bos(model->tokenizer) : NO_TOKEN;
    if (bos != NO_TOKEN && !ARRAY_PUSH(out, bos, error))
        return false;

    size_t first = out->count;
    struct text_range whole = {0, length};
    struct marked_text marked = {text, length, &whole, length && !(flags & SL_TOKENIZE_CONTROL)};
    if (!tokenizer_encode(model->tokenizer, marked, out, error))
        return false;
    if (out->count > first && out->items[first] == bos) {
        out->count--;
        memmove(out->items + first, out->items + first + 1, (out->count - first) * sizeof *out->items);
    }
    return true;
}

bool api_raw_prompt(const sl_model *model, const char *text, size_t length, struct tokens *out,
                    sl_error *error)
{
    unsigned bos = tokenizer_wants_bos(model->tokenizer) ? SL_TOKENIZE_BOS : 0;
    return api_tokenize(model, text, length, SL_TOKENIZE_CONTROL | bos, out, error);
}

bool sl_tokenize(const sl_model *model, const char *text, size_t length, unsigned flags, sl_token **tokens,
                 size_t *count, sl_error *error)
{
    struct tokens out = {0};
    if (!api_tokenize(model, text, length, flags, &out, error)) {
        free(out.items);
        return false;
    }
    *tokens = out.items;
    *count = out.count;
    return true;
}
