#include "spec/tree.h"

#include <stdlib.h>

void draft_begin(struct draft *draft, const sl_token *text, size_t length, uint32_t depth_limit)
{
    draft->text = text;
    draft->length = length;
    draft->depth_limit = MIN(depth_limit, DRAFT_DEPTH_LIMIT);
    draft->count = draft->ranked_count = 1;
    draft->nodes[ROOT] =
        (struct draft_node){text[length - 1], NO_NODE, NO_NODE, NO_NODE, .likelihood = 1, .chance = 1};
    draft->ranking[0] = (struct ranked){1, ROOT};
}

node_id draft_child(const struct draft *draft, node_id parent, sl_token token)
{
    node_id child = draft->nodes[parent].first_child;
    while (child != NO_NODE && draft->nodes[child].token != token)
        child = draft->nodes[child].next_sibling;
    return child;
}

node_id draft_offer(struct draft *draft, node_id parent, sl_token token, enum origin origin,
                    struct draft_features features)
{
    struct draft_node *above = &draft->nodes[parent];
    node_id id = draft_child(draft, parent, token);
    if (id == NO_NODE) {
        if (draft->count == DRAFT_NODE_LIMIT || above->depth == draft->depth_limit)
            return NO_NODE;
        id = (node_id)draft->count++;
        draft->nodes[id] = (struct draft_node){
            token, parent, NO_NODE, above->first_child, (uint16_t)(above->depth + 1), .row = -1};
        above->first_child = id;
    }
    features.given = true;
    draft->nodes[id].by_origin[origin] = features;
    return id;
}

void draft_path(const struct draft *draft, node_id id, sl_token *path)
{
    for (; id != ROOT; id = draft->nodes[id].parent)
        path[draft->nodes[id].depth - 1] = draft->nodes[id].token;
}

/* When the regression prefers a drafting model's later choice to its first, and has no other reason, that is
 * noise. Then the two count as a tie. */
static void keep_model_order(struct draft_node *guesses, const struct draft_node *parent)
{
    struct draft_node *first = NULL;
    for (node_id id = parent->first_child; id != NO_NODE; id = guesses[id].next_sibling)
        if (guesses[id].by_origin[ORIGIN_MODEL].given &&
            guesses[id].by_origin[ORIGIN_MODEL].rank == RANK_FIRST)
            first = &guesses[id];
    for (node_id id = parent->first_child; first && id != NO_NODE; id = guesses[id].next_sibling)
        if (!guesses[id].by_origin[ORIGIN_NGRAM].given && guesses[id].likelihood > first->likelihood)
            first->likelihood = guesses[id].likelihood = (first->likelihood + guesses[id].likelihood) / 2;
}

static void weigh_children(struct draft *draft, const struct draft_node *parent,
                           const struct acceptance_model *acceptance_model, bool chain)
{
    struct draft_node *guesses = draft->nodes, *best = NULL;
    for (node_id id = parent->first_child; id != NO_NODE; id = guesses[id].next_sibling)
        guesses[id].likelihood = acceptance_probability(acceptance_model, guesses[id].by_origin);
    keep_model_order(guesses, parent);
    double total = 0;
    /* The earliest offer comes last, and wins a tie. */
    for (node_id id = parent->first_child; id != NO_NODE; id = guesses[id].next_sibling) {
        total += guesses[id].likelihood;
        if (!best || guesses[id].likelihood >= best->likelihood)
            best = &guesses[id];
    }
    /* At most one of them is right. */
    for (node_id id = parent->first_child; id != NO_NODE; id = guesses[id].next_sibling) {
        guesses[id].likelihood /= MAX(total, 1);
        guesses[id].chance = chain && &guesses[id] != best ? 0 : parent->chance * guesses[id].likelihood;
    }
}

static int better_first(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    return a->chance != b->chance ? (a->chance < b->chance) - (a->chance > b->chance) : a->id - b->id;
}

void draft_rank(struct draft *draft, const struct acceptance_model *acceptance_model, bool chain)
{
    draft->ranked_count = 0;
    for (uint32_t id = ROOT; id < draft->count; id++) {
        weigh_children(draft, &draft->nodes[id], acceptance_model, chain);
        if (draft->nodes[id].chance > 0)
            draft->ranking[draft->ranked_count++] = (struct ranked){draft->nodes[id].chance, (node_id)id};
    }
    qsort(draft->ranking, draft->ranked_count, sizeof *draft->ranking, better_first);
}

void draft_rows(struct draft *draft, uint32_t size, struct sequence *sequence, struct row *rows)
{
    node_id waiting[DRAFT_SIZE_LIMIT + 1] = {ROOT};
    for (int16_t row = 0, count = 1; count; row++) {
        node_id id = waiting[--count];
        struct draft_node *node = &draft->nodes[id];
        node->row = row;
        rows[row] = (struct row){sequence, node->token,
                                 id == ROOT ? COMMITTED : draft->nodes[node->parent].row, true};
        for (uint32_t i = size; i; i--)
            if (draft->nodes[draft->ranking[i].id].parent == id)
                waiting[count++] = draft->ranking[i].id;
    }
}
