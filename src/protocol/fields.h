/* Reading a request's JSON. A member that is absent or null gives the fallback, and so does one that is
 * wrong. The first mistake is kept, so a reader can go straight on and be checked once. */
#pragma once

#include "base/json/json.h"

struct fields {
    sl_error *error;
    bool failed;
};

__attribute__((format(printf, 2, 3))) void fields_refuse(struct fields *fields, const char *format, ...);

/* For a call that has set the error if it failed. Returns `ok`. */
bool fields_check(struct fields *fields, bool ok);

/* The member if it has that type, or NULL. */
json_object *field(struct fields *fields, const json_object *object, const char *key, json_type type);
json_object *field_needed(struct fields *fields, const json_object *object, const char *key, json_type type);

const char *field_text(struct fields *fields, const json_object *object, const char *key,
                       const char *fallback);

/* Empty if it fails. */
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

/* An item of an array, which must be an object; NULL past the end, or after any mistake. */
json_object *field_item(struct fields *fields, const json_object *array, size_t index, const char *name);
