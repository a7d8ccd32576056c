#include "base/json/escapes.h"

#include <ctype.h>
#include <utf8proc.h>

static bool colon_follows(struct text_span rest)
{
    while (rest.start < rest.end && isspace((unsigned char)*rest.start))
        rest.start++;
    return rest.start < rest.end && *rest.start == ':';
}

struct json_escapes json_find_escapes(struct text_span text)
{
    struct json_escapes found = {0};
    for (const char *zero = NULL, *at; (at = text.start) < text.end && !found.zero_key;) {
        int32_t code_point;
        if (*at == '\\' && json_scan_escape(&text, &code_point)) {
            found.wide |= code_point >= 0x80;
            zero = zero || code_point ? zero : at;
        } else if (*text.start++ == '"' && zero) {
            found.zero_key = colon_follows(text) ? zero : NULL;
            zero = NULL;
        }
    }
    return found;
}

void json_unescape_wide(struct string *text)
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
    json_unescape_wide(text);
    return true;
}
