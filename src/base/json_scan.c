#include "base/json_scan.h"

#include "base/arith.h"
#include "base/json.h"

#include <limits.h>
#include <string.h>

static bool is_space(char c)
{
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

static void skip_space(struct json_span *text)
{
    while (text->start < text->end && is_space(*text->start))
        text->start++;
}

static bool take_char(struct json_span *text, char expected)
{
    skip_space(text);
    if (text->start == text->end || *text->start != expected)
        return false;
    text->start++;
    return true;
}

static bool take_value(struct json_span *text, struct json_span *value)
{
    skip_space(text);
    size_t depth = 0;
    bool quoted = false;
    const char *at = text->start;
    for (; at < text->end; at++) {
        if (quoted && *at == '\\' && at + 1 < text->end)
            at++;
        else if (*at == '"')
            quoted = !quoted;
        else if (quoted)
            continue;
        else if (*at == '{' || *at == '[')
            depth++;
        else if (depth && (*at == '}' || *at == ']'))
            depth--;
        else if (!depth && (*at == ',' || *at == ':' || *at == '}' || *at == ']' || is_space(*at)))
            break;
    }
    *value = (struct json_span){text->start, at};
    text->start = at;
    return !quoted && !depth && at > value->start;
}

struct json_scan json_scan_start(struct json_span value, char opener)
{
    bool opened = take_char(&value, opener);
    return (struct json_scan){value, opener == '{' ? '}' : ']', .first = true, .failed = !opened};
}

bool json_scan_next(struct json_scan *scan, struct json_span *key, struct json_span *value)
{
    struct json_span *rest = &scan->rest;
    if (scan->failed || take_char(rest, scan->closer))
        return false;
    bool ok = scan->first || take_char(rest, ',');
    if (scan->closer == '}')
        ok = ok && take_value(rest, key) && *key->start == '"' && take_char(rest, ':');
    scan->first = false;
    scan->failed = !(ok && take_value(rest, value));
    return !scan->failed;
}

bool json_scan_string(struct json_span value, struct string *out, sl_error *error)
{
    size_t length = (size_t)(value.end - value.start);
    if (length < 2 || length > INT_MAX || *value.start != '"' || value.end[-1] != '"')
        return FAIL(error, SL_ERROR_FORMAT, "a JSON string was expected; download the file again");
    if (!memchr(value.start, '\\', length))
        return string_append(out, value.start + 1, length - 2, error);

    json_tokener *parser = json_tokener_new_ex(1);
    if (!parser)
        return FAIL_MEMORY(error);
    json_object *text = json_tokener_parse_ex(parser, value.start, (int)length);
    bool ok = text ? string_append(out, json_object_get_string(text), json_object_get_string_len(text), error)
                   : FAIL(error, SL_ERROR_FORMAT, "a JSON string has a bad escape; download the file again");
    json_object_put(text);
    json_tokener_free(parser);
    return ok;
}

bool json_scan_is(struct json_span value, const char *text)
{
    size_t length = strlen(text);
    return (size_t)(value.end - value.start) == length + 2 && *value.start == '"' &&
           memcmp(value.start + 1, text, length) == 0;
}

bool json_scan_integer(struct json_span value, uint64_t *out)
{
    *out = 0;
    for (const char *at = value.start; at < value.end; at++)
        if (*at < '0' || *at > '9' || !checked_mul(*out, 10, out) || !checked_add(*out, *at - '0', out))
            return false;
    return value.start < value.end;
}
