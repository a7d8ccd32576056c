/* The n-gram drafter. The longer an earlier passage matches the end of the text, the likelier it is to match
 * one token more. A draft token's features hold the length that the match would have by then, so long matches
 * make long drafts. */
#include "spec/drafter.h"

#include <math.h>

enum {
    MATCH_LIMIT = 64,
    BRANCHES = 3,
    /* A copy with an edit in it resumes soon after the place where a long match broke off. A match there gets
       a bonus. */
    LONG_MATCH = 8,
    RESUME_WITHIN = 24,
    RESUME_BONUS = 3,
};

struct ngram_match {
    size_t next; /* the place in the text of the token that followed */
    uint32_t length;
};

static uint32_t match_before(const struct draft *draft, size_t next)
{
    uint32_t length = 0;
    while (length < MIN(next, MATCH_LIMIT) &&
           draft->text[next - 1 - length] == draft->text[draft->length - 1 - length])
        length++;
    return length;
}

/* Keeps the longest match for each next token in `best`, longest first. The earlier call wins a tie. */
static void consider(struct ngram_match *best, const sl_token *text, struct ngram_match match)
{
    size_t place = 0;
    while (place + 1 < BRANCHES && best[place].length && text[best[place].next] != text[match.next])
        place++;
    if (match.length <= best[place].length)
        return;
    for (; place && best[place - 1].length < match.length; place--)
        best[place] = best[place - 1];
    best[place] = match;
}

static void find_matches(const struct ngram_drafter *self, const struct draft *draft,
                         struct ngram_match *best)
{
    size_t resume = self->copied_to;
    for (size_t next = resume; next && next < MIN(resume + RESUME_WITHIN, draft->length); next++) {
        uint32_t length = match_before(draft, next);
        if (length)
            consider(best, draft->text, (struct ngram_match){next, MIN(length + RESUME_BONUS, MATCH_LIMIT)});
    }
    for (size_t next = draft->length - 1; next && best->length < MATCH_LIMIT; next--)
        if (draft->text[next - 1] == draft->text[draft->length - 1])
            consider(best, draft->text, (struct ngram_match){next, match_before(draft, next)});
}

static struct draft_features features_of(uint32_t length, enum rank rank)
{
    float octaves = log2f((float)MIN(length, MATCH_LIMIT));
    return (struct draft_features){.rank = rank,
                                   .level = (uint8_t)(octaves * 1.8F),
                                   .log_odds = 0.95F * octaves - (rank == RANK_FIRST ? 1.7F : 2.7F)};
}

void ngram_propose(struct ngram_drafter *self, struct draft *draft)
{
    struct ngram_match best[BRANCHES] = {0};
    find_matches(self, draft, best);
    if (best->length >= LONG_MATCH)
        self->copied_to = best->next;

    for (enum rank rank = RANK_FIRST; rank < (enum rank)BRANCHES && best[rank].length; rank++) {
        /* A passage that runs into the end of the text repeats from there on. */
        size_t period = draft->length - best[rank].next;
        node_id id = ROOT;
        for (uint32_t i = 0; id != NO_NODE; i++)
            id = draft_offer(draft, id, draft->text[best[rank].next + i % period], ORIGIN_NGRAM,
                             features_of(best[rank].length + i, i ? RANK_FIRST : rank));
    }
}

void ngram_accept(struct ngram_drafter *self, const struct draft *draft, node_id last)
{
    if (self->copied_to && match_before(draft, self->copied_to) >= LONG_MATCH - RESUME_BONUS)
        self->copied_to = MIN(self->copied_to + draft->nodes[last].depth, draft->length - 1);
}
