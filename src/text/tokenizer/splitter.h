/* The pre-tokenizer: a chain of steps that cut text into the words within which tokens merge, and respell
 * them in the vocabulary's alphabet. Each word goes down the whole chain before the next is cut. */
#pragma once

#include "text/tokenizer/matcher.h"

enum { STEP_LIMIT = 24 };

enum step_kind {
    STEP_SPLIT,
    STEP_MARK_SPACES,  /* writes `text` for each space */
    STEP_PREFIX,       /* puts `text` before each word that lacks it */
    STEP_PREFIX_FIRST, /* the same, only at the start of the whole text */
    STEP_BYTE_LEVEL,
};

/* What becomes of a split's matches. */
enum behavior { SPLIT_ISOLATED, SPLIT_REMOVED, SPLIT_WITH_PREVIOUS, SPLIT_WITH_NEXT, SPLIT_CONTIGUOUS };

struct step {
    enum step_kind kind;
    struct matcher matcher;
    enum behavior behavior;
    bool invert;
    char text[5]; /* one character */
};

struct splitter {
    struct step steps[STEP_LIMIT];
    size_t count;
};

/* A new last step, for the caller to complete, or NULL. */
struct step *splitter_add(struct splitter *splitter, enum step_kind kind, const char *text, sl_error *error);

/* Adds a step that isolates the matches of a pattern. */
bool splitter_add_pattern(struct splitter *splitter, const char *pattern, sl_error *error);

bool splitter_has(const struct splitter *splitter, enum step_kind kind);
void splitter_free(struct splitter *splitter);
uint64_t splitter_bytes(const struct splitter *splitter);

struct word {
    struct slice text;
    size_t first; /* how many of its bytes were made from the first character of the whole text */
};

/* One use of a splitter. The caller sets the first three members and zeroes the rest. */
struct split_run {
    const struct splitter *splitter;
    bool (*take)(void *context, struct slice word, sl_error *error);
    void *context;
    struct search searches[STEP_LIMIT];
    struct string spellings[STEP_LIMIT];
};

/* Hands each word to `take`, in order. None is empty. */
bool split_run_feed(struct split_run *run, struct word text, sl_error *error);
void split_run_free(struct split_run *run);
