#include "protocol/fields.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

void fields_refuse(struct fields *fields, const char *format, ...)
{
    char line[sizeof(sl_error)];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    if (!fields->failed)
        error_set(fields->error, SL_ERROR_ARGUMENT, "%s", line);
    fields->failed = true;
}

bool fields_check(struct fields *fields, bool ok)
{
    fields->failed |= !ok;
    return ok;
}

static const char *const type_names[] = {
    [json_type_null] = "null",      [json_type_boolean] = "true or false", [json_type_double] = "a number",
    [json_type_int] = "a number",   [json_type_object] = "an object",      [json_type_array] = "an array",
    [json_type_string] = "a string"};

json_object *field(struct fields *fields, const json_object *object, const char *key, json_type type)
{
    json_object *value = json_member(object, key);
    json_type found = json_object_get_type(value);
    if (!value || found == type || (found == json_type_int && type == json_type_double))
        return value;
    fields_refuse(fields, "%s is %s; give %s", key, type_names[found], type_names[type]);
    return NULL;
}

json_object *field_needed(struct fields *fields, const json_object *object, const char *key, json_type type)
{
    json_object *value = field(fields, object, key, type);
    if (!value)
        fields_refuse(fields, "%s is missing; give %s", key, type_names[type]);
    return value;
}

const char *field_text(struct fields *fields, const json_object *object, const char *key,
                       const char *fallback)
{
    json_object *value = field(fields, object, key, json_type_string);
    return value ? json_object_get_string(value) : fallback;
}

const char *field_needed_text(struct fields *fields, const json_object *object, const char *key)
{
    json_object *value = field_needed(fields, object, key, json_type_string);
    return value ? json_object_get_string(value) : "";
}

bool field_flag(struct fields *fields, const json_object *object, const char *key, bool fallback)
{
    json_object *value = field(fields, object, key, json_type_boolean);
    return value ? json_object_get_boolean(value) : fallback;
}

bool field_is_filled(const json_object *object, const char *key)
{
    json_object *value = json_member(object, key);
    switch (json_object_get_type(value)) {
    case json_type_null: return false;
    case json_type_string: return json_object_get_string_len(value) > 0;
    case json_type_array: return json_length(value) > 0;
    case json_type_object: return json_object_object_length(value) > 0;
    default: return true;
    }
}

double field_number(struct fields *fields, const json_object *object, const char *key,
                    struct range_of_numbers range, double fallback)
{
    json_object *value = field(fields, object, key, json_type_double);
    double number = json_object_get_double(value);
    if (value && number >= range.least && number <= range.most)
        return number;
    if (value)
        fields_refuse(fields, "%s is %g; give a number from %.10g to %.10g", key, number, range.least,
                      range.most);
    return fallback;
}

int64_t field_integer(struct fields *fields, const json_object *object, const char *key,
                      struct range_of_numbers range, int64_t fallback)
{
    double number = field_number(fields, object, key, range, NAN);
    if (!isnan(number) && number != floor(number))
        fields_refuse(fields, "%s is %g; give a whole number", key, number);
    return isnan(number) ? fallback : json_object_get_int64(json_member(object, key));
}

json_object *field_item(struct fields *fields, const json_object *array, size_t index, const char *name)
{
    if (fields->failed || index >= json_length(array))
        return NULL;
    json_object *item = json_object_array_get_idx(array, index);
    if (json_object_is_type(item, json_type_object))
        return item;
    fields_refuse(fields, "item %zu of %s is %s; give an object", index, name,
                  type_names[json_object_get_type(item)]);
    return NULL;
}
