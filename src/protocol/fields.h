/* Reading a request's JSON. A member that is absent, null or wrong gives the fallback. The first error is
 * kept, so a reader can go straight on and check `failed` once at its end. */
#pragma once

#include "base/json/json.h"

struct fields {
    sl_error *error;
    bool failed;
};

__attribute__((format(printf, 2, 3))) void fields_refuse(struct fields *fields, const char *format, ...);

/* Notes the outcome of a call that sets fields->error itself when it fails. Returns `ok`. */
bool fields_check(struct fields *fields, bool ok);

/* The member if it has that type, or NULL. */
json_object *field(struct fields *fields, const json_object *object, const char *key, json_type type);
json_object *field_needed(struct fields *fields, const json_object *object, const char *key, json_type type);

const char *field_text(struct fields *fields, const json_object *object, const char *key,
                       const char *fallback);

/* Returns an empty string if the member is missing or wrong. */
const char *field_needed_text(struct fields *fields, const json_object *object, const char *key);

bool field_flag(struct fields *fields, const json_object *object, const char *key, bool fallback);

/* Whether the member is there, and is not an empty string, array or object. */
bool field_is_filled(const json_object *object, const char *key);

struct range_of_numbers {
    double least, most;
};

double field_number(struct fields *fields, const json_object *object, const char *key,
                    struct range_of_numbers range, double fallback);
int64_t field_integer(struct fields *fields, const json_object *object, const char *key,
                      struct range_of_numbers range, int64_t fallback);

#define BETWEEN(least, most) ((struct range_of_numbers){least, most})

/* An item of an array, which must be an object; NULL past the end, or after any error. */
json_object *field_item(struct fields *fields, const json_object *array, size_t index, const char *name);
