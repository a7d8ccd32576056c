#include "base/json/json.h"

#include "base/arith.h"
#include "base/file.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { DEPTH_LIMIT = 128, FILE_LIMIT = 64 * MIB };

/* Escapes */

struct json_escapes {
    bool wide;            /* some escape stands for a non-ASCII character */
    const char *zero_key; /* the first \u0000 that is in a key, or NULL */
};

static bool colon_follows(struct text_span rest)
{
    while (rest.start < rest.end && isspace((unsigned char)*rest.start))
        rest.start++;
    return rest.start < rest.end && *rest.start == ':';
}

static struct json_escapes find_escapes(struct text_span text)
{
    struct json_escapes found = {0};
    const char *zero = NULL; /* the first \u0000 in the current string */
    while (text.start < text.end && !found.zero_key) {
        const char *at = text.start;
        int32_t code_point;
        if (*at == '\\' && json_scan_escape(&text, &code_point)) {
            found.wide |= code_point >= 0x80;
            if (!code_point && !zero)
                zero = at;
        } else if (*text.start++ == '"' && zero) {
            found.zero_key = colon_follows(text) ? zero : NULL;
            zero = NULL;
        }
    }
    return found;
}

/* Rewrites non-ASCII escapes as UTF-8, in place. An unpaired surrogate becomes U+FFFD. */
static void unescape_wide(struct string *text)
{
    char *to = text->items;
    for (struct text_span rest = string_span(text); rest.start < rest.end;) {
        const char *from = rest.start;
        int32_t code_point = 0;
        if (!json_scan_escape(&rest, &code_point))
            rest.start++;
        if (code_point >= 0x80)
            to += utf8proc_encode_char(code_point, (uint8_t *)to);
        while (code_point < 0x80 && from < rest.start)
            *to++ = *from++;
    }
    text->count = (size_t)(to - text->items);
}

bool json_decode_wide_escapes(struct string *text, const char *what, sl_error *error)
{
    for (size_t at = 0; at < text->count;) {
        ptrdiff_t size =
            utf8proc_iterate((const uint8_t *)text->items + at, (ptrdiff_t)(text->count - at), &(int32_t){0});
        if (size <= 0)
            return FAIL(error, SL_ERROR_ARGUMENT, "%s is not UTF-8 at byte %zu; send it as that", what, at);
        at += (size_t)size;
    }
    unescape_wide(text);
    return true;
}

/* Parsing */

static json_object *parse(const char *text, size_t length, const char *what, sl_error *error)
{
    if (length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0) {
        text += 3;
        length -= 3;
    }
    json_tokener *parser = json_tokener_new_ex(DEPTH_LIMIT);
    if (!parser) {
        error_set(error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
        return NULL;
    }
    json_object *object = json_tokener_parse_ex(parser, text, (int)MIN(length, INT_MAX));
    enum json_tokener_error status = json_tokener_get_error(parser);
    size_t end = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);

    const char *problem;
    if (status == json_tokener_continue)
        problem = "it ends early";
    else if (status != json_tokener_success)
        problem = json_tokener_error_desc(status);
    else if (!json_object_is_type(object, json_type_object))
        problem = "it is another kind of value";
    else if (end < length)
        problem = "more text follows";
    else
        return object;
    error_set(error, SL_ERROR_FORMAT, "%s is not a JSON object: %s at byte %zu; correct or replace it", what,
              problem, end);
    json_object_put(object);
    return NULL;
}

json_object *json_parse_object(const char *text, size_t length, const char *what, sl_error *error)
{
    struct json_escapes escapes = find_escapes((struct text_span){text, text + length});
    if (escapes.zero_key) {
        error_set(error, SL_ERROR_FORMAT, "%s has \\u0000 in a key, at byte %zu; take it out", what,
                  (size_t)(escapes.zero_key - text));
        return NULL;
    }
    if (!escapes.wide)
        return parse(text, length, what, error);
    struct string copy = {0};
    if (!string_append(&copy, text, length, error))
        return NULL;
    unescape_wide(&copy);
    json_object *object = parse(copy.items, copy.count, what, error);
    free(copy.items);
    return object;
}

json_object *json_read_object(const char *path, sl_error *error)
{
    struct string text = {0};
    json_object *object = NULL;
    if (file_read(path, FILE_LIMIT, &text, error))
        object = json_parse_object(text.items, text.count, path, error);
    free(text.items);
    return object;
}

uint64_t json_tree_bytes(const struct string *json)
{
    enum { OBJECT_BYTES = 900, ARRAY_BYTES = 400, VALUE_BYTES = 100 };
    uint64_t bytes = 0;
    bool quoted = false;
    for (size_t i = 0; i < json->count; i++) {
        char c = json->items[i];
        if (c == '\\')
            i++;
        else if (c == '"')
            quoted = !quoted;
        else if (!quoted && (c == '{' || c == '['))
            bytes += c == '{' ? OBJECT_BYTES : ARRAY_BYTES;
        else if (!quoted && (c == ',' || c == ':'))
            bytes += VALUE_BYTES;
    }
    return bytes;
}

/* Trees */

json_object *json_member(const json_object *object, const char *key)
{
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

const char *json_string(const json_object *object, const char *key)
{
    json_object *member = json_member(object, key);
    return json_object_is_type(member, json_type_string) ? json_object_get_string(member) : NULL;
}

bool json_add(json_object *container, const char *key, json_object *member, sl_error *error)
{
    if (member && (key ? json_object_object_add(container, key, member)
                       : json_object_array_add(container, member)) == 0)
        return true;
    json_object_put(member);
    return FAIL_MEMORY(error);
}

size_t json_length(const json_object *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}
