/* Parsing JSON into json-c trees, with workarounds for json-c's faults. Version 0.16 decodes some non-ASCII
 * escapes wrongly, \u0000 cuts a key short, and there is no way to learn what a tree has allocated. */
#pragma once

#include "base/json/scan.h"

#include <json-c/json.h>

/* Parses text that is exactly one JSON object, after an optional byte order mark. No key may hold \u0000.
 * `what` names the text in messages. The caller releases the result with json_object_put. */
json_object *json_parse_object(const char *text, size_t length, const char *what, sl_error *error);

/* Reads a file and parses it with json_parse_object. A missing file is SL_ERROR_NOT_FOUND. */
json_object *json_read_object(const char *path, sl_error *error);

/* Fails unless the text is UTF-8, and rewrites its non-ASCII escapes as UTF-8 in place. That saves
 * json_parse_object a copy of the text. `what` names the text in the message. */
bool json_decode_wide_escapes(struct string *text, const char *what, sl_error *error);

/* Estimates, without parsing, what json-c would allocate for the text's containers and values. The contents
 * of strings are not included. */
uint64_t json_tree_bytes(const struct string *json);

/* A member, or NULL when it is absent or null, or `object` is NULL or not an object. */
json_object *json_member(const json_object *object, const char *key);

/* A member that is a string, or NULL. */
const char *json_string(const json_object *object, const char *key);

/* An array's length, or zero for any other value. */
size_t json_length(const json_object *array);

/* Adds a member to an object, or an item to an array if there is no key. Takes ownership of `member`. Fails
 * if it is NULL, which is what json-c's constructors give when memory runs out. */
bool json_add(json_object *container, const char *key, json_object *member, sl_error *error);
