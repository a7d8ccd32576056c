/* Reads what a model writes for a tool call, and writes its arguments out as JSON. One lenient grammar covers
 * JSON, Python's literals and Gemma's.
 *
 * The text may break off anywhere. The scanner then stops short, and is run again from the start when there
 * is more. It writes only what no continuation can change, so each run's output starts with the last one's.
 * Bookmarks let it jump over most of what it has read. Once it has stopped, every function here does nothing.
 */
#pragma once

#include "base/json/json.h"
#include "base/json/scan.h"
#include "base/json/write.h"

enum scan_state { SCAN_OK, SCAN_SHORT, SCAN_BAD };

enum notation {
    NOTATION_JSON,
    NOTATION_PYTHON, /* a string may hold its own quote, unescaped */
    NOTATION_GEMMA,  /* a string may lack either of its quotes */
};

enum { SCAN_DEPTH_LIMIT = 64 };

/* How far an earlier run got in the loop that began at `start`: the bytes that it passed, and wrote. */
struct bookmark {
    size_t start, passed, written;
};

/* One for each level of nesting, and one for a string in the deepest. Zeroed before a call's first run. */
struct bookmarks {
    struct bookmark levels[SCAN_DEPTH_LIMIT + 2];
};

struct scanner {
    const char *at, *end;
    bool whole; /* no more text will come */
    enum scan_state state;
    struct json_writer *out; /* or NULL */
    unsigned depth;
    enum notation notation;
    const char *const *closers; /* the tags that end a call, and with it any brackets that were left open */

    const json_object *tools;
    struct text_span name;   /* that the call gives, once it is known */
    const json_object *tool; /* of that name, or NULL */
    unsigned *searches;      /* how many more times a reader may look through all the rest of the text */

    struct bookmarks *bookmarks; /* or NULL */
    const char *origin;          /* that they count from */
    size_t skipped;              /* bytes of output that were jumped over, and that `out` lacks */
    size_t jumped;               /* bytes of the text that were */
};

struct scan_loop {
    struct bookmark *bookmark; /* or NULL */
    const char *start;
    size_t written; /* before it */
};

/* Begins a loop, and jumps to where the last run marked it. Loops inside it need a higher level. */
struct scan_loop scan_resume(struct scanner *s, unsigned level);

/* Says that no continuation can change what the loop has done so far. */
void scan_mark(const struct scanner *s, struct scan_loop loop);

void scan_fail(struct scanner *s);

/* For the end of the text, where more is needed. */
void scan_run_out(struct scanner *s);

void scan_emit(struct scanner *s, const char *json);
void scan_space(struct scanner *s);

/* Whether this text, which may be NULL, comes next. The second also passes it, and the third fails without
 * it. */
bool scan_sees(struct scanner *s, const char *text);
bool scan_accept(struct scanner *s, const char *text);
void scan_expect(struct scanner *s, const char *text);

/* The same for any text of a list that ends with NULL. The list itself may be NULL. */
bool scan_sees_any(struct scanner *s, const char *const *texts);
bool scan_accept_any(struct scanner *s, const char *const *texts);

/* Ends a look ahead by a copy. If that stopped short, so does `s`, and nothing was `found`. */
bool scan_looked(struct scanner *s, const struct scanner *ahead, bool found);

static inline bool scan_ended(const struct scanner *s)
{
    return s->whole && s->at == s->end;
}

/* Passes all up to one of these characters. It must not be empty. */
struct text_span scan_word(struct scanner *s, const char *stops);

void scan_value(struct scanner *s);

/* An object whose opening has been passed. */
void scan_members(struct scanner *s, const char *close);

/* Whether a whole text is one value. If so, *json has it. The caller frees that either way. */
bool scan_text(struct text_span text, struct json_writer *json);

bool span_is(struct text_span span, const char *text);
