/* Finds what a tokenizer splits on or replaces: a string, the characters of a class, or a pattern. */
#pragma once

#include "base/array.h"
#include "text/marked.h"
#include "text/tokenizer/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* One of the first three is set. */
struct matcher {
    struct string text;
    bool (*is_member)(int32_t code);
    pcre2_code *pattern;
    uint64_t pattern_hash; /* of its source */
};

bool matcher_for_text(struct matcher *matcher, struct slice text, sl_error *error);

/* The pattern is in Oniguruma's syntax. */
bool matcher_for_pattern(struct matcher *matcher, struct slice pattern, sl_error *error);

/* Whether it is known to find what this pattern does. */
bool matcher_is_pattern(const struct matcher *matcher, const char *pattern);

void matcher_free(struct matcher *matcher);
uint64_t matcher_bytes(const struct matcher *matcher);

/* A walk over the matches in one text after another. It starts zeroed, and keeps its buffers between texts.
 */
struct search {
    const struct matcher *matcher;
    struct slice text;
    size_t at;
    bool after_match, failed;
    struct string copy; /* of the text, with stand-ins, when a pattern needs them */
    pcre2_match_data *match;
    pcre2_match_context *limits;
    pcre2_jit_stack *stack;
};

bool search_start(struct search *search, const struct matcher *matcher, struct slice text, sl_error *error);

/* False at the end, and when `failed`. A match may be empty. */
bool search_next(struct search *search, struct text_range *match, sl_error *error);

void search_free(struct search *search);
