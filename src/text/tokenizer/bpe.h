/* Byte-pair encoding of one word: start from its characters, then keep joining the best pair of neighbours,
 * the leftmost among equals. Pairs rank by a list of merges or, as in SentencePiece, by the score of the
 * token that they make. No word ever becomes a control token, other than the unknown one. */
#pragma once

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/vocab.h"

struct merge {
    sl_token left, right, result;
};

struct bpe {
    const struct vocab *vocab;
    struct ARRAY_OF(struct merge) merges; /* best first */
    struct slots index;
    float *scores; /* one a token, instead of merges */
    sl_token unknown;
    bool fuse_unknown;  /* a run of unknown characters is one token */
    bool byte_fallback; /* an unknown character becomes tokens like <0xE2> */
    bool ignore_merges; /* a word that is a token stays whole */
    sl_token characters[BYTE_LEVEL_CODES], bytes[256];
    uint8_t neighbours[256][256 / 8]; /* whether some token has one byte after the other */
};

/* Makes room for at most `count` merges. They are added once the vocabulary's flags are final. */
bool bpe_reserve_merges(struct bpe *bpe, size_t count, sl_error *error);

/* `pair` holds the two spellings end to end; the second starts at `middle`. */
bool bpe_add_merge(struct bpe *bpe, struct slice pair, size_t middle, sl_error *error);

/* The same for two spellings with a space between them, which this takes out of the line. */
bool bpe_add_merge_line(struct bpe *bpe, char *line, size_t length, sl_error *error);

/* Readies bpe_encode. */
void bpe_finish(struct bpe *bpe);

void bpe_free(struct bpe *bpe);
uint64_t bpe_bytes(const struct bpe *bpe);

/* Starts zeroed. */
struct bpe_scratch {
    struct ARRAY_OF(struct symbol) symbols;
    struct ARRAY_OF(uint64_t) queue;
    struct string pair;
};

bool bpe_encode(const struct bpe *bpe, struct bpe_scratch *scratch, struct slice word, struct tokens *out,
                sl_error *error);
void bpe_scratch_free(struct bpe_scratch *scratch);
