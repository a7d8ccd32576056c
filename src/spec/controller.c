#include "spec/controller.h"

#include <math.h>
#include <stdlib.h>

_Static_assert((int)CURVE_ROW_LIMIT == DRAFT_SIZE_LIMIT + 1, "a curve must price every draft");

/* A drafting model is taken to be very good until it shows otherwise, so that it gets a trial wherever a very
 * good one would pay. Where a trial would cost more than its share of the reply, a usual one must pay. What
 * it showed fades, so one that was parked gets another. */
static const double HOPED_RATE = 0.95, USUAL_RATE = 0.75, TRIAL_SHARE = 0.025;
static const double HOPED_TRIALS = 2, KEPT_A_TRIAL = 0.99, KEPT_A_TOKEN = 0.999;
static const double FAIR_TRIAL = 16, HOPELESS_RATE = 0.1;
/* Of the cases in which its first choice is wrong. */
static const double SECOND_CHOICE_RATE = 0.35;

static const double OPTIMISM = 0.5, HYSTERESIS = 0.03, KEPT_A_ROUND = 0.8;
/* A head that was slow once is priced lower with each request, until it is timed again. */
static const double KEPT_A_REQUEST = 0.9;

/* A reply with no limit is expected to go on for this long, or for as long again as it has. */
enum { USUAL_REPLY = 256, FIRST_BAND_DEPTH = 1024, LOOKAHEAD_STEPS = 4 };

static void tell_drafters(struct speculator *s, const struct client *client)
{
    if (s->lookup)
        s->lookup->begin(s->lookup, client);
    if (s->model)
        s->model->begin(s->model, client);
}

void speculator_begin(struct speculator *s, const struct client *client, struct forecast forecast,
                      bool sampled)
{
    s->forecast = forecast;
    s->acceptance = sampled ? &s->lessons->sampled : &s->lessons->greedy;
    s->size_limit = client->size_limit;
    s->past_tokens = s->past_seconds = 0;
    for (size_t band = 0; band < DEPTH_BANDS; band++) {
        curve_doubt(&s->lessons->costs[band].target, 0.2);
        curve_doubt(&s->lessons->costs[band].drafter, 0.2);
        s->lessons->costs[band].opening *= KEPT_A_REQUEST;
    }
    tell_drafters(s, client);
}

void speculator_end(struct speculator *s)
{
    tell_drafters(s, NULL);
}

void speculator_give_up(struct speculator *s)
{
    if (s->model)
        s->model->sleep(s->model);
    s->size_limit = 0;
}

/* A curve with no passes starts from the one for shallower contexts, or else from the forecast. */
static void start_curve(struct curve *curve, const struct curve *shallower, struct shape shape)
{
    if (curve->passes)
        return;
    if (shallower && shallower->passes) {
        *curve = *shallower;
        curve_doubt(curve, 0.5);
    } else {
        curve_init(curve, shape);
    }
}

/* The time of the pass against this request's rows. */
static void predict_target(const struct speculator *s, double optimism, double *seconds)
{
    curve_predict(&s->costs->target, optimism, seconds);
    for (uint32_t rows = 1; s->batch > 1 && rows <= CURVE_ROW_LIMIT; rows++)
        seconds[rows] = rows * s->batch <= CURVE_ROW_LIMIT ? seconds[rows * s->batch] : INFINITY;
}

static bool is_head(const struct speculator *s)
{
    return s->model->window;
}

/* Of the drafting model's guesses. */
static uint32_t deepest(const struct speculator *s, uint32_t limit)
{
    return is_head(s) ? MIN(limit, s->model->depth) : limit;
}

static void price_passes(struct speculator *s)
{
    size_t band = 0;
    while (band + 1 < DEPTH_BANDS && s->draft.length >= (size_t)FIRST_BAND_DEPTH << 2 * band)
        band++;
    s->costs = &s->lessons->costs[band];
    start_curve(&s->costs->target, band ? &s->costs[-1].target : NULL, s->forecast.target);
    predict_target(s, OPTIMISM, s->target_seconds);
    if (!s->model)
        return;
    struct shape drafter = s->forecast.drafter, opening = s->forecast.opening;
    double scale = s->costs->target.shape.busy / s->forecast.target.busy;
    drafter.busy *= scale;
    opening.busy *= scale;
    start_curve(&s->costs->drafter, band ? &s->costs[-1].drafter : NULL, drafter);
    curve_predict(&s->costs->drafter, 0, s->drafter_seconds);
    s->opening_seconds = !is_head(s)         ? s->drafter_seconds[1]
                         : s->costs->opening ? s->costs->opening
                                             : shape_seconds(opening, s->forecast.opening_rows);
    s->token_seconds = is_head(s) ? s->forecast.token_seconds * scale : s->drafter_seconds[64] / 64;
}

static double rate_if(const struct speculator *s, double prior)
{
    return (s->acceptance->hits + prior * HOPED_TRIALS) / (s->acceptance->trials + HOPED_TRIALS);
}

static double first_choice_rate(const struct speculator *s)
{
    return rate_if(s, HOPED_RATE);
}

/* The share of a plain pass that is due to the drafter's memory, which the weights could have had. */
static double rent(const struct speculator *s)
{
    struct shape crowded = s->costs->target.shape, roomy = crowded;
    roomy.sweep *= 1 - s->forecast.crowding;
    roomy.misses *= 1 - s->forecast.crowding;
    return 1 - shape_seconds(roomy, 1) / shape_seconds(crowded, 1);
}

double speculator_plain_seconds(const struct speculator *s)
{
    return exp(s->costs->target.mean[0]) * (s->model && s->model->awake ? 1 - rent(s) : 1);
}

/* Whether some chain of the drafting model's would beat plain decoding, once it has paid for its memory and
 * for catching up. Waking it is dear, so that takes more than optimism. */
static bool model_pays(const struct speculator *s, double horizon)
{
    const struct drafter *model = s->model;
    double seconds[CURVE_ROW_LIMIT + 1];
    predict_target(s, model->awake ? OPTIMISM : 0, seconds);
    size_t behind = MIN(s->draft.length - model->seen, is_head(s) ? model->window : SIZE_MAX);
    double catching_up = (double)behind * s->token_seconds + (model->awake ? 0 : s->forecast.load_seconds);
    double allowed = seconds[1] * (1 + (model->awake ? HYSTERESIS : -HYSTERESIS)) - catching_up / horizon;
    double overhead = seconds[1] * rent(s), chance = 1, tokens = 1;
    double trial = catching_up + FAIR_TRIAL * (overhead + s->opening_seconds);
    double rate =
        rate_if(s, model->seen || trial <= TRIAL_SHARE * horizon * seconds[1] ? HOPED_RATE : USUAL_RATE);
    for (uint32_t depth = 1; depth <= deepest(s, MIN(s->size_limit, s->settings.depth_limit)); depth++) {
        tokens += chance *= rate;
        overhead += depth == 1 ? s->opening_seconds : s->drafter_seconds[1];
        if ((seconds[depth + 1] + overhead) / tokens < allowed)
            return true;
    }
    return false;
}

/* A head's trial is no use if it would lose time even by being always right. */
static bool could_pay(const struct speculator *s)
{
    bool could = !is_head(s);
    for (uint32_t rows = 2; !could && rows <= deepest(s, s->size_limit) + 1; rows++)
        could = s->opening_seconds + s->target_seconds[rows] < rows * s->target_seconds[1];
    return could;
}

struct choice {
    uint32_t size;
    double tokens, seconds; /* that the round would give and take */
    double rate;
};

/* How many of these chances, best first, to verify. What counts is the rate over many rounds and not this
 * one's own, or a round with good guesses would stop short and one with poor guesses go too far. */
static struct choice choose(const struct speculator *s, const struct ranked *best, uint32_t count,
                            double spent)
{
    struct choice choice = {0};
    double tokens = 1;
    for (uint32_t size = 0; size <= MIN(count, s->size_limit); size++) {
        tokens += size ? best[size - 1].chance : 0;
        double seconds = spent + s->target_seconds[size + 1];
        double rate = (s->past_tokens + tokens) / (s->past_seconds + seconds);
        if (rate > choice.rate)
            choice = (struct choice){size, tokens, seconds, rate};
    }
    return choice;
}

static struct choice choose_from_draft(const struct speculator *s)
{
    return choose(s, s->draft.ranking + 1, s->draft.ranked_count - 1, s->step_seconds);
}

/* The best guesses that the drafting model has yet to go on from. */
struct frontier {
    guess_id ids[PROPOSAL_WIDTH];
    uint32_t count;
};

static struct frontier find_frontier(const struct speculator *s)
{
    const struct draft *draft = &s->draft;
    struct frontier frontier = {.count = 0};
    for (uint32_t i = 0; i < MIN(draft->ranked_count, s->size_limit) && frontier.count < PROPOSAL_WIDTH;
         i++) {
        const struct guess *guess = &draft->guesses[draft->ranking[i].id];
        bool ready = !s->model->stepwise || !guess->depth || draft->guesses[guess->parent].expanded;
        if (!guess->expanded && ready && guess->depth < deepest(s, draft->depth_limit))
            frontier.ids[frontier.count++] = draft->ranking[i].id;
    }
    return frontier;
}

/* The chance of reaching a guess and finding none of its children right. */
static double open_chance(const struct draft *draft, guess_id id)
{
    double chance = draft->guesses[id].chance;
    for (guess_id child = draft->guesses[id].first_child; child != NO_GUESS;
         child = draft->guesses[child].next_sibling)
        chance -= draft->guesses[child].chance;
    return chance;
}

static void insert(struct ranked *best, uint32_t *count, uint32_t limit, double chance)
{
    uint32_t place = *count;
    for (; place && best[place - 1].chance < chance; place--)
        best[place] = best[place - 1];
    best[place].chance = chance;
    *count = MIN(*count + 1, limit);
}

/* The best rate in reach of a few more steps of this width, if they went as steps usually do. More than one
 * is imagined because the first may not pay by itself. */
static double imagine_steps(const struct speculator *s, const struct frontier *frontier, uint32_t width)
{
    struct ranked best[DRAFT_SIZE_LIMIT + 1];
    uint32_t count = MIN(s->draft.ranked_count - 1, s->size_limit);
    for (uint32_t i = 0; i < count; i++)
        best[i] = s->draft.ranking[i + 1];
    double first = first_choice_rate(s), reach = 1, rate = 0;
    for (uint32_t step = 1; step <= LOOKAHEAD_STEPS; step++) {
        for (const guess_id *id = frontier->ids; id < frontier->ids + width; id++) {
            if (s->draft.guesses[*id].depth + step > deepest(s, s->draft.depth_limit))
                continue;
            double chance = open_chance(&s->draft, *id) * reach;
            insert(best, &count, s->size_limit, chance * first);
            if (!s->settings.chain)
                insert(best, &count, s->size_limit, chance * (1 - first) * SECOND_CHOICE_RATE);
        }
        reach *= first;
        rate = fmax(rate, choose(s, best, count, s->step_seconds + step * s->drafter_seconds[width]).rate);
    }
    return rate;
}

static uint32_t width_by_cost(const struct speculator *s, const struct frontier *frontier)
{
    uint32_t best = 0;
    double best_rate = choose_from_draft(s).rate;
    for (uint32_t most = 1; most < 2 * frontier->count; most *= 2) {
        uint32_t width = MIN(most, frontier->count);
        double rate = imagine_steps(s, frontier, width);
        if (rate > best_rate) {
            best_rate = rate;
            best = width;
        }
    }
    return best;
}

/* Time is no object: every guess whose child would probably be among the best. */
static uint32_t width_when_pinned(const struct speculator *s, const struct frontier *frontier)
{
    const struct draft *draft = &s->draft;
    double last = draft->ranked_count > s->size_limit ? draft->ranking[s->size_limit].chance : 0;
    uint32_t width = 0;
    while (width < frontier->count &&
           draft->guesses[frontier->ids[width]].chance * first_choice_rate(s) > last)
        width++;
    return width;
}

static bool step(struct speculator *s, const guess_id *ids, uint32_t width, sl_error *error)
{
    if (!s->steps && !s->model->wake(s->model, &s->draft, error))
        return false;
    /* The root's step also reads what is left of the text. */
    uint32_t rows = width + (s->steps ? 0 : (uint32_t)(s->draft.length - 1 - s->model->seen));
    double start = s->clock();
    if (!s->model->propose(s->model, &s->draft, ids, width, error))
        return false;
    double seconds = s->clock() - start;
    if (s->steps || !is_head(s))
        curve_observe(&s->costs->drafter, (struct timing){rows, seconds, 0});
    else
        s->costs->opening =
            s->costs->opening ? KEPT_A_ROUND * s->costs->opening + (1 - KEPT_A_ROUND) * seconds : seconds;
    curve_predict(&s->costs->drafter, 0, s->drafter_seconds);
    s->step_seconds += seconds;
    s->steps++;
    for (uint32_t i = 0; i < width; i++)
        s->draft.guesses[ids[i]].expanded = true;
    draft_rank(&s->draft, &s->acceptance->odds, s->settings.chain);
    return true;
}

static bool consult_model(struct speculator *s, double horizon, sl_error *error)
{
    if (!s->settings.pinned_size && !model_pays(s, horizon)) {
        /* A guess that is not verified still shows whether it was right, for the price of one step. */
        if (s->model->seen && s->acceptance->trials < FAIR_TRIAL && could_pay(s))
            return step(s, &(guess_id){ROOT}, 1, error);
        if (s->model->awake && s->forecast.crowding > 0 && horizon >= FAIR_TRIAL)
            s->model->sleep(s->model);
        return true;
    }
    /* A head's first step is the dear one, and pays only with those that follow. */
    if (is_head(s) && !step(s, &(guess_id){ROOT}, 1, error))
        return false;
    while (s->steps < DRAFT_DEPTH_LIMIT) {
        struct frontier frontier = find_frontier(s);
        uint32_t width = (s->settings.pinned_size ? width_when_pinned : width_by_cost)(s, &frontier);
        if (!width)
            break;
        if (!step(s, frontier.ids, s->steps ? width : 1, error))
            return false;
    }
    return true;
}

bool speculator_propose(struct speculator *s, const struct tokens *text, size_t generated, size_t remaining,
                        sl_error *error)
{
    /* The target adds a token of its own to those that it accepts. */
    uint32_t depth = (uint32_t)MIN(MIN(s->settings.depth_limit, s->size_limit), remaining - 1);
    draft_begin(&s->draft, text->items, text->count, depth);
    s->steps = 0;
    s->step_seconds = 0;
    price_passes(s);
    if (depth && s->lookup && !s->lookup->propose(s->lookup, &s->draft, &(guess_id){ROOT}, 1, error))
        return false;
    draft_rank(&s->draft, &s->acceptance->odds, s->settings.chain);
    double horizon = (double)MIN(remaining, MAX(generated, USUAL_REPLY));
    if (depth && s->model && text->count + depth <= s->model->context && !consult_model(s, horizon, error))
        return false;

    struct choice choice = choose_from_draft(s);
    s->size = s->settings.pinned_size ? MIN(s->draft.ranked_count - 1, s->size_limit) : choice.size;
    /* The forecast is to no scale. */
    if (s->costs->target.passes) {
        s->past_tokens = KEPT_A_ROUND * s->past_tokens + choice.tokens;
        s->past_seconds = KEPT_A_ROUND * s->past_seconds + choice.seconds;
    }
    return true;
}

/* Now it is known which token follows this guess, so each of its children was right or wrong. */
static void judge_children(struct speculator *s, guess_id id, sl_token truth)
{
    struct acceptance *acceptance = s->acceptance;
    const struct guess *guesses = s->draft.guesses;
    acceptance->hits *= KEPT_A_TOKEN;
    acceptance->trials *= KEPT_A_TOKEN;
    for (guess_id child = guesses[id].first_child; child != NO_GUESS; child = guesses[child].next_sibling) {
        const struct cue *model = &guesses[child].cues[ORIGIN_MODEL];
        bool right = guesses[child].token == truth;
        odds_learn(&acceptance->odds, guesses[child].cues, right);
        if (model->given && model->rank == RANK_FIRST) {
            acceptance->hits = KEPT_A_TRIAL * acceptance->hits + right;
            acceptance->trials = KEPT_A_TRIAL * acceptance->trials + 1;
        }
    }
}

bool speculator_hopeless(const struct speculator *s)
{
    return s->acceptance->trials >= FAIR_TRIAL && s->acceptance->hits < HOPELESS_RATE * s->acceptance->trials;
}

void speculator_time(struct speculator *s, struct timing timing)
{
    if (timing.rows <= CURVE_ROW_LIMIT)
        curve_observe(&s->costs->target, timing);
}

bool speculator_settle(struct speculator *s, guess_id last, sl_token next, sl_error *error)
{
    for (guess_id id = last; id != NO_GUESS; id = s->draft.guesses[id].parent) {
        judge_children(s, id, next);
        next = s->draft.guesses[id].token;
    }
    return (!s->lookup || s->lookup->accept(s->lookup, &s->draft, last, error)) &&
           (!s->model || s->model->accept(s->model, &s->draft, last, error));
}
