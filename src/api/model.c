#include "api/model.h"

#include "api/modelfile.h"
#include "api/resolve.h"
#include "api/sized.h"
#include "base/file.h"
#include "hub/hub.h"
#include "sample/sampler.h"
#include "sluice_discovery.h"
#include "spec/heads/head.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

const char *sl_version(void)
{
    return SLUICE_VERSION;
}

void sl_free(void *memory)
{
    free(memory);
}

bool api_check_whole(const sl_model *model, sl_error *error)
{
    return model->tokenizer || api_refuse_head(model->catalog, error);
}

uint64_t api_stamp(const struct catalog *catalog)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < catalog->file_count; i++) {
        struct file_stamp stamp = file_stamp(catalog->files[i].fd);
        hash = XXH3_64bits_withSeed(&stamp, sizeof stamp, hash);
    }
    return hash;
}

bool api_check_weights(const sl_model *model, sl_error *error)
{
    const struct catalog *catalog = model->catalog;
    if (catalog->headers_only)
        return FAIL(error, SL_ERROR_ARGUMENT, "only the headers of %s are here; open it with sl_model_open",
                    catalog->path);
    return api_stamp(catalog) == model->stamp ||
           FAIL(error, SL_ERROR_IO, "%s has changed since it was opened; load the model again",
                catalog->path);
}

void api_retell(const sl_model *model, sl_error *error)
{
    hub_retell(error, model->path, model->name);
}

static bool load(sl_model *model, enum want want, const sl_observer *observer, sl_error *error)
{
    model->stamp = api_stamp(model->catalog);
    if (head_recognized(model->catalog))
        return want != WANT_MODEL || api_refuse_head(model->catalog, error);
    model->tokenizer = tokenizer_load(model->catalog, error);
    if (!model->tokenizer)
        return false;
    model->chat = chat_template_load(model->catalog, model->tokenizer, error);
    return model->chat && modelfile_adopt(model, observer, error);
}

static sl_model *model_named(const char *name, sl_error *error)
{
    sl_model *model = allocate(1, sizeof *model, error);
    if (model && (model->name = string_format(error, "%s", name)))
        return model;
    free(model);
    return NULL;
}

/* Loads a model that has its catalog, or closes one that failed to get it. */
static sl_model *finish(sl_model *model, enum want want, const sl_observer *observer, sl_error *error)
{
    if (model && model->catalog) {
        if (load(model, want, observer, error))
            return model;
        api_retell(model, error);
    }
    sl_model_close(model);
    return NULL;
}

static sl_model *open_model(const char *name, enum want want, const sl_observer *observer, sl_error *error)
{
    sl_model *model = model_named(name, error);
    if (model && (model->path = api_fetch(name, want, observer, error)))
        model->catalog = api_catalog(name, model->path, NULL, 0, error);
    return finish(model, want, observer, error);
}

sl_model *sl_model_peek(const char *name, const sl_observer *observer, sl_error *error)
{
    sl_model *model = model_named(name, error);
    if (model)
        model->catalog = api_peek(name, 0, observer, &model->path, error);
    return finish(model, WANT_MODEL, observer, error);
}

uint64_t sl_model_download_bytes(const sl_model *model)
{
    return model->catalog->headers_only ? catalog_file_bytes(model->catalog) : 0;
}

bool sl_model_sampling(const sl_model *model, sl_request *request, sl_error *error)
{
    sl_request ours = SL_REQUEST_INIT;
    struct sampling sampling;
    if (!api_adopt(&ours, request, "sl_request", error) ||
        !sampling_defaults(model->catalog, &sampling, error) || !sampling_override(&sampling, &ours, error))
        return false;
    ours.temperature = sampling.temperature;
    ours.top_k = (int32_t)sampling.top_k;
    ours.top_p = sampling.top_p;
    ours.min_p = sampling.min_p;
    ours.repetition_penalty = sampling.repetition_penalty;
    ours.presence_penalty = sampling.presence_penalty;
    ours.frequency_penalty = sampling.frequency_penalty;
    ours.repetition_window = sampling.repetition_window;
    memcpy(request, &ours, ours.size);
    return true;
}

sl_model *sl_model_open(const char *name, const sl_observer *observer, sl_error *error)
{
    return open_model(name, WANT_MODEL, observer, error);
}

sl_model *sl_drafter_open(const char *name, const sl_observer *observer, sl_error *error)
{
    return open_model(name, WANT_DRAFTER, observer, error);
}

void sl_model_close(sl_model *model)
{
    if (!model)
        return;
    chat_template_free(model->chat);
    tokenizer_free(model->tokenizer);
    catalog_close(model->catalog);
    free(model->stops);
    free(model->name);
    free(model->path);
    free(model);
}

static bool tokenize(const sl_model *model, const char *text, size_t length, unsigned flags,
                     struct tokens *out, sl_error *error)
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
    return tokenize(model, text, length, SL_TOKENIZE_CONTROL | bos, out, error);
}

bool sl_tokenize(const sl_model *model, const char *text, size_t length, unsigned flags, sl_token **tokens,
                 size_t *count, sl_error *error)
{
    struct tokens out = {0};
    if (!api_check_whole(model, error) || !tokenize(model, text, length, flags, &out, error)) {
        free(out.items);
        return false;
    }
    *tokens = out.items;
    *count = out.count;
    return true;
}
