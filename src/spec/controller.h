/* The controller of speculative decoding. Each round it decides how many steps the drafters take and how many
 * of their guesses the target verifies: whatever gives the most tokens a second, which may be none. It runs
 * no pass of the target itself. Only the engine's thread uses it. */
#pragma once

#include "spec/drafter.h"
#include "spec/options.h"
#include "spec/stats.h"

/* What the cost model expects, before any pass has been timed. */
struct spec_prior {
    struct latency_prior target, drafter;
    double crowding; /* the share of the target's reads that are due to the drafter's memory */
    double load_seconds;
    /* Only for a trained head: its first step in a round, and the seconds to read a token of the text. */
    struct latency_prior first_step;
    uint32_t first_step_rows;
    double token_seconds;
};

struct spec_controller {
    /* Set by the caller. */
    struct spec_options settings;
    struct drafter *model; /* may be NULL */
    double (*clock)(void);
    struct spec_stats *spec_stats; /* which all requests share */

    /* Of the request. */
    struct spec_prior prior;
    struct acceptance *acceptance;
    struct ngram_drafter ngram;
    uint32_t size_limit;
    double past_tokens, past_seconds; /* decaying sums of what rounds were expected to give and take */

    /* Of the round. */
    uint32_t batch; /* requests in the pass, each assumed to draft as many rows; the caller may set it */
    struct draft draft;
    struct pass_costs *costs;
    uint32_t size, steps;
    double step_seconds;
    double first_step_seconds, token_seconds; /* expected of the drafter's first step, and for catching up */
    double target_seconds[CURVE_ROW_LIMIT + 1], drafter_seconds[CURVE_ROW_LIMIT + 1];
};

/* The request must last until spec_end. */
void spec_begin(struct spec_controller *spec, const struct draft_request *request, struct spec_prior prior,
                bool sampled);
void spec_end(struct spec_controller *spec);

/* Sets `draft` and `size`. The reply has `generated` tokens, and room for `remaining` more, at least one. */
bool spec_propose(struct spec_controller *spec, const struct tokens *text, size_t generated, size_t remaining,
                  sl_error *error);

/* Learns the time of a pass, over the rows of all the requests in it. */
void spec_time(struct spec_controller *spec, struct pass_timing timing);

/* Learns from the round: the target accepted the path down to `last`, and then picked `next`. */
bool spec_accept(struct spec_controller *spec, node_id last, sl_token next, sl_error *error);

/* Whether the drafting model has had a fair trial, and was almost never right. */
bool spec_hopeless(const struct spec_controller *spec);

/* Gives back the drafter's memory, and drafts no more for this request. */
void spec_give_up(struct spec_controller *spec);

/* What a token would take at present with no speculation, by the latency curve. */
double spec_plain_seconds(const struct spec_controller *spec);
