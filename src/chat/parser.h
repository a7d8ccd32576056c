/* Sorts a reply into reasoning, text and tool calls as it streams. However the reply is cut up, the parts are
 * the same. Parts are only ever added, and the last only ever grows, so what has been sent need never be
 * taken back. */
#pragma once

#include "chat/syntax.h"

enum part_kind { PART_REASONING, PART_TEXT, PART_CALL };

enum part_state {
    PART_OPEN,
    PART_DONE,
    PART_CUT,    /* a call that a limit ended */
    PART_BROKEN, /* a call that made no sense after its name; a text part has its words */
};

struct part {
    enum part_kind kind;
    enum part_state state;
    struct string name; /* of the tool */
    struct string text; /* of a call, its arguments as a JSON object */
};

enum parser_state { PARSE_START, PARSE_HEADER, PARSE_REASONING, PARSE_TEXT, PARSE_CALL, PARSE_AFTER_CALL };

/* Fill in the first three members, and PARSE_REASONING if the prompt has opened that. */
struct parser {
    const struct syntax *syntax; /* NULL: all is text */
    const json_object *tools;    /* NULL: nothing is a call */
    bool one_call;
    enum parser_state state;
    /* They end the answer's text, and mean nothing in reasoning, calls or dictated words. None is empty. */
    const char *const *stops;
    size_t stop_count;

    struct ARRAY_OF(struct part) parts;
    size_t calls;        /* that are done */
    bool satisfied;      /* it has its one call, and ignores the rest */
    const char *stopped; /* the stop string that ended it, after which it ignores the rest; or NULL */

    struct string input;
    size_t at, call_start;
    bool after_markup;
    size_t dictated; /* bytes of the input that are the prompt's */

    /* Words that no part has yet: white space, and from `stop_start` on, what may become a stop. */
    struct string held;
    size_t stop_start;

    /* Of the call that is being read. Its arguments may come before the name that opens its part. */
    struct bookmarks bookmarks;
    struct string arguments;
};

bool parser_add(struct parser *parser, const char *bytes, size_t length, sl_error *error);

/* Closes every part. A reply is `cut` unless the model itself ended it. */
bool parser_finish(struct parser *parser, bool cut, sl_error *error);

void parser_free(struct parser *parser);
