#include "base/json/json.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/json/escapes.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { DEPTH_LIMIT = 128, FILE_LIMIT = 64 * MIB };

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

    const char *problem = status == json_tokener_continue                  ? "it ends early"
                          : status != json_tokener_success                 ? json_tokener_error_desc(status)
                          : !json_object_is_type(object, json_type_object) ? "it is another kind of value"
                          : end < length                                   ? "more text follows"
                                                                           : NULL;
    if (!problem)
        return object;
    error_set(error, SL_ERROR_FORMAT, "%s is not a JSON object: %s at byte %zu; correct or replace it", what,
              problem, end);
    json_object_put(object);
    return NULL;
}

json_object *json_parse_object(const char *text, size_t length, const char *what, sl_error *error)
{
    struct json_escapes escapes = json_find_escapes((struct text_span){text, text + length});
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
    json_unescape_wide(&copy);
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
