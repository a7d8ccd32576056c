/* The edits that text goes through before it is split into words. */
#pragma once

#include "text/tokenizer/matcher.h"
#include "text/tokenizer/normal_form.h"

enum { EDIT_LIMIT = 16 };

enum edit_kind { EDIT_NORMAL_FORM, EDIT_PREPEND, EDIT_REPLACE, EDIT_STRIP };

struct edit {
    enum edit_kind kind;
    enum normal_form form;
    struct matcher matcher; /* what to replace */
    struct string text;     /* to prepend, or to replace with */
    bool strip_left, strip_right;
};

struct normalizer {
    struct edit edits[EDIT_LIMIT];
    size_t count;
};

/* A new last edit, for the caller to complete, or NULL. */
struct edit *normalizer_add(struct normalizer *normalizer, enum edit_kind kind, struct slice text,
                            sl_error *error);

void normalizer_free(struct normalizer *normalizer);
uint64_t normalizer_bytes(const struct normalizer *normalizer);

/* Starts zeroed. */
struct normalizer_scratch {
    struct traced_buffer buffers[2];
    struct search search;
};

/* Points *text at its normalized form, which lasts until the scratch is used again. */
bool normalizer_apply(const struct normalizer *normalizer, struct normalizer_scratch *scratch,
                      struct traced *text, sl_error *error);

void normalizer_scratch_free(struct normalizer_scratch *scratch);
