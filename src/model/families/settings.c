#include "model/families/settings.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Far above any real size or context, and low enough that a few of them add up without overflow. */
enum { COUNT_LIMIT = 1 << 28 };

__attribute__((format(printf, 4, 0))) static void
fail(struct settings *settings, sl_status status, const char *remedy, const char *format, va_list arguments)
{
    if (settings->failed)
        return;
    char cause[256];
    vsnprintf(cause, sizeof cause, format, arguments);
    error_set(settings->error, status, "%s: %s%s", settings->catalog->path, cause, remedy);
    settings->failed = true;
}

void settings_damaged(struct settings *settings, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fail(settings, SL_ERROR_FORMAT, "; correct it or download the model again", format, arguments);
    va_end(arguments);
}

void settings_unsupported(struct settings *settings, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fail(settings, SL_ERROR_UNSUPPORTED, " is not supported; use a model without it", format, arguments);
    va_end(arguments);
}

json_object *settings_find(const struct settings *settings, const char *json_key, const char *gguf_key)
{
    if (!settings->architecture)
        return json_key ? json_member(settings->object, json_key) : NULL;
    if (!gguf_key)
        return NULL;
    char key[128];
    snprintf(key, sizeof key, "%s.%s", settings->architecture, gguf_key);
    return json_member(settings->object, key);
}

static void reject(struct settings *settings, const char *json_key, const char *gguf_key,
                   const char *expected)
{
    const char *key = settings->architecture ? gguf_key : json_key;
    json_object *value = settings_find(settings, json_key, gguf_key);
    if (value)
        settings_damaged(settings, "the setting %s is %.60s, not %s", key, json_object_to_json_string(value),
                         expected);
    else
        settings_damaged(settings, "the setting %s is missing", key);
}

/* NaN for anything else. */
static double number_of(const json_object *value)
{
    bool numeric = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return numeric ? json_object_get_double(value) : NAN;
}

/* A layer without the block in question has a zero. */
static json_object *first_not_zero(const json_object *list, size_t layer)
{
    while (layer + 1 < json_length(list) && number_of(json_object_array_get_idx(list, layer)) == 0)
        layer++;
    return json_object_array_get_idx(list, layer);
}

bool settings_layer_has(const struct settings *settings, const char *gguf_key)
{
    uint32_t layer = settings->layer;
    json_object *value = settings_find(settings, NULL, gguf_key);
    return json_object_get_double(layer < json_length(value) ? json_object_array_get_idx(value, layer)
                                                             : value) > 0;
}

bool settings_lists_layer(const struct settings *settings, const char *json_key)
{
    json_object *list = settings_find(settings, json_key, NULL);
    for (size_t i = 0; i < json_length(list); i++)
        if (json_object_get_int64(json_object_array_get_idx(list, i)) == settings->layer)
            return true;
    return false;
}

static uint32_t count_of(struct settings *settings, const json_object *value, const char *json_key,
                         const char *gguf_key, int64_t fallback)
{
    if (!value && fallback != REQUIRED)
        return (uint32_t)fallback;
    double number = number_of(value);
    if (number >= (fallback != 0) && number <= COUNT_LIMIT && number == floor(number))
        return (uint32_t)number;
    reject(settings, json_key, gguf_key, "a plausible count");
    return 1;
}

uint32_t settings_count(struct settings *settings, const char *json_key, const char *gguf_key,
                        int64_t fallback)
{
    return count_of(settings, settings_find(settings, json_key, gguf_key), json_key, gguf_key, fallback);
}

uint32_t settings_layer_count(struct settings *settings, const char *json_key, const char *gguf_key,
                              int64_t fallback)
{
    json_object *value = settings_find(settings, json_key, gguf_key);
    if (settings->architecture && settings->layer < json_length(value))
        value = first_not_zero(value, settings->layer);
    return count_of(settings, value, json_key, gguf_key, fallback);
}

void settings_expect_in_layer(struct settings *settings, const char *gguf_key, uint32_t count)
{
    uint32_t layer = settings->layer;
    json_object *list = settings_find(settings, NULL, gguf_key);
    if (!json_object_is_type(list, json_type_array))
        return;
    if (layer >= json_length(list))
        settings_damaged(settings, "%s does not list layer %u", gguf_key, layer);
    else if (number_of(json_object_array_get_idx(list, layer)) != count)
        settings_unsupported(settings, "the setting %s, which differs between layers,", gguf_key);
}

uint32_t settings_count_or_zero(struct settings *settings, const char *json_key, const char *gguf_key,
                                uint32_t fallback)
{
    return settings_find(settings, json_key, gguf_key) ? settings_count(settings, json_key, gguf_key, 0)
                                                       : fallback;
}

double settings_positive(struct settings *settings, const char *json_key, const char *gguf_key,
                         double fallback)
{
    json_object *value = settings_find(settings, json_key, gguf_key);
    if (!value && fallback != REQUIRED)
        return fallback;
    double number = number_of(value);
    if (number > 1e-30 && number < 1e30)
        return number;
    reject(settings, json_key, gguf_key, "a positive number");
    return 1;
}

bool settings_flag(struct settings *settings, const char *json_key, const char *gguf_key, bool fallback)
{
    json_object *value = settings_find(settings, json_key, gguf_key);
    if (value && !json_object_is_type(value, json_type_boolean))
        reject(settings, json_key, gguf_key, "true or false");
    return value ? json_object_get_boolean(value) : fallback;
}

const char *settings_text(struct settings *settings, const char *json_key, const char *gguf_key,
                          const char *fallback)
{
    json_object *value = settings_find(settings, json_key, gguf_key);
    if (json_object_is_type(value, json_type_string))
        return json_object_get_string(value);
    if (value)
        reject(settings, json_key, gguf_key, "a name");
    return fallback;
}

void settings_refuse(struct settings *settings, const char *json_key, const char *gguf_key)
{
    json_object *value = settings_find(settings, json_key, gguf_key);
    bool off = json_object_is_type(value, json_type_boolean) ? !json_object_get_boolean(value)
                                                             : number_of(value) == 0;
    if (value && !off)
        settings_unsupported(settings, "the setting %s", settings->architecture ? gguf_key : json_key);
}
