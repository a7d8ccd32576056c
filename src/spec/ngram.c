/* The longer an earlier passage matches the end of the text, the likelier it is to match one token more. Each
 * guess is cued with the length that the match would have by then, so long matches make long drafts. */
#include "spec/drafter.h"

#include <math.h>
#include <stdlib.h>

enum {
    MATCH_LIMIT = 64,
    BRANCHES = 3,
    /* A copy with an edit in it resumes soon after the place where a long match broke off. There, a match
     * counts for this much more. */
    COPYING = 8,
    RESUME_WITHIN = 24,
    RESUME_BONUS = 3,
};

struct lookup {
    struct drafter drafter;
    size_t copied_to; /* where the last long match would have gone on; 0 before any */
};

struct match {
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

/* Keeps the best for each next token, longest first. An earlier call wins a tie. */
static void consider(struct match *best, const sl_token *text, struct match match)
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

static void find_matches(const struct lookup *lookup, const struct draft *draft, struct match *best)
{
    size_t resume = lookup->copied_to;
    for (size_t next = resume; next && next < MIN(resume + RESUME_WITHIN, draft->length); next++) {
        uint32_t length = match_before(draft, next);
        if (length)
            consider(best, draft->text, (struct match){next, MIN(length + RESUME_BONUS, MATCH_LIMIT)});
    }
    for (size_t next = draft->length - 1; next && best->length < MATCH_LIMIT; next--)
        if (draft->text[next - 1] == draft->text[draft->length - 1])
            consider(best, draft->text, (struct match){next, match_before(draft, next)});
}

static struct draft_features cue_for(uint32_t length, enum rank rank)
{
    float octaves = log2f((float)MIN(length, MATCH_LIMIT));
    return (struct draft_features){.rank = rank,
                                   .level = (uint8_t)(octaves * 1.8F),
                                   .log_odds = 0.95F * octaves - (rank == RANK_FIRST ? 1.7F : 2.7F)};
}

static bool propose(struct drafter *drafter, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error)
{
    (void)ids, (void)count, (void)error;
    struct lookup *lookup = (struct lookup *)drafter;
    struct match best[BRANCHES] = {0};
    find_matches(lookup, draft, best);
    if (best->length >= COPYING)
        lookup->copied_to = best->next;

    for (enum rank rank = RANK_FIRST; rank < (enum rank)BRANCHES && best[rank].length; rank++) {
        /* A passage that runs into the end of the text repeats from there on. */
        size_t period = draft->length - best[rank].next;
        node_id id = ROOT;
        for (uint32_t i = 0; id != NO_NODE; i++)
            id = draft_offer(draft, id, draft->text[best[rank].next + i % period], ORIGIN_NGRAM,
                             cue_for(best[rank].length + i, i ? RANK_FIRST : rank));
    }
    return true;
}

static bool accept_path(struct drafter *drafter, const struct draft *draft, node_id last, sl_error *error)
{
    (void)error;
    struct lookup *lookup = (struct lookup *)drafter;
    if (lookup->copied_to && match_before(draft, lookup->copied_to) >= COPYING - RESUME_BONUS)
        lookup->copied_to = MIN(lookup->copied_to + draft->nodes[last].depth, draft->length - 1);
    return true;
}

static void begin(struct drafter *drafter, const struct draft_request *request)
{
    (void)request;
    ((struct lookup *)drafter)->copied_to = 0;
}

static void close_lookup(struct drafter *drafter)
{
    free(drafter);
}

struct drafter *ngram_open(sl_error *error)
{
    struct lookup *lookup = allocate(1, sizeof *lookup, error);
    if (lookup)
        lookup->drafter = (struct drafter){
            .begin = begin, .propose = propose, .accept = accept_path, .close = close_lookup};
    return (struct drafter *)lookup;
}
