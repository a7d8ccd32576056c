/* Predicts the acceptance rate of a draft token, given that its parent is accepted.
 *
 * A drafter's own confidence is only a start: drafters are overconfident in ways that depend on the model,
 * the text and the sampling. So an online logistic regression corrects it, and learns from every draft token
 * whose outcome becomes known, verified or not. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum origin { ORIGIN_NGRAM, ORIGIN_MODEL, ORIGINS };

/* A token's place among its drafter's choices. RANK_UNNAMED is for another drafter's token that is none of
 * them. */
enum rank { RANK_FIRST, RANK_SECOND, RANK_LATER, RANK_UNNAMED, RANKS };

/* A level is a bucket of confidence. Neighbouring levels share weights, so a few tokens teach the whole
 * range. */
enum { FEATURE_LEVELS = 12, WEIGHTS_PER_LEVEL = 3 };

/* What one drafter says of a draft token. */
struct draft_features {
    bool given;
    uint8_t rank;
    uint8_t level; /* below FEATURE_LEVELS */
    float log_odds;
};

struct logistic_weight {
    float value, variance;
};

struct acceptance_model {
    struct logistic_weight trust[ORIGINS]; /* multiplies the drafter's own log odds */
    struct logistic_weight by_rank[ORIGINS][RANKS];
    struct logistic_weight by_level[ORIGINS][RANKS][FEATURE_LEVELS + WEIGHTS_PER_LEVEL - 1];
    struct logistic_weight shared[RANKS]; /* for an n-gram token that the draft model has ranked too */
};

void acceptance_init(struct acceptance_model *model);
double acceptance_probability(const struct acceptance_model *model,
                              const struct draft_features by_origin[ORIGINS]);
void acceptance_learn(struct acceptance_model *model, const struct draft_features by_origin[ORIGINS],
                      bool accepted);
