/* Writing JSON as text, for output that is streamed in pieces and never needed as a tree. */
#pragma once

#include "base/array.h"
#include "base/json/json.h"

/* A zeroed one is empty. After memory runs out it takes nothing more, so one check at the end will do. */
struct json_writer {
    struct string text;
    bool failed;
};

/* In the format, ' stands for ". Both %s and %.*s write a quoted string; the second may hold
 * zero bytes. Bytes that are not UTF-8 become U+FFFD. %zu is a count, and %g a number or else null. */
__attribute__((format(printf, 2, 3))) void json_print(struct json_writer *writer, const char *format, ...);

/* An argument of %s that may be NULL, for null. */
const char *json_nullable(const char *text);

/* The arguments of %.*s. */
#define JSON_TEXT(string) (int)(string).count, (string).items ? (string).items : ""

/* Spaced as Python writes it, which is what models have seen. */
void json_write_value(struct json_writer *writer, json_object *value);

void json_raw(struct json_writer *writer, const char *bytes, size_t length);

/* Writes the inside of a string. Bytes past ASCII are left alone, so a character may come in pieces. */
void json_escape(struct json_writer *writer, const char *bytes, size_t length);

/* Writes the comma before a member or an item, unless it is the first. */
void json_next(struct json_writer *writer);
