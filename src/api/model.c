/* The public calls on a model: opening it, tokenizing and rendering templates. */
#include "api/model.h"

#include "api/resolve.h"
#include "base/file.h"
#include "hub/hub.h"
#include "model/layout.h"
#include "sample/sampler.h"
#include "sluice_discovery.h"
#include "spec/heads/head.h"
#include "text/jinja.h"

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

/* Opening and closing */

static bool load(sl_model *model, enum want want, const sl_observer *observer, sl_error *error)
{
    model->stamp = api_stamp(model->catalog);
    if (head_recognized(model->catalog))
        return want != WANT_MODEL || api_refuse_head(model->catalog, error);
    model->tokenizer = tokenizer_load(model->catalog, error);
    model->chat = model->tokenizer ? chat_template_load(model->catalog, model->tokenizer, error) : NULL;
    if (model->chat &&
        json_object_get_int64(json_member(json_member(model->catalog->modelfile, "params"), "seed")) > 0)
        observer_notice(observer,
                        "the seed in the Modelfile of %s is not used; give a seed to repeat a reply",
                        model->name);
    return model->chat != NULL;
}

/* Takes over the path and the catalog, even after a failure. A NULL catalog has set the error already. */
static sl_model *create(const char *name, char *path, struct catalog *catalog, enum want want,
                        const sl_observer *observer, sl_error *error)
{
    sl_model *model = catalog ? allocate(1, sizeof *model, error) : NULL;
    if (!model) {
        catalog_close(catalog);
        free(path);
        return NULL;
    }
    *model = (sl_model){.name = string_format(error, "%s", name), .path = path, .catalog = catalog};
    if (model->name && load(model, want, observer, error))
        return model;
    hub_name_in_error(error, path, name);
    sl_model_close(model);
    return NULL;
}

static sl_model *open_model(const char *name, enum want want, const sl_observer *observer, sl_error *error)
{
    char *path = api_fetch(name, want, NULL, observer, error);
    return path ? create(name, path, api_catalog(name, path, NULL, 0, error), want, observer, error) : NULL;
}

sl_model *sl_model_peek(const char *name, const sl_observer *observer, sl_error *error)
{
    char *path;
    struct catalog *catalog = api_peek(name, 0, observer, &path, error);
    return create(name, path, catalog, WANT_MODEL, observer, error);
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
    free(model->name);
    free(model->path);
    free(model);
}

/* Facts */

uint64_t sl_model_download_bytes(const sl_model *model)
{
    return model->catalog->headers_only ? catalog_file_bytes(model->catalog) : 0;
}

uint64_t api_model_bytes(const sl_model *model)
{
    return catalog_file_bytes(model->catalog);
}

uint64_t api_text_bytes(const sl_model *model)
{
    return catalog_bytes(model->catalog) +
           (model->tokenizer ? tokenizer_bytes(model->tokenizer) + chat_template_bytes(model->chat) : 0);
}

bool api_model_context_limit(const sl_model *model, uint32_t *limit, sl_error *error)
{
    struct model_layout *layout = layout_create(model->catalog, error);
    if (!layout)
        return false;
    *limit = layout->config.max_positions;
    layout_free(layout);
    return true;
}

bool sl_model_sampling(const sl_model *model, sl_request *request, sl_error *error)
{
    struct sampling sampling;
    if (!sampling_defaults(model->catalog, &sampling, error) || !sampling_override(&sampling, request, error))
        return false;
    request->temperature = sampling.temperature;
    request->top_k = (int32_t)sampling.top_k;
    request->top_p = sampling.top_p;
    request->min_p = sampling.min_p;
    request->repetition_penalty = sampling.repetition_penalty;
    request->presence_penalty = sampling.presence_penalty;
    request->frequency_penalty = sampling.frequency_penalty;
    request->repetition_window = sampling.repetition_window;
    return true;
}

/* Tokenizing */

bool api_tokenize(const sl_model *model, const char *text, size_t length, unsigned flags, struct tokens *out,
                  sl_error *error)
{
    sl_token bos = flags & SL_TOKENIZE_BOS ? tokenizer_bos(model->tokenizer) : NO_TOKEN;
    if (bos != NO_TOKEN && !ARRAY_PUSH(out, bos, error))
        return false;

    size_t first = out->count;
    struct text_range whole = {0, length};
    size_t literal_ranges = length && !(flags & SL_TOKENIZE_CONTROL) ? 1 : 0;
    struct marked_text marked = {text, length, &whole, literal_ranges};
    if (!tokenizer_encode(model->tokenizer, marked, out, error))
        return false;
    /* The text may spell a BOS of its own. */
    if (out->count > first && out->items[first] == bos) {
        out->count--;
        memmove(out->items + first, out->items + first + 1, (out->count - first) * sizeof *out->items);
    }
    return true;
}

bool sl_tokenize(const sl_model *model, const char *text, size_t length, unsigned flags, sl_token **tokens,
                 size_t *count, sl_error *error)
{
    struct tokens out = {0};
    if (!api_check_whole(model, error) || !api_tokenize(model, text, length, flags, &out, error)) {
        free(out.items);
        return false;
    }
    *tokens = out.items;
    *count = out.count;
    return true;
}

/* Templates */

static json_object *parse_variables(const char *json, sl_error *error)
{
    json_object *variables = json_parse_object(json, strlen(json), "the text of the variables", error);
    if (!variables && error->status == SL_ERROR_FORMAT)
        error->status = SL_ERROR_ARGUMENT;
    return variables;
}

char *sl_model_render(const sl_model *model, const char *variables_json, size_t *length, sl_error *error)
{
    if (!api_check_whole(model, error))
        return NULL;
    json_object *variables = parse_variables(variables_json, error);
    struct string text = {0};
    if (variables && chat_template_render(model->chat, variables, &text, error))
        *length = text.count;
    json_object_put(variables);
    return text.items;
}

char *sl_template_render(const char *source, const char *variables_json, size_t *length, sl_error *error)
{
    struct jinja_input job = {source, strlen(source), .variables = parse_variables(variables_json, error)};
    struct jinja_output output = {0};
    char *text = NULL;
    if (job.variables && jinja_render(&job, &output, error)) {
        text = output.text.items;
        *length = output.text.count;
        output.text.items = NULL;
    }
    jinja_output_free(&output);
    json_object_put(job.variables);
    return text;
}
