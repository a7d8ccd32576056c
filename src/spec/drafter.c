#include "spec/drafter.h"

#include <math.h>

enum { CANDIDATES = 6 };

/* The features of one candidate, made from its log odds against all the others. */
static struct draft_features features_of(const struct scored_token *candidates, uint32_t count,
                                         uint32_t which, float confidence)
{
    double others = 1e-6;
    for (uint32_t i = 0; i < count; i++)
        if (i != which)
            others += exp(fmin(candidates[i].score - candidates[which].score, 30));
    double log_odds = -log(others);
    if (which == 0 && !isnan(confidence))
        log_odds = (log_odds + confidence) / 2;
    return (struct draft_features){
        .rank = (uint8_t)MIN(which, RANK_LATER),
        .level = (uint8_t)fmin(fmax(log_odds / 2 + FEATURE_LEVELS / 2.0, 0), FEATURE_LEVELS - 1),
        .log_odds = (float)(0.75 * fmin(fmax(log_odds, -8), 4))};
}

void draft_expand(struct draft_logits next, const struct draft_request *request, struct draft *draft,
                  node_id id)
{
    struct scored_token candidates[CANDIDATES];
    uint32_t count =
        request->rank(request->context, draft, id, next.logits, next.vocab_size, candidates, CANDIDATES);
    while (count && next.logits[candidates[count - 1].token] == NO_LOGIT)
        count--;
    /* First mark the children that the n-gram drafter made. Those among the candidates are marked again
     * below. */
    for (node_id child = draft->nodes[id].first_child; child != NO_NODE;
         child = draft->nodes[child].next_sibling)
        draft_offer(draft, id, draft->nodes[child].token, ORIGIN_MODEL,
                    (struct draft_features){.rank = RANK_UNNAMED, .log_odds = -2});
    for (uint32_t i = 0; i < count; i++)
        draft_offer(draft, id, candidates[i].token, ORIGIN_MODEL,
                    features_of(candidates, count, i, next.confidence));
}
