/* JSON on top of json-c. */
#pragma once

#include "base/error.h"

#include <json-c/json.h>

/* Parses text that is exactly one JSON object, after an optional byte order mark. No key may hold \u0000.
 * `what` names the text in messages. The caller releases the result with json_object_put. */
json_object *json_parse_object(const char *text, size_t length, const char *what, sl_error *error);

/* The same for a file. A missing one is SL_ERROR_NOT_FOUND. */
json_object *json_read_object(const char *path, sl_error *error);

/* A member, or NULL when it is absent or null, or `object` is NULL or not an object. */
json_object *json_member(const json_object *object, const char *key);

/* A member that is a string, or NULL. */
const char *json_string(const json_object *object, const char *key);

/* Zero for anything but an array. */
size_t json_length(const json_object *array);

/* Adds a member to an object, or an item to an array if there is no key. Takes `member` over, and fails for
 * NULL, which is what json-c's constructors give when memory runs out. */
bool json_add(json_object *container, const char *key, json_object *member, sl_error *error);
