/* Follows the Markdown of a text just far enough to know whether it is in code. That tells a call that a
 * model quotes from a call that it makes. A zeroed state is at the start of a text. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A run of backticks or tildes. */
struct markdown_delimiter {
    char character;
    size_t length;
    bool starts_line;
};

struct markdown_state {
    struct markdown_delimiter run;  /* at the end of the text; the next character decides what it does */
    struct markdown_delimiter open; /* of the current code span or fenced block */
    bool past_first_line;           /* of that code */
    bool holds_mark;                /* set by the caller: the code has a mark, so it may span several lines */
    bool line_has_text;
    size_t indent; /* of this line, in columns */
};

enum in_code {
    IN_CODE_NO,
    IN_CODE_IF_CLOSED, /* there is an open backtick, which may be a lone one */
    IN_CODE_YES,
};

void markdown_add(struct markdown_state *md, char character);

/* Whether a mark that comes next, and starts with the character `next`, is in code. */
enum in_code markdown_in_code(const struct markdown_state *md, char next);

/* Whether the next character would start a line of an indented block or a block quote. */
bool markdown_in_indent(const struct markdown_state *md);
