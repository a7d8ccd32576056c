/* Follows the Markdown of a text just far enough to tell markup that a model shows from markup that it
 * means. A zeroed one is at the start of a text. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Backticks or tildes in a row. */
struct delimiter {
    char character;
    size_t length;
    bool starts_line;
};

struct quoting {
    struct delimiter run;  /* that the text ends in; the next character decides what it does */
    struct delimiter open; /* of the code span or fenced block that the text is in */
    bool past_first_line;  /* of that */
    bool holds_markup;     /* the caller found markup in it, which may run over several lines */
    bool line_has_words;
    size_t indent; /* of this line, in columns */
};

enum quoted {
    QUOTED_NO,
    QUOTED_IF_CLOSED, /* a backtick came earlier, which may be a stray one */
    QUOTED_YES,
};

void quoting_add(struct quoting *quoting, char character);

/* Whether markup that comes next, and starts with this character, is in code. */
enum quoted quoting_in_code(const struct quoting *quoting, char next);

/* Whether it would start a line of an indented block or a block quote. */
bool quoting_in_indent(const struct quoting *quoting);
