#include "spec/expand.h"

#include <math.h>

enum { OPTIONS = 6 };

/* The odds of one option against all the others. */
static struct draft_features cue_for(const struct scored_token *options, uint32_t count, uint32_t which,
                                     float confidence)
{
    double others = 1e-6;
    for (uint32_t i = 0; i < count; i++)
        others += i == which ? 0 : exp(fmin(options[i].score - options[which].score, 30));
    double log_odds = which || isnan(confidence) ? -log(others) : (confidence - log(others)) / 2;
    return (struct draft_features){
        .rank = (uint8_t)MIN(which, RANK_LATER),
        .level = (uint8_t)fmin(fmax(log_odds / 2 + FEATURE_LEVELS / 2.0, 0), FEATURE_LEVELS - 1),
        .log_odds = (float)(0.75 * fmin(fmax(log_odds, -8), 4))};
}

void draft_expand(struct draft_logits next, const struct draft_request *request, struct draft *draft,
                  node_id id)
{
    struct scored_token options[OPTIONS];
    uint32_t count =
        request->rank(request->context, draft, id, next.logits, next.vocab_size, options, OPTIONS);
    while (count && next.logits[options[count - 1].token] == NO_LOGIT)
        count--;
    for (node_id child = draft->nodes[id].first_child; child != NO_NODE;
         child = draft->nodes[child].next_sibling)
        draft_offer(draft, id, draft->nodes[child].token, ORIGIN_MODEL,
                    (struct draft_features){.rank = RANK_UNNAMED, .log_odds = -2});
    for (uint32_t i = 0; i < count; i++)
        draft_offer(draft, id, options[i].token, ORIGIN_MODEL, cue_for(options, count, i, next.confidence));
}
