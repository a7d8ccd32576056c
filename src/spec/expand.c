#include "spec/expand.h"

#include <math.h>

enum { OPTIONS = 6 };

/* The odds of one option against all the others. */
static struct cue cue_for(const struct option *options, uint32_t count, uint32_t which, float confidence)
{
    double others = 1e-6;
    for (uint32_t i = 0; i < count; i++)
        others += i == which ? 0 : exp(fmin(options[i].score - options[which].score, 30));
    double log_odds = which || isnan(confidence) ? -log(others) : (confidence - log(others)) / 2;
    return (struct cue){.rank = (uint8_t)MIN(which, RANK_LATER),
                        .level = (uint8_t)fmin(fmax(log_odds / 2 + CUE_LEVELS / 2.0, 0), CUE_LEVELS - 1),
                        .log_odds = (float)(0.75 * fmin(fmax(log_odds, -8), 4))};
}

void opinion_offer(struct opinion opinion, const struct client *client, struct draft *draft, guess_id id)
{
    struct option options[OPTIONS];
    uint32_t count =
        client->rank(client->context, draft, id, opinion.logits, opinion.vocabulary, options, OPTIONS);
    while (count && opinion.logits[options[count - 1].token] == NO_LOGIT)
        count--;
    for (guess_id child = draft->guesses[id].first_child; child != NO_GUESS;
         child = draft->guesses[child].next_sibling)
        draft_offer(draft, id, draft->guesses[child].token, ORIGIN_MODEL,
                    (struct cue){.rank = RANK_UNNAMED, .log_odds = -2});
    for (uint32_t i = 0; i < count; i++)
        draft_offer(draft, id, options[i].token, ORIGIN_MODEL,
                    cue_for(options, count, i, opinion.confidence));
}
