/* Values as text: Python's str, repr, json.dumps and its two formatting languages. An escape is literal if
 * the character that it stands for is. Numbers, quotes and punctuation are not. */
#pragma once

#include "text/jinja/str.h"

/* A string comes back as it is, safe or not. */
value print_str(struct vm *vm, value v);
value print_repr(struct vm *vm, value v);

struct json_style {
    value indent; /* a string, or none for one line */
    value item_separator, key_separator;
    bool ascii, sort_keys;
};
value print_json(struct vm *vm, value v, const struct json_style *style);

/* `format % operand` */
value format_percent(struct vm *vm, value format, value operand);

/* `format.format(*positional, **keywords)` */
value format_braces(struct vm *vm, value format, value positional, value keywords);
