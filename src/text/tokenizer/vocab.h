/* Every token's spelling, as its file gives it, and what kind of token it is. */
#pragma once

#include "text/tokenizer.h"
#include "text/tokenizer/slots.h"
#include "text/tokenizer/unicode.h"

enum { VOCAB_LIMIT = SLOTS_LIMIT };

enum {
    TOKEN_IN_MODEL = 1,  /* vocab_find knows it, and merges may use it */
    TOKEN_ADDED = 2,     /* is found in the text before that is split */
    TOKEN_CONTROL = 4,   /* literal text never becomes it */
    TOKEN_HIDDEN = 8,    /* replies do not show it */
    TOKEN_VERBATIM = 16, /* stands for its spelling, not for what that decodes to */
    TOKEN_ENDS_REPLY = 32,
};

/* An id that the file skips has no flags. */
struct vocab_entry {
    uint32_t start;
    uint16_t length;
    uint8_t flags;
};

struct vocab {
    struct string text;
    struct ARRAY_OF(struct vocab_entry) entries;
    struct slots index;
};

/* Makes `id` a token whose spelling is already in vocab->text. */
bool vocab_define(struct vocab *vocab, uint64_t id, struct text_range spelling, unsigned flags,
                  sl_error *error);

/* Readies vocab_find, once all the model's tokens are defined. */
bool vocab_index(struct vocab *vocab, sl_error *error);

/* Among the model's tokens. NO_TOKEN when there is none. */
sl_token vocab_find(const struct vocab *vocab, struct slice spelling);

static inline struct slice vocab_spelling(const struct vocab *vocab, sl_token token)
{
    struct vocab_entry entry = vocab->entries.items[token];
    return (struct slice){vocab->text.items + entry.start, entry.length};
}

/* Whether the token is in the vocabulary and has any of the flags. */
static inline bool vocab_is(const struct vocab *vocab, int64_t token, unsigned flags)
{
    return (uint64_t)token < vocab->entries.count && vocab->entries.items[token].flags & flags;
}

void vocab_free(struct vocab *vocab);
uint64_t vocab_bytes(const struct vocab *vocab);
