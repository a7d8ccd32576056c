#include "text/tokenizer/scores.h"

#include "base/arith.h"
#include "format/unwritable.h"

#include <stdlib.h>

struct makers {
    uint32_t count, last; /* of the merges that make one token */
};

static uint32_t count_splits(const struct vocab *vocab, struct slice spelling)
{
    uint32_t count = 0;
    for (size_t at = 1; at < spelling.length; at++)
        count += vocab_find(vocab, slice_between(spelling, 0, at)) != NO_TOKEN &&
                 vocab_find(vocab, slice_between(spelling, at, spelling.length)) != NO_TOKEN;
    return count;
}

/* Scores join any two tokens that spell a third. An added token is found before anything is joined. */
static bool check_complete(const struct vocab *vocab, const struct makers *makers, sl_error *error)
{
    for (size_t token = 0; token < vocab->entries.count; token++) {
        struct slice spelling = vocab_spelling(vocab, token);
        if (!vocab_is(vocab, token, TOKEN_ADDED) && makers[token].count != count_splits(vocab, spelling))
            return UNWRITABLE(error, "a tokenizer with byte fallback whose merges are not SentencePiece's");
    }
    return true;
}

/* Tokens whose merges are interleaved had equal scores. */
static void assign(const struct bpe *bpe, const struct makers *makers, float *scores)
{
    for (size_t rank = 0, start = 0, end = 0; rank < bpe->merges.count; rank++) {
        struct merge merge = bpe->merges.items[rank];
        if (merge.left == NO_TOKEN)
            continue;
        start = rank > end ? rank : start;
        end = MAX(end, makers[merge.result].last);
        scores[merge.result] = -(float)start;
    }
}

float *scores_from_merges(const struct bpe *bpe, sl_error *error)
{
    size_t count = bpe->vocab->entries.count;
    struct makers *makers = allocate(count, sizeof *makers, error);
    for (uint32_t rank = 0; makers && rank < bpe->merges.count; rank++) {
        struct merge merge = bpe->merges.items[rank];
        if (merge.left != NO_TOKEN)
            makers[merge.result] = (struct makers){makers[merge.result].count + 1, rank};
    }
    float *scores =
        makers && check_complete(bpe->vocab, makers, error) ? allocate(count, sizeof *scores, error) : NULL;
    if (scores)
        assign(bpe, makers, scores);
    free(makers);
    return scores;
}
