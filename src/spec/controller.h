/* Decides, each round, how long to let the drafters work and how many of their guesses to verify: whatever
 * gives the most tokens for the time, which may be nothing at all. It runs no pass of the target itself. */
#pragma once

#include "spec/drafter.h"
#include "spec/options.h"
#include "spec/stats.h"

/* What the plan says of the costs, before any pass. */
struct forecast {
    struct shape target, drafter;
    double crowding; /* the share of the target's reads that are due to the drafter's memory */
    double load_seconds;
    /* For a trained head: its first step in a round, and reading a token of the text. */
    struct shape opening;
    uint32_t opening_rows;
    double token_seconds;
};

struct speculator {
    struct drafting settings;
    struct drafter *lookup, *model; /* either may be NULL */
    double (*clock)(void);
    struct lessons *lessons; /* which all requests share */

    /* The request. */
    struct forecast forecast;
    struct acceptance *acceptance;
    uint32_t size_limit;
    double past_tokens, past_seconds; /* that recent rounds were expected to give and take */

    /* The round. */
    uint32_t batch; /* requests in the pass, which are all taken to draft as much; the caller may set it */
    struct draft draft;
    struct pass_costs *costs;
    uint32_t size, steps;
    double step_seconds;
    double opening_seconds, token_seconds; /* expected of the drafter's first step, and for catching up */
    double target_seconds[CURVE_ROW_LIMIT + 1], drafter_seconds[CURVE_ROW_LIMIT + 1];
};

/* Fill in the first five members, and then call this. The client must last until speculator_end. */
void speculator_begin(struct speculator *speculator, const struct client *client, struct forecast forecast,
                      bool sampled);
void speculator_end(struct speculator *speculator);

/* Sets `draft` and `size`. The reply may have `remaining` more tokens, at least one, and has had `generated`.
 */
bool speculator_propose(struct speculator *speculator, const struct tokens *text, size_t generated,
                        size_t remaining, sl_error *error);

/* Learns the time of a pass, over the rows of all the requests in it. */
void speculator_time(struct speculator *speculator, struct timing timing);

/* Learns from the round: the target accepted the path down to `last`, and then picked `next`. */
bool speculator_settle(struct speculator *speculator, guess_id last, sl_token next, sl_error *error);

/* Whether the drafting model has had a fair trial, and was almost never right. */
bool speculator_hopeless(const struct speculator *speculator);

/* Gives back the drafter's memory, and drafts no more for this request. */
void speculator_give_up(struct speculator *speculator);

/* What a token would take at present with no speculation, going by the cost model. */
double speculator_plain_seconds(const struct speculator *speculator);
