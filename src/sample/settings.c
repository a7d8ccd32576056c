/* Where sampling settings come from: the defaults, the model's files, and the request. */
#include "sample/sampler.h"

#include <math.h>
#include <stdlib.h>

static const float LEAST_REPETITION = 0.1F, MOST_REPETITION = 10, MOST_PENALTY = 2;

const struct sampling usual_sampling = {
    .temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F, .repetition_penalty = 1};

/* A shipped value that is out of range is ignored, since the user could not correct it with a flag. */
static double shipped(const json_object *settings, const char *key, double least, double most,
                      double fallback)
{
    json_object *value = json_member(settings, key);
    bool numeric = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    double number = numeric ? json_object_get_double(value) : NAN;
    return number >= least && number <= most ? number : fallback;
}

struct sampling_keys {
    const char *temperature, *top_k, *top_p, *min_p, *repetition_penalty;
};

static const struct sampling_keys gguf_keys = {"general.sampling.temp", "general.sampling.top_k",
                                               "general.sampling.top_p", "general.sampling.min_p",
                                               "general.sampling.penalty_repeat"};
static const struct sampling_keys transformers_keys = {"temperature", "top_k", "top_p", "min_p",
                                                       "repetition_penalty"};

static const struct sampling_keys ollama_keys = {"temperature", "top_k", "top_p", "min_p", "repeat_penalty"};

static void take_shipped(struct sampling *s, const json_object *from, const struct sampling_keys *keys)
{
    s->temperature = (float)shipped(from, keys->temperature, 0, 1e3, s->temperature);
    /* Both llama.cpp and vLLM read a negative top_k as no limit. */
    s->top_k = (uint32_t)fmax(shipped(from, keys->top_k, INT32_MIN, INT32_MAX, s->top_k), 0);
    s->top_p = (float)shipped(from, keys->top_p, 0, 1, s->top_p);
    s->min_p = (float)shipped(from, keys->min_p, 0, 1, s->min_p);
    s->repetition_penalty = (float)shipped(from, keys->repetition_penalty, LEAST_REPETITION, MOST_REPETITION,
                                           s->repetition_penalty);
}

/* As in llama.cpp, a window of zero turns the penalty off, and a negative one is all the text. */
static void take_window(struct sampling *s, const json_object *from, const char *key, double fallback)
{
    double window = shipped(from, key, INT32_MIN, INT32_MAX, fallback);
    s->repetition_window = (uint32_t)fmax(window, 0);
    if (window == 0)
        s->repetition_penalty = 1;
}

static void take_modelfile(struct sampling *s, const json_object *params)
{
    enum { OLLAMA_WINDOW = 64 };
    take_shipped(s, params, &ollama_keys);
    if (json_member(params, ollama_keys.repetition_penalty))
        take_window(s, params, "repeat_last_n", OLLAMA_WINDOW);
    s->presence_penalty = (float)shipped(params, "presence_penalty", -MOST_PENALTY, MOST_PENALTY, 0);
    s->frequency_penalty = (float)shipped(params, "frequency_penalty", -MOST_PENALTY, MOST_PENALTY, 0);
}

bool sampling_defaults(const struct catalog *catalog, struct sampling *sampling, sl_error *error)
{
    *sampling = usual_sampling;
    if (catalog->format == FORMAT_GGUF) {
        take_shipped(sampling, catalog->settings, &gguf_keys);
        take_window(sampling, catalog->settings, "general.sampling.penalty_last_n", -1);
        take_modelfile(sampling, json_member(catalog->modelfile, "params"));
        return true;
    }
    json_object *config = NULL;
    if (!catalog_read_json(catalog, "generation_config.json", &config, error))
        return false;
    /* An author who sets do_sample has chosen how to sample, so what they leave out is off. */
    json_object *do_sample = json_member(config, "do_sample");
    if (do_sample)
        *sampling = (struct sampling){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    take_shipped(sampling, config, &transformers_keys);
    if (do_sample && !json_object_get_boolean(do_sample))
        sampling->temperature = 0;
    json_object_put(config);
    return true;
}

static bool set(float *setting, float value, const char *name, float least, float most, sl_error *error)
{
    *setting = value;
    return (value >= least && value <= most) ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s is %g; give a number from %g to %g", name, value, least, most);
}

static bool override(float *setting, float value, const char *name, float least, float most, sl_error *error)
{
    return value == SL_MODEL_DEFAULT || set(setting, value, name, least, most, error);
}

static bool override_penalty(float *setting, float value, const char *name, sl_error *error)
{
    return value == SL_MODEL_PENALTY || set(setting, value, name, -MOST_PENALTY, MOST_PENALTY, error);
}

bool sampling_override(struct sampling *sampling, const sl_request *request, sl_error *error)
{
    if (request->top_k < SL_MODEL_DEFAULT)
        return FAIL(error, SL_ERROR_ARGUMENT, "top_k is %d; give a count, or 0 for no limit", request->top_k);
    if (request->top_k != SL_MODEL_DEFAULT)
        sampling->top_k = (uint32_t)request->top_k;
    if (request->repetition_window < SL_MODEL_DEFAULT || request->repetition_window > UINT32_MAX)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "repetition_window is out of range; give a count, or 0 for all");
    if (request->repetition_window != SL_MODEL_DEFAULT)
        sampling->repetition_window = (uint32_t)request->repetition_window;
    sampling->seed = request->seed;
    return override(&sampling->temperature, request->temperature, "temperature", 0, 1e3F, error) &&
           override(&sampling->top_p, request->top_p, "top_p", 0, 1, error) &&
           override(&sampling->min_p, request->min_p, "min_p", 0, 1, error) &&
           override(&sampling->repetition_penalty, request->repetition_penalty, "repetition_penalty",
                    LEAST_REPETITION, MOST_REPETITION, error) &&
           override_penalty(&sampling->presence_penalty, request->presence_penalty, "presence_penalty",
                            error) &&
           override_penalty(&sampling->frequency_penalty, request->frequency_penalty, "frequency_penalty",
                            error);
}

/* Suppressed tokens */

static bool read_suppressed_ids(const struct catalog *catalog, struct tokens *out, sl_error *error)
{
    struct catalog_array array;
    json_object *config = NULL;
    if (!catalog_read_array(catalog, "tokenizer.ggml.suppress_tokens", CATALOG_INTEGERS, &array, error))
        return false;
    *out = (struct tokens){array.integers, array.count, array.count};
    bool ok = catalog_read_json(catalog, "generation_config.json", &config, error);
    json_object *list = json_member(config, "suppress_tokens");
    for (size_t i = 0; ok && i < json_length(list); i++) {
        json_object *id = json_object_array_get_idx(list, i);
        ok = !json_object_is_type(id, json_type_int) || ARRAY_PUSH(out, json_object_get_int(id), error);
    }
    json_object_put(config);
    return ok;
}

static int compare_tokens(const void *left, const void *right)
{
    sl_token a = *(const sl_token *)left, b = *(const sl_token *)right;
    return (a > b) - (a < b);
}

bool suppression_load(const struct catalog *catalog, uint32_t vocab_size, struct tokens *out, sl_error *error)
{
    if (!read_suppressed_ids(catalog, out, error))
        return false;
    if (!out->count)
        return true;
    qsort(out->items, out->count, sizeof *out->items, compare_tokens);
    size_t kept = 0;
    for (size_t i = 0; i < out->count; i++)
        if ((uint32_t)out->items[i] < vocab_size && (!kept || out->items[kept - 1] != out->items[i]))
            out->items[kept++] = out->items[i];
    out->count = kept;
    return kept < vocab_size ||
           FAIL(error, SL_ERROR_FORMAT, "%s suppresses every token; download the model again", catalog->path);
}

bool suppression_covers(const struct tokens *suppressed, sl_token token)
{
    return suppressed->count &&
           bsearch(&token, suppressed->items, suppressed->count, sizeof token, compare_tokens);
}
