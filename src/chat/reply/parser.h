/* The reply parser, which sorts a model's text into reasoning, answer and tool calls as it streams, and finds
 * stop strings. The parts do not depend on how the text is split into pieces. Parts are only appended, and
 * only the last one grows, so nothing that a client has been sent is ever taken back.
 * docs/reference/tool-calls.md has the rules. A parser belongs to one thread at a time. */
#pragma once

#include "chat/reply/call.h"
#include "chat/reply/markdown.h"

enum part_kind { PART_REASONING, PART_TEXT, PART_CALL };

enum part_state {
    PART_OPEN,
    PART_DONE,
    PART_CUT, /* a call that a limit ended */
};

struct reply_part {
    enum part_kind kind;
    enum part_state state;
    struct string name; /* for a call, the tool's name */
    struct string text; /* for a call, its arguments as a JSON object */
};

enum parser_state {
    PARSE_START, /* of the reply, or of the answer after reasoning */
    PARSE_HEADER,
    PARSE_REASONING,
    PARSE_TEXT,
    PARSE_CALL,
    PARSE_AFTER_CALL,
};

/* The call that is being read. Positions are offsets in the parser's input. */
struct pending_call {
    enum call_place place;
    size_t start;
    struct text_range recipient; /* the name in its header, for CALL_ADDRESSED */
    struct partial_bookmark bookmarks[PARTIAL_BOOKMARKS];
    struct string arguments; /* kept here, since a model may write them before the name */
    bool rejected;           /* it was read to its end, and became text */
};

/* The caller sets `one_call` and the stops, and chat_prompt the rest. A zeroed parser takes all as text. */
struct reply_parser {
    const struct tool_format *format; /* NULL: everything is text */
    const json_object *tools;         /* NULL: nothing is a call */
    bool one_call;                    /* the reply ends at its first call */
    enum parser_state state;
    /* Stop strings, none empty. They apply to the answer, and not to reasoning, calls or the prefix. */
    const char *const *stops;
    size_t stop_count;

    /* Results. After `call_limit_hit` or `stopped` is set, further input is ignored. */
    struct ARRAY_OF(struct reply_part) parts;
    size_t calls;        /* the number of finished calls */
    bool call_limit_hit; /* `one_call` is set, and that call is finished */
    const char *stopped; /* the stop string that ended the reply, or NULL */
    const char *warning; /* for the client, if a faulty reply had to be repaired; or NULL */

    struct string input;
    size_t prefix_length; /* bytes at the start of the input that came from the prompt */
    bool hides_prefix;    /* the client wrote those bytes, so no part repeats them */
    size_t at;            /* the input before this offset is parsed */
    size_t retry_length;  /* parsing waits until the input is this long */

    const struct thinking_marks *thinking; /* the marks in use; the format's own if left NULL */
    size_t close_search;                   /* the reasoning does not close before this offset */
    bool reasoning_closed;
    bool after_mark;     /* only newlines have followed the last mark, and they are dropped */
    bool in_broken_call; /* the text is the rest of an unreadable call, whose values may quote other calls */
    struct markdown_state markdown;
    struct pending_call call;

    /* Text that is in no part yet: white space, and from `stop_start` on, what may become a stop string. */
    struct string held;
    size_t stop_start;
};

bool parser_add(struct reply_parser *parser, const char *bytes, size_t length, sl_error *error);

/* Parses what is left and closes every part. A reply is `cut` unless the model itself ended it. */
bool parser_finish(struct reply_parser *parser, bool cut, sl_error *error);

void parser_free(struct reply_parser *parser);
