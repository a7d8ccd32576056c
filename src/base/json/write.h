/* Writing JSON as text, without building a tree. All JSON output goes through here, except Jinja's tojson. */
#pragma once

#include "base/json/json.h"

#include <stdio.h>

/* A writer appends to `text`, and a zeroed writer is empty. When memory runs out it sets `failed` and ignores
 * further writes, so one check at the end will do.
 *
 * If `stream` is set, the writer prints there instead and needs no memory; check ferror at the end. A stream
 * may be a terminal, so strings then have DEL and the C1 control characters escaped too. */
struct json_writer {
    struct string text;
    bool failed;
    FILE *stream;
    char last_printed;
};

/* Like printf, but ' in the format stands for ", and there are only four conversions:
 *
 *     %s    a quoted, escaped string, in which bytes that are not UTF-8 become U+FFFD
 *     %.*s  likewise, and it may contain NUL bytes
 *     %zu   a count
 *     %g    a number to 7 digits, or null if it is not finite */
__attribute__((format(printf, 2, 3))) void json_print(struct json_writer *writer, const char *format, ...);

/* Wraps an argument of %s that may be NULL, which is then written as null. */
const char *json_nullable(const char *text);

/* The arguments of %.*s for a struct string. */
#define JSON_TEXT(string) (int)(string).count, (string).items ? (string).items : ""

/* Writes the comma before a member or an item, unless it is the first. */
void json_next(struct json_writer *writer);

/* Each adds one member to an open object, with a comma if it needs one. A NULL text or value is null. */
void json_field_text(struct json_writer *writer, const char *key, const char *text);
void json_field_count(struct json_writer *writer, const char *key, uint64_t count);
void json_field_number(struct json_writer *writer, const char *key, double number);
void json_field_bool(struct json_writer *writer, const char *key, bool truth);
void json_field_value(struct json_writer *writer, const char *key, json_object *value);

/* Writes a tree, spaced as Python's json.dumps does, which is what models were trained on. */
void json_write_value(struct json_writer *writer, json_object *value);

void json_raw(struct json_writer *writer, const char *bytes, size_t length);

/* Writes the inside of a string. Non-ASCII bytes pass unchecked, so a character may be split between calls.
 */
void json_escape(struct json_writer *writer, const char *bytes, size_t length);
