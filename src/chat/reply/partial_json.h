/* Reads a tool call's arguments while they are still being generated, and writes them out as strict JSON. One
 * lenient grammar covers JSON, Python's literals and Gemma's notation.
 *
 * The text may break off anywhere. The reader then stops with PARTIAL_NEED_MORE, and is run again from the
 * call's start when more has come. It writes only what no continuation can change, so each run's output
 * extends the last. Bookmarks let a run jump over what earlier runs read, which keeps the work linear. Once
 * the status is not PARTIAL_OK, the reader neither moves nor writes, so callers need not check each step. */
#pragma once

#include "base/json/write.h"

enum partial_status { PARTIAL_OK, PARTIAL_NEED_MORE, PARTIAL_INVALID };

enum value_notation {
    NOTATION_JSON,
    NOTATION_PYTHON, /* a string may hold its own quote, unescaped */
    NOTATION_GEMMA,  /* a string may lack either of its quotes */
};

enum { PARTIAL_DEPTH_LIMIT = 64 };

/* A call needs a bookmark for each level of nesting, and one for a string in the deepest. */
enum { PARTIAL_BOOKMARKS = PARTIAL_DEPTH_LIMIT + 2 };

/* How many bytes an earlier run read and wrote in the loop that began at offset `start` of the text. */
struct partial_bookmark {
    size_t start, read, written;
};

struct partial_reader {
    const char *at, *end;
    bool is_final; /* no more text will come */
    enum partial_status status;
    struct json_writer *out; /* or NULL */
    unsigned depth;
    enum value_notation notation;
    const char *const *closers; /* the marks that end a call, and with it any brackets that were left open */

    const json_object *tools;
    struct text_span name;   /* the name in the call, once it is known */
    const json_object *tool; /* the tool of that name, or NULL */
    unsigned *searches_left; /* how many more times the whole rest of the text may be searched */

    struct partial_bookmark *bookmarks; /* [PARTIAL_BOOKMARKS], zeroed before a call's first run; or NULL */
    const char *origin;                 /* the start of the text, for their offsets */
    size_t skipped_input;               /* bytes of text that this run jumped over */
    size_t skipped_output;              /* bytes of JSON that it jumped over, which `out` lacks */
};

struct partial_loop {
    struct partial_bookmark *bookmark; /* or NULL */
    const char *start;
    size_t written; /* bytes of JSON before the loop */
};

/* Begins a loop, and jumps to where the last run saved it. Loops inside it need a higher level. */
struct partial_loop partial_resume(struct partial_reader *r, unsigned level);

/* Moves the loop's bookmark here. No continuation of the text may change what the loop has done so far. */
void partial_save(const struct partial_reader *r, struct partial_loop loop);

void partial_fail(struct partial_reader *r);

/* Stops the reader if it is at the end of the text. That is a failure if the text is final. */
void partial_need_text(struct partial_reader *r);

void partial_emit(struct partial_reader *r, const char *json);
void partial_skip_space(struct partial_reader *r);

/* Whether `text` comes next; NULL never does. If the input ends within it, the reader stops for more.
 * partial_accept also moves past it, and partial_expect fails without it. */
bool partial_sees(struct partial_reader *r, const char *text);
bool partial_accept(struct partial_reader *r, const char *text);
void partial_expect(struct partial_reader *r, const char *text);

/* These return the first text of a list that comes next, or NULL. The list ends with NULL, or is NULL. */
const char *partial_sees_any(struct partial_reader *r, const char *const *texts);
const char *partial_accept_any(struct partial_reader *r, const char *const *texts);

/* Ends a lookahead by the copy `ahead`, and returns `found` unless the copy stopped. If the copy needs more
 * text, so does `r`. */
bool partial_confirm(struct partial_reader *r, const struct partial_reader *ahead, bool found);

static inline bool partial_ended(const struct partial_reader *r)
{
    return r->is_final && r->at == r->end;
}

/* Reads up to the first of the characters in `delimiters`. Fails if the word is empty. */
struct text_span partial_word(struct partial_reader *r, const char *delimiters);

void partial_value(struct partial_reader *r);

/* Reads the rest of an object, after its opening bracket. */
void partial_members(struct partial_reader *r, const char *close);

/* Converts a complete text, and returns whether it is exactly one value. The caller always frees *json. */
bool partial_convert(struct text_span text, struct json_writer *json);

/* Finishes the arguments of a call that broke off after they began to stream. A stream cannot take a call
 * back, and a tool must not run on half a value. So this completes the JSON and repeats every argument as
 * null: parsers keep the last member of a name. `arguments` is a reader's output, without any last brace. */
bool partial_cancel_arguments(struct string *arguments, sl_error *error);
