/* Where sampling settings come from. */
#include "engine/sampler.h"

#include <math.h>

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
    };
    json_object_put(config);
    return true;
}

static bool override(float *setting, float value, const char *name, float most, sl_error *error)
{
    if (value == SL_MODEL_DEFAULT)
        return true;
    *setting = value;
    return (value >= 0 && value <= most) ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s is %g; give a number from 0 to %g", name, value, most);
}

bool sampling_override(struct sampling *sampling, const sl_request *request, sl_error *error)
{
    if (request->top_k < SL_MODEL_DEFAULT)
        return FAIL(error, SL_ERROR_ARGUMENT, "top_k is %d; give a count, or 0 for no limit", request->top_k);
    if (request->top_k != SL_MODEL_DEFAULT)
        sampling->top_k = (uint32_t)request->top_k;
    sampling->seed = request->seed;
    return override(&sampling->temperature, request->temperature, "temperature", 1e3F, error) &&
           override(&sampling->top_p, request->top_p, "top_p", 1, error) &&
           override(&sampling->min_p, request->min_p, "min_p", 1, error);
}
