/* Sorts a reply into reasoning, text and tool calls as it streams. However the reply is cut up, the parts are
 * the same. Parts are only ever added, and the last only ever grows, so what has been sent need never be
 * taken back. docs/tool-calls.md has the rules. */
#pragma once

#include "chat/reply/call.h"
#include "chat/reply/quoting.h"

enum part_kind { PART_REASONING, PART_TEXT, PART_CALL };

enum part_state {
    PART_OPEN,
    PART_DONE,
    PART_CUT, /* a call that a limit ended */
};

struct part {
    enum part_kind kind;
    enum part_state state;
    struct string name; /* of the tool */
    struct string text; /* of a call, its arguments as a JSON object */
};

enum parser_state {
    PARSE_START, /* of the reply, or of the answer after reasoning */
    PARSE_HEADER,
    PARSE_REASONING,
    PARSE_TEXT,
    PARSE_CALL,
    PARSE_AFTER_CALL,
};

/* The call that is being read. Places are offsets in the input. */
struct pending_call {
    enum call_place place;
    size_t start;
    size_t recipient, recipient_end; /* the name in its header, if it has one */
    struct bookmarks bookmarks;
    struct string arguments; /* which may come before the name that opens its part */
    bool refused;            /* it was read to its end, and became text */
};

/* The caller sets `one_call` and the stops. chat_prompt sets up the rest, and without it all is text. */
struct parser {
    const struct tool_format *format; /* NULL: all is text */
    const json_object *tools;         /* NULL: nothing is a call */
    bool one_call;
    enum parser_state state;
    /* They end the answer's text, and mean nothing in reasoning, calls or dictated words. None is empty. */
    const char *const *stops;
    size_t stop_count;

    struct ARRAY_OF(struct part) parts;
    size_t calls;        /* that are done */
    bool satisfied;      /* it has its one call, and ignores the rest */
    const char *stopped; /* the stop string that ended it, after which it ignores the rest; or NULL */
    const char *warning; /* for the client, if a faulty reply had to be mended; or NULL */

    struct string input;
    size_t dictated; /* bytes at its start that are the prompt's */
    bool continues;  /* those are the client's own words, which no part repeats */
    size_t at;
    size_t due; /* the length at which the input is worth reading again */

    const struct thinking_marks *thinking; /* of the reasoning, or NULL for the syntax's own */
    size_t close_search;                   /* the reasoning does not close before this */
    bool reasoned;                         /* it has closed */
    bool after_markup;
    bool in_broken_call; /* the text is the rest of one, whose values may quote other calls */
    struct quoting quoting;
    struct pending_call call;

    /* Words that no part has yet: white space, and from `stop_start` on, what may become a stop. */
    struct string held;
    size_t stop_start;
};

bool parser_add(struct parser *parser, const char *bytes, size_t length, sl_error *error);

/* Closes every part. A reply is `cut` unless the model itself ended it. */
bool parser_finish(struct parser *parser, bool cut, sl_error *error);

void parser_free(struct parser *parser);
