#include "spec/tree.h"

#include <stdlib.h>

void draft_begin(struct draft *draft, const sl_token *text, size_t length, uint32_t depth_limit)
{
    draft->text = text;
    draft->length = length;
    draft->depth_limit = MIN(depth_limit, DRAFT_DEPTH_LIMIT);
    draft->count = draft->ranked_count = 1;
    draft->nodes[ROOT] = (struct draft_node){.token = text[length - 1],
                                             .parent = NO_NODE,
                                             .first_child = NO_NODE,
                                             .next_sibling = NO_NODE,
                                             .likelihood = 1,
                                             .chance = 1};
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
    struct draft_node *parent_node = &draft->nodes[parent];
    node_id id = draft_child(draft, parent, token);
    if (id == NO_NODE) {
        if (draft->count == DRAFT_NODE_LIMIT || parent_node->depth == draft->depth_limit)
            return NO_NODE;
        id = (node_id)draft->count++;
        draft->nodes[id] = (struct draft_node){.token = token,
                                               .parent = parent,
                                               .first_child = NO_NODE,
                                               .next_sibling = parent_node->first_child,
                                               .depth = (uint16_t)(parent_node->depth + 1),
                                               .row = -1};
        parent_node->first_child = id;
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

/* If the regression prefers a draft model's later choice to its first, with no n-gram to support it, that is
 * noise. The two are then made a tie. */
static void keep_model_order(struct draft_node *nodes, const struct draft_node *parent)
{
    struct draft_node *first = NULL;
    for (node_id id = parent->first_child; id != NO_NODE; id = nodes[id].next_sibling)
        if (nodes[id].by_origin[ORIGIN_MODEL].given && nodes[id].by_origin[ORIGIN_MODEL].rank == RANK_FIRST)
            first = &nodes[id];
    for (node_id id = parent->first_child; first && id != NO_NODE; id = nodes[id].next_sibling)
        if (!nodes[id].by_origin[ORIGIN_NGRAM].given && nodes[id].likelihood > first->likelihood)
            first->likelihood = nodes[id].likelihood = (first->likelihood + nodes[id].likelihood) / 2;
}

static void weigh_children(struct draft *draft, const struct draft_node *parent,
                           const struct acceptance_model *acceptance, bool chain)
{
    struct draft_node *nodes = draft->nodes, *best = NULL;
    for (node_id id = parent->first_child; id != NO_NODE; id = nodes[id].next_sibling)
        nodes[id].likelihood = acceptance_probability(acceptance, nodes[id].by_origin);
    keep_model_order(nodes, parent);
    double total = 0;
    /* The earliest offer is last in the list, and wins a tie. */
    for (node_id id = parent->first_child; id != NO_NODE; id = nodes[id].next_sibling) {
        total += nodes[id].likelihood;
        if (!best || nodes[id].likelihood >= best->likelihood)
            best = &nodes[id];
    }
    /* At most one child is accepted, so their likelihoods must not sum to more than 1. */
    for (node_id id = parent->first_child; id != NO_NODE; id = nodes[id].next_sibling) {
        nodes[id].likelihood /= MAX(total, 1);
        nodes[id].chance = chain && &nodes[id] != best ? 0 : parent->chance * nodes[id].likelihood;
    }
}

static int better_first(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    if (a->chance == b->chance)
        return a->id - b->id;
    return a->chance < b->chance ? 1 : -1;
}

void draft_rank(struct draft *draft, const struct acceptance_model *acceptance, bool chain)
{
    draft->ranked_count = 0;
    for (uint32_t id = ROOT; id < draft->count; id++) {
        weigh_children(draft, &draft->nodes[id], acceptance, chain);
        if (draft->nodes[id].chance > 0)
            draft->ranking[draft->ranked_count++] = (struct ranked){draft->nodes[id].chance, (node_id)id};
    }
    qsort(draft->ranking, draft->ranked_count, sizeof *draft->ranking, better_first);
}

void draft_rows(struct draft *draft, uint32_t size, struct sequence *sequence, struct row *rows)
{
    node_id stack[DRAFT_SIZE_LIMIT + 1] = {ROOT};
    for (int16_t row = 0, count = 1; count; row++) {
        node_id id = stack[--count];
        struct draft_node *node = &draft->nodes[id];
        node->row = row;
        rows[row] = (struct row){sequence, node->token,
                                 id == ROOT ? COMMITTED : draft->nodes[node->parent].row, true};
        for (uint32_t i = size; i; i--)
            if (draft->nodes[draft->ranking[i].id].parent == id)
                stack[count++] = draft->ranking[i].id;
    }
}
