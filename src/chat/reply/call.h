/* Reads a tool call in any family's form: a JSON object, a name and arguments, or XML-like tags. Models
 * borrow each other's forms, so every form is accepted after any opener. */
#pragma once

#include "chat/reply/partial_json.h"
#include "chat/tool_format.h"

enum call_place {
    CALL_NONE,
    CALL_MARKED,    /* at an opener, or in a list after one */
    CALL_UNMARKED,  /* with no opener; it may be a plain answer, so no slips are forgiven */
    CALL_ADDRESSED, /* after a header that named the tool; pass that name to call_set_name first */
};

/* Whether an opener comes next, or a tag that needs no opener. */
bool call_starts(struct partial_reader *r, const struct tool_format *format);

/* Sets the reader's `name`, and looks up its `tool`. */
void call_set_name(struct partial_reader *r, struct text_span name);

/* Reads the openers and one call, and writes the call's arguments to r->out, which must not be NULL. */
void call_read(struct partial_reader *r, const struct tool_format *format, enum call_place place);

/* Reads the marks after a call. Returns the place of a call that may follow, or CALL_NONE. */
enum call_place call_read_end(struct partial_reader *r, const struct tool_format *format);
