/* The escapes that json-c mishandles: version 0.16 decodes some past ASCII wrongly, and \u0000 ends a key. */
#pragma once

#include "base/json/scan.h"

struct json_escapes {
    bool wide;            /* there is one past ASCII */
    const char *zero_key; /* the first \u0000 that is in a key, or NULL */
};

struct json_escapes json_find_escapes(struct text_span text);

/* Writes the wide ones as UTF-8, in place, and half a surrogate pair as U+FFFD. */
void json_unescape_wide(struct string *text);

/* The same for text from users, which fails if it is not UTF-8. It spares json_parse_object a copy. `what`
 * names the text in the message. */
bool json_decode_wide_escapes(struct string *text, const char *what, sl_error *error);
