#include "draft/odds.h"

#include <math.h>
#include <stddef.h>

/* A weight's variance sets how far one surprise moves it. The floor lets it follow a change of subject. */
static const float FIRST_VARIANCE = 1, LEAST_VARIANCE = 0.04F;

/* Two drafters seldom name the same wrong token. */
static const float AGREEMENT = 2;

enum { WEIGHT_LIMIT = 2 * ORIGINS + 1 };

void odds_init(struct odds *odds)
{
    for (size_t rank = 0; rank < RANKS; rank++) {
        odds->shared[rank] = (struct weight){rank == RANK_UNNAMED ? 0 : AGREEMENT, FIRST_VARIANCE};
        for (size_t origin = 0; origin < ORIGINS; origin++) {
            odds->by_rank[origin][rank] = (struct weight){0, FIRST_VARIANCE};
            for (size_t level = 0; level < CUE_LEVELS; level++)
                odds->by_level[origin][rank][level] = (struct weight){0, FIRST_VARIANCE};
        }
    }
}

static size_t list_weights(const struct odds *odds, const struct cue *cues, const struct weight **weights)
{
    size_t count = 0;
    for (size_t origin = 0; origin < ORIGINS; origin++)
        if (cues[origin].given) {
            weights[count++] = &odds->by_rank[origin][cues[origin].rank];
            weights[count++] = &odds->by_level[origin][cues[origin].rank][cues[origin].level];
        }
    if (cues[ORIGIN_LOOKUP].given && cues[ORIGIN_MODEL].given)
        weights[count++] = &odds->shared[cues[ORIGIN_MODEL].rank];
    return count;
}

double odds_likelihood(const struct odds *odds, const struct cue cues[ORIGINS])
{
    const struct weight *weights[WEIGHT_LIMIT];
    double log_odds = 0, variance = 0;
    for (size_t origin = 0; origin < ORIGINS; origin++)
        log_odds += cues[origin].log_odds;
    for (size_t i = list_weights(odds, cues, weights); i--;) {
        log_odds += weights[i]->value;
        variance += weights[i]->variance;
    }
    /* Averaged over what the weights may yet turn out to be, so that the first drafts are not the boldest. */
    return 1 / (1 + exp(-log_odds / sqrt(1 + M_PI / 8 * variance)));
}

/* A step of an extended Kalman filter that keeps only the diagonal. */
void odds_learn(struct odds *odds, const struct cue cues[ORIGINS], bool right)
{
    const struct weight *weights[WEIGHT_LIMIT];
    size_t count = list_weights(odds, cues, weights);
    float expected = (float)odds_likelihood(odds, cues), slope = expected * (1 - expected), damping = 1;
    for (size_t i = 0; i < count; i++)
        damping += slope * weights[i]->variance;
    for (size_t i = 0; i < count; i++) {
        struct weight *weight = (struct weight *)weights[i];
        float gain = weight->variance / damping;
        weight->value += gain * ((float)right - expected);
        weight->variance = fmaxf(weight->variance * (1 - gain * slope), LEAST_VARIANCE);
    }
}
