/* Values as text: Python's str, repr, json.dumps, the % operator and str.format. An escape sequence is
 * literal if the character that it stands for is. Numbers, quotes and punctuation are never literal. */
#pragma once

#include "text/jinja/str.h"

/* Python's str(). A string is returned as it is, so Markup stays Markup. */
value print_str(struct vm *vm, value v);

struct json_style {
    value indent; /* a string, or none for one line */
    value item_separator, key_separator;
    bool ascii, sort_keys;
};
value print_json(struct vm *vm, value v, const struct json_style *style);

/* `format % operand` */
value print_percent_format(struct vm *vm, value format, value operand);

/* `format.format(*positional, **keywords)` */
value print_brace_format(struct vm *vm, value format, value positional, value keywords);
