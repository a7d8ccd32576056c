/* Where sampling settings come from. */
#include "engine/sampler.h"

#include <math.h>

static const float LEAST_REPETITION = 0.1F, MOST_REPETITION = 10, MOST_PENALTY = 2;

/* A shipped value that makes no sense is passed over, since the user could not correct it with a flag. */
static double shipped(const json_object *settings, const char *key, double most, double fallback)
{
    json_object *value = json_member(settings, key);
    bool numeric = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    double number = numeric ? json_object_get_double(value) : NAN;
    return number >= 0 && number <= most ? number : fallback;
}

bool sampling_defaults(const struct catalog *catalog, struct sampling *sampling, sl_error *error)
{
    json_object *config = NULL;
    if (!catalog_read_json(catalog, "generation_config.json", &config, error))
        return false;
    bool gguf = catalog->format == FORMAT_GGUF;
    const json_object *from = gguf ? catalog->settings : config;
    bool samples = json_object_get_boolean(json_member(config, "do_sample"));
    *sampling = (struct sampling){
        .temperature = gguf      ? (float)shipped(from, "general.sampling.temp", 1e3, 0)
                       : samples ? (float)shipped(from, "temperature", 1e3, 1)
                                 : 0,
        .top_k = (uint32_t)shipped(from, gguf ? "general.sampling.top_k" : "top_k", INT32_MAX, 0),
        .top_p = (float)shipped(from, gguf ? "general.sampling.top_p" : "top_p", 1, 1),
        .min_p = (float)shipped(from, gguf ? "general.sampling.min_p" : "min_p", 1, 0),
        .repetition_penalty = (float)shipped(
            from, gguf ? "general.sampling.penalty_repeat" : "repetition_penalty", MOST_REPETITION, 1),
    };
    if (sampling->repetition_penalty < LEAST_REPETITION)
        sampling->repetition_penalty = 1;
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

bool sampling_override(struct sampling *sampling, const sl_request *request, sl_error *error)
{
    if (request->top_k < SL_MODEL_DEFAULT)
        return FAIL(error, SL_ERROR_ARGUMENT, "top_k is %d; give a count, or 0 for no limit", request->top_k);
    if (request->top_k != SL_MODEL_DEFAULT)
        sampling->top_k = (uint32_t)request->top_k;
    sampling->seed = request->seed;
    return override(&sampling->temperature, request->temperature, "temperature", 0, 1e3F, error) &&
           override(&sampling->top_p, request->top_p, "top_p", 0, 1, error) &&
           override(&sampling->min_p, request->min_p, "min_p", 0, 1, error) &&
           override(&sampling->repetition_penalty, request->repetition_penalty, "repetition_penalty",
                    LEAST_REPETITION, MOST_REPETITION, error) &&
           set(&sampling->presence_penalty, request->presence_penalty, "presence_penalty", -MOST_PENALTY,
               MOST_PENALTY, error) &&
           set(&sampling->frequency_penalty, request->frequency_penalty, "frequency_penalty", -MOST_PENALTY,
               MOST_PENALTY, error);
}
