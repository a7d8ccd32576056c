#include "spec/tree.h"

#include <stdlib.h>

void draft_begin(struct draft *draft, const sl_token *text, size_t length, uint32_t depth_limit)
{
    draft->text = text;
    draft->length = length;
    draft->depth_limit = MIN(depth_limit, DRAFT_DEPTH_LIMIT);
    draft->count = draft->ranked_count = 1;
    draft->guesses[ROOT] =
        (struct guess){text[length - 1], NO_GUESS, NO_GUESS, NO_GUESS, .likelihood = 1, .chance = 1};
    draft->ranking[0] = (struct ranked){1, ROOT};
}

guess_id draft_child(const struct draft *draft, guess_id parent, sl_token token)
{
    guess_id child = draft->guesses[parent].first_child;
    while (child != NO_GUESS && draft->guesses[child].token != token)
        child = draft->guesses[child].next_sibling;
    return child;
}

guess_id draft_offer(struct draft *draft, guess_id parent, sl_token token, enum origin origin, struct cue cue)
{
    struct guess *above = &draft->guesses[parent];
    guess_id id = draft_child(draft, parent, token);
    if (id == NO_GUESS) {
        if (draft->count == GUESS_LIMIT || above->depth == draft->depth_limit)
            return NO_GUESS;
        id = (guess_id)draft->count++;
        draft->guesses[id] = (struct guess){
            token, parent, NO_GUESS, above->first_child, (uint16_t)(above->depth + 1), .row = -1};
        above->first_child = id;
    }
    cue.given = true;
    draft->guesses[id].cues[origin] = cue;
    return id;
}

void draft_path(const struct draft *draft, guess_id id, sl_token *path)
{
    for (; id != ROOT; id = draft->guesses[id].parent)
        path[draft->guesses[id].depth - 1] = draft->guesses[id].token;
}

/* When the regression prefers a drafting model's later choice to its first, and has no other reason, that is
 * noise. Then the two count as a tie. */
static void keep_model_order(struct guess *guesses, const struct guess *parent)
{
    struct guess *first = NULL;
    for (guess_id id = parent->first_child; id != NO_GUESS; id = guesses[id].next_sibling)
        if (guesses[id].cues[ORIGIN_MODEL].given && guesses[id].cues[ORIGIN_MODEL].rank == RANK_FIRST)
            first = &guesses[id];
    for (guess_id id = parent->first_child; first && id != NO_GUESS; id = guesses[id].next_sibling)
        if (!guesses[id].cues[ORIGIN_LOOKUP].given && guesses[id].likelihood > first->likelihood)
            first->likelihood = guesses[id].likelihood = (first->likelihood + guesses[id].likelihood) / 2;
}

static void weigh_children(struct draft *draft, const struct guess *parent, const struct odds *odds,
                           bool chain)
{
    struct guess *guesses = draft->guesses, *best = NULL;
    for (guess_id id = parent->first_child; id != NO_GUESS; id = guesses[id].next_sibling)
        guesses[id].likelihood = odds_likelihood(odds, guesses[id].cues);
    keep_model_order(guesses, parent);
    double total = 0;
    /* The earliest offer comes last, and wins a tie. */
    for (guess_id id = parent->first_child; id != NO_GUESS; id = guesses[id].next_sibling) {
        total += guesses[id].likelihood;
        if (!best || guesses[id].likelihood >= best->likelihood)
            best = &guesses[id];
    }
    /* At most one of them is right. */
    for (guess_id id = parent->first_child; id != NO_GUESS; id = guesses[id].next_sibling) {
        guesses[id].likelihood /= MAX(total, 1);
        guesses[id].chance = chain && &guesses[id] != best ? 0 : parent->chance * guesses[id].likelihood;
    }
}

static int better_first(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    return a->chance != b->chance ? (a->chance < b->chance) - (a->chance > b->chance) : a->id - b->id;
}

void draft_rank(struct draft *draft, const struct odds *odds, bool chain)
{
    draft->ranked_count = 0;
    for (uint32_t id = ROOT; id < draft->count; id++) {
        weigh_children(draft, &draft->guesses[id], odds, chain);
        if (draft->guesses[id].chance > 0)
            draft->ranking[draft->ranked_count++] = (struct ranked){draft->guesses[id].chance, (guess_id)id};
    }
    qsort(draft->ranking, draft->ranked_count, sizeof *draft->ranking, better_first);
}

void draft_rows(struct draft *draft, uint32_t size, struct sequence *sequence, struct row *rows)
{
    guess_id waiting[DRAFT_SIZE_LIMIT + 1] = {ROOT};
    for (int16_t row = 0, count = 1; count; row++) {
        guess_id id = waiting[--count];
        struct guess *guess = &draft->guesses[id];
        guess->row = row;
        rows[row] = (struct row){sequence, guess->token,
                                 id == ROOT ? COMMITTED : draft->guesses[guess->parent].row, true};
        for (uint32_t i = size; i; i--)
            if (draft->guesses[draft->ranking[i].id].parent == id)
                waiting[count++] = draft->ranking[i].id;
    }
}
