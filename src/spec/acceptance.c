#include "spec/acceptance.h"

#include "base/arith.h"

#include <math.h>

/* A weight's variance sets how far one surprise moves it. These are fitted to SmolLM2-135M drafting for the
 * 360M. The floor lets a weight follow a change of subject. */
static const float TRUST_VARIANCE = 0.15F, RANK_VARIANCE = 0.3F, LEVEL_VARIANCE = 0.15F, SHARED_VARIANCE = 1;
static const float LEAST_VARIANCE = 0.01F;

/* The initial log odds for a token that both drafters offer. They seldom offer the same wrong one. */
static const float AGREEMENT = 2;

enum { TERM_LIMIT = (2 + WEIGHTS_PER_LEVEL) * ORIGINS + 1 };

struct logistic_term {
    const struct logistic_weight *weight;
    float factor;
};

void acceptance_init(struct acceptance_model *model)
{
    for (size_t rank = 0; rank < RANKS; rank++) {
        model->shared[rank] = (struct logistic_weight){rank == RANK_UNNAMED ? 0 : AGREEMENT, SHARED_VARIANCE};
        for (size_t origin = 0; origin < ORIGINS; origin++) {
            model->trust[origin] = (struct logistic_weight){1, TRUST_VARIANCE};
            model->by_rank[origin][rank] = (struct logistic_weight){0, RANK_VARIANCE};
            for (size_t i = 0; i < COUNT_OF(model->by_level[origin][rank]); i++)
                model->by_level[origin][rank][i] = (struct logistic_weight){0, LEVEL_VARIANCE};
        }
    }
}

static size_t list_terms(const struct acceptance_model *model, const struct draft_features *by_origin,
                         struct logistic_term *terms)
{
    size_t count = 0;
    for (size_t origin = 0; origin < ORIGINS; origin++) {
        struct draft_features features = by_origin[origin];
        if (!features.given)
            continue;
        terms[count++] = (struct logistic_term){&model->trust[origin], features.log_odds};
        terms[count++] = (struct logistic_term){&model->by_rank[origin][features.rank], 1};
        for (size_t i = 0; i < WEIGHTS_PER_LEVEL; i++)
            terms[count++] =
                (struct logistic_term){&model->by_level[origin][features.rank][features.level + i], 1};
    }
    if (by_origin[ORIGIN_NGRAM].given && by_origin[ORIGIN_MODEL].given)
        terms[count++] = (struct logistic_term){&model->shared[by_origin[ORIGIN_MODEL].rank], 1};
    return count;
}

static float variance_of(struct logistic_term term)
{
    return term.weight->variance * term.factor * term.factor;
}

double acceptance_probability(const struct acceptance_model *model,
                              const struct draft_features by_origin[ORIGINS])
{
    struct logistic_term terms[TERM_LIMIT];
    double log_odds = 0, variance = 0;
    for (size_t i = list_terms(model, by_origin, terms); i--;) {
        log_odds += terms[i].weight->value * terms[i].factor;
        variance += variance_of(terms[i]);
    }
    /* Average over the weights' uncertainty, so that the first drafts are not the boldest. */
    return 1 / (1 + exp(-log_odds / sqrt(1 + M_PI / 8 * variance)));
}

/* A step of an extended Kalman filter that keeps only the diagonal. */
void acceptance_learn(struct acceptance_model *model, const struct draft_features by_origin[ORIGINS],
                      bool accepted)
{
    struct logistic_term terms[TERM_LIMIT];
    size_t count = list_terms(model, by_origin, terms);
    float expected = (float)acceptance_probability(model, by_origin);
    float slope = expected * (1 - expected), damping = 1;
    for (size_t i = 0; i < count; i++)
        damping += slope * variance_of(terms[i]);
    for (size_t i = 0; i < count; i++) {
        struct logistic_weight *weight = (struct logistic_weight *)terms[i].weight;
        float explained = slope * variance_of(terms[i]) / damping;
        weight->value += weight->variance * terms[i].factor / damping * ((float)accepted - expected);
        weight->variance = fmaxf(weight->variance * (1 - explained), LEAST_VARIANCE);
    }
}
