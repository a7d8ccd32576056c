/* Added tokens: spellings that are found in text before it is split, the leftmost first and the longest
 * there. This is the only place where text becomes a control token. */
#pragma once

#include "text/tokenizer.h"
#include "text/tokenizer/traced.h"

struct added_rules {
    bool control;
    bool single_word;             /* not within a longer word */
    bool strip_left, strip_right; /* takes in the white space beside it */
};

struct added_token {
    char *spelling;
    uint16_t length;
    uint16_t lead; /* of white space, which may be literal: it does not spell the token */
    sl_token token;
    struct added_rules rules;
};

struct added_set {
    struct ARRAY_OF(struct added_token) tokens;
    bool starts[256];
};

/* Whether a spelling has the shape of a template's markup, such as <think> or [INST]. */
bool added_is_markup(struct slice spelling);

bool added_insert(struct added_set *set, struct slice spelling, sl_token token, struct added_rules rules,
                  sl_error *error);

/* Readies added_next. */
void added_finish(struct added_set *set);

void added_free(struct added_set *set);
uint64_t added_bytes(const struct added_set *set);

/* A walk over a text. The caller sets the first two members and zeroes the rest. */
struct added_walk {
    const struct added_set *set;
    struct traced text;
    size_t at, done, spaces_end;
    bool finished;
};

/* The next stretch of plain text, which may be empty, and the token after it. The last stretch has NO_TOKEN.
 */
bool added_next(struct added_walk *walk, struct traced *plain, sl_token *token);
