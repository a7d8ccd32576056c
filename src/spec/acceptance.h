/* How likely a guess is to be right, given that its parent is.
 *
 * A drafter's own confidence is only a start: drafters are too sure of themselves in ways that depend on the
 * model, the text and the sampling. So it goes through a logistic regression that learns from every guess
 * whose fate becomes known, verified or not. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum origin { ORIGIN_NGRAM, ORIGIN_MODEL, ORIGINS };

/* RANK_UNNAMED: the drafter made its choices here, and this was none of them. */
enum rank { RANK_FIRST, RANK_SECOND, RANK_LATER, RANK_UNNAMED, RANKS };

/* A level shares some of its weights with its neighbours, so a few guesses teach the whole range. */
enum { FEATURE_LEVELS = 12, WEIGHTS_A_LEVEL = 3 };

/* What one drafter thinks of a guess. */
struct draft_features {
    bool given;
    uint8_t rank;
    uint8_t level; /* guesses of one origin, rank and level are taken to fare alike */
    float log_odds;
};

struct weight {
    float value, variance;
};

struct acceptance_model {
    struct weight trust[ORIGINS]; /* scales the drafter's own odds */
    struct weight by_rank[ORIGINS][RANKS];
    struct weight by_level[ORIGINS][RANKS][FEATURE_LEVELS + WEIGHTS_A_LEVEL - 1];
    struct weight shared[RANKS]; /* of a lookup's guess that the model has ranked too */
};

void acceptance_init(struct acceptance_model *acceptance_model);
double acceptance_probability(const struct acceptance_model *acceptance_model,
                              const struct draft_features by_origin[ORIGINS]);
void acceptance_learn(struct acceptance_model *acceptance_model,
                      const struct draft_features by_origin[ORIGINS], bool right);
