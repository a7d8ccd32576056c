/* Reads a tool call. Families differ in the marks around one far more than in what is between them, and
 * models borrow each other's forms, so every form is read after any opener. */
#pragma once

#include "chat/reply/partial_json.h"
#include "chat/tool_format.h"

enum call_place {
    CALL_MARKED,    /* at an opener, or in a list after one */
    CALL_UNMARKED,  /* it may as well be an answer, so it must be exact */
    CALL_ADDRESSED, /* after a header, which gave the scanner its name */
};

/* Whether an opener comes next, or a tag that needs none. */
bool call_starts(struct scanner *s, const struct tool_format *format);

/* Sets the scanner's `name` and `tool`. */
void call_name(struct scanner *s, struct text_span name);

/* Passes the openers and one call, and writes out its arguments. The scanner must have an `out`. */
void call_read(struct scanner *s, const struct tool_format *format, enum call_place place);

/* Passes the marks after a call. Returns whether another may follow, and then sets its place. */
bool call_pass_end(struct scanner *s, const struct tool_format *format, enum call_place *place);
