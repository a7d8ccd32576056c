#include "spec/controller.h"

#include <math.h>

_Static_assert((int)CURVE_ROW_LIMIT == DRAFT_SIZE_LIMIT + 1, "a curve must price every draft");

/* An untried drafter is assumed to have a very high acceptance rate, so it gets a trial wherever a very good
 * one would pay. If the trial would take more than TRIAL_SHARE of the reply's time, the usual rate is
 * assumed. The evidence decays, so a drafter that was parked gets another trial. */
static const double OPTIMISTIC_RATE = 0.95, USUAL_RATE = 0.75, TRIAL_SHARE = 0.025;
static const double OPTIMISTIC_TRIALS = 2, DECAY_A_TRIAL = 0.99, DECAY_A_TOKEN = 0.999;
static const double FAIR_TRIAL = 16, HOPELESS_RATE = 0.1;
/* How often a drafter's second choice is right when its first is wrong. */
static const double SECOND_CHOICE_RATE = 0.35;

/* Passes are priced OPTIMISM standard deviations low, so that sizes with little evidence get tried. */
static const double OPTIMISM = 0.5, HYSTERESIS = 0.03, DECAY_A_ROUND = 0.8;
/* A head that was slow once is priced lower with each request, until it is timed again. */
static const double DECAY_A_REQUEST = 0.9;

/* A reply with no limit is expected to go on for this long, or for as long again as it has. */
enum { USUAL_REPLY = 256 };

enum { FIRST_BAND_DEPTH = 1024, LOOKAHEAD_STEPS = 4, CATCH_UP_ROWS = 64 };

void spec_begin(struct spec_controller *s, const struct draft_request *request, struct spec_prior prior,
                bool sampled)
{
    s->prior = prior;
    s->acceptance = sampled ? &s->spec_stats->sampled : &s->spec_stats->greedy;
    s->ngram = (struct ngram_drafter){0};
    s->size_limit = request->size_limit;
    s->past_tokens = s->past_seconds = 0;
    for (size_t band = 0; band < DEPTH_BANDS; band++) {
        curve_doubt(&s->spec_stats->costs[band].target, 0.2);
        curve_doubt(&s->spec_stats->costs[band].drafter, 0.2);
        s->spec_stats->costs[band].first_step *= DECAY_A_REQUEST;
    }
    if (s->model)
        s->model->begin(s->model, request);
}

void spec_end(struct spec_controller *s)
{
    if (s->model)
        s->model->begin(s->model, NULL);
}

void spec_give_up(struct spec_controller *s)
{
    if (s->model)
        s->model->sleep(s->model);
    s->size_limit = 0;
}

/* A curve with no passes starts from the one for shallower contexts, or else from the prior. */
static void start_curve(struct latency_curve *curve, const struct latency_curve *shallower,
                        struct latency_prior prior)
{
    if (curve->passes)
        return;
    if (shallower && shallower->passes) {
        *curve = *shallower;
        curve_doubt(curve, 0.5);
    } else {
        curve_init(curve, prior);
    }
}

/* The seconds of a pass for each number of this request's rows. */
static void predict_target(const struct spec_controller *s, double optimism, double *seconds)
{
    curve_predict(&s->costs->target, optimism, seconds);
    for (uint32_t rows = 1; s->batch > 1 && rows <= CURVE_ROW_LIMIT; rows++)
        seconds[rows] = rows * s->batch <= CURVE_ROW_LIMIT ? seconds[rows * s->batch] : INFINITY;
}

static bool is_head(const struct spec_controller *s)
{
    return s->model->window;
}

/* The depth that the drafter's guesses can reach. */
static uint32_t deepest(const struct spec_controller *s, uint32_t limit)
{
    return is_head(s) ? MIN(limit, s->model->depth) : limit;
}

static void price_passes(struct spec_controller *s)
{
    size_t band = 0;
    while (band + 1 < DEPTH_BANDS && s->draft.length >= (size_t)FIRST_BAND_DEPTH << 2 * band)
        band++;
    s->costs = &s->spec_stats->costs[band];
    start_curve(&s->costs->target, band ? &s->costs[-1].target : NULL, s->prior.target);
    predict_target(s, OPTIMISM, s->target_seconds);
    if (!s->model)
        return;
    struct latency_prior drafter = s->prior.drafter, first_step = s->prior.first_step;
    double scale = s->costs->target.prior.busy / s->prior.target.busy;
    drafter.busy *= scale;
    first_step.busy *= scale;
    start_curve(&s->costs->drafter, band ? &s->costs[-1].drafter : NULL, drafter);
    curve_predict(&s->costs->drafter, 0, s->drafter_seconds);
    if (!is_head(s)) {
        s->first_step_seconds = s->drafter_seconds[1];
        s->token_seconds = s->drafter_seconds[CATCH_UP_ROWS] / CATCH_UP_ROWS;
        return;
    }
    s->first_step_seconds = s->costs->first_step;
    if (!s->first_step_seconds)
        s->first_step_seconds = latency_prior_seconds(first_step, s->prior.first_step_rows);
    s->token_seconds = s->prior.token_seconds * scale;
}

static double acceptance_rate(const struct spec_controller *s, double prior)
{
    return (s->acceptance->hits + prior * OPTIMISTIC_TRIALS) / (s->acceptance->trials + OPTIMISTIC_TRIALS);
}

static double first_choice_rate(const struct spec_controller *s)
{
    return acceptance_rate(s, OPTIMISTIC_RATE);
}

/* The share of a plain pass's time that the drafter's memory causes, since weights could have had it. */
static double memory_cost(const struct spec_controller *s)
{
    struct latency_prior crowded = s->costs->target.prior, roomy = crowded;
    roomy.dense_reads *= 1 - s->prior.crowding;
    roomy.misses *= 1 - s->prior.crowding;
    return 1 - latency_prior_seconds(roomy, 1) / latency_prior_seconds(crowded, 1);
}

double spec_plain_seconds(const struct spec_controller *s)
{
    return exp(s->costs->target.mean[0]) * (s->model && s->model->awake ? 1 - memory_cost(s) : 1);
}

/* Whether some chain of guesses would beat plain decoding over `horizon` tokens, after paying for the
 * drafter's memory and its catching up. Loading a drafter is costly, so a sleeping one gets no optimism. */
static bool drafter_pays(const struct spec_controller *s, double horizon)
{
    const struct drafter *model = s->model;
    double seconds[CURVE_ROW_LIMIT + 1];
    predict_target(s, model->awake ? OPTIMISM : 0, seconds);
    size_t behind = MIN(s->draft.length - model->seen, is_head(s) ? model->window : SIZE_MAX);
    double catching_up = (double)behind * s->token_seconds + (model->awake ? 0 : s->prior.load_seconds);
    double allowed = seconds[1] * (1 + (model->awake ? HYSTERESIS : -HYSTERESIS)) - catching_up / horizon;
    double overhead = seconds[1] * memory_cost(s), chance = 1, tokens = 1;
    double trial = catching_up + FAIR_TRIAL * (overhead + s->first_step_seconds);
    double rate = acceptance_rate(
        s, model->seen || trial <= TRIAL_SHARE * horizon * seconds[1] ? OPTIMISTIC_RATE : USUAL_RATE);
    for (uint32_t depth = 1; depth <= deepest(s, MIN(s->size_limit, s->settings.depth_limit)); depth++) {
        chance *= rate;
        tokens += chance;
        overhead += depth == 1 ? s->first_step_seconds : s->drafter_seconds[1];
        if ((seconds[depth + 1] + overhead) / tokens < allowed)
            return true;
    }
    return false;
}

/* A head's trial is no use if it would lose time even by being always right. */
static bool could_pay(const struct spec_controller *s)
{
    bool could = !is_head(s);
    for (uint32_t rows = 2; !could && rows <= deepest(s, s->size_limit) + 1; rows++)
        could = s->first_step_seconds + s->target_seconds[rows] < rows * s->target_seconds[1];
    return could;
}

struct size_choice {
    uint32_t size;
    double tokens, seconds; /* that the round would give and take */
    double rate;
};

/* How many of the guesses, best first, to verify. It maximises the rate over recent rounds together. Going by
 * this round's own rate, a round with good guesses would stop short and one with poor guesses go too far. */
static struct size_choice choose(const struct spec_controller *s, const struct ranked *best, uint32_t count,
                                 double spent)
{
    struct size_choice choice = {0};
    double tokens = 1;
    for (uint32_t size = 0; size <= MIN(count, s->size_limit); size++) {
        tokens += size ? best[size - 1].chance : 0;
        double seconds = spent + s->target_seconds[size + 1];
        double rate = (s->past_tokens + tokens) / (s->past_seconds + seconds);
        if (rate > choice.rate)
            choice = (struct size_choice){size, tokens, seconds, rate};
    }
    return choice;
}

static struct size_choice choose_from_draft(const struct spec_controller *s)
{
    return choose(s, s->draft.ranking + 1, s->draft.ranked_count - 1, s->step_seconds);
}

/* The best guesses that the drafter has yet to expand. */
struct draft_frontier {
    node_id ids[PROPOSAL_WIDTH];
    uint32_t count;
};

static struct draft_frontier find_frontier(const struct spec_controller *s)
{
    const struct draft *draft = &s->draft;
    struct draft_frontier frontier = {.count = 0};
    for (uint32_t i = 0; i < MIN(draft->ranked_count, s->size_limit) && frontier.count < PROPOSAL_WIDTH;
         i++) {
        const struct draft_node *node = &draft->nodes[draft->ranking[i].id];
        bool ready = !s->model->stepwise || !node->depth || draft->nodes[node->parent].expanded;
        if (!node->expanded && ready && node->depth < deepest(s, draft->depth_limit))
            frontier.ids[frontier.count++] = draft->ranking[i].id;
    }
    return frontier;
}

/* The chance of reaching a guess and finding none of its children right. */
static double open_chance(const struct draft *draft, node_id id)
{
    double chance = draft->nodes[id].chance;
    for (node_id child = draft->nodes[id].first_child; child != NO_NODE;
         child = draft->nodes[child].next_sibling)
        chance -= draft->nodes[child].chance;
    return chance;
}

static void insert_chance(struct ranked *best, uint32_t *count, uint32_t limit, double chance)
{
    uint32_t place = *count;
    for (; place && best[place - 1].chance < chance; place--)
        best[place] = best[place - 1];
    best[place].chance = chance;
    *count = MIN(*count + 1, limit);
}

/* The best rate that a few more steps of this width would reach at the usual acceptance rate. It looks
 * several steps ahead, because the first may not pay by itself. */
static double rate_after_steps(const struct spec_controller *s, const struct draft_frontier *frontier,
                               uint32_t width)
{
    struct ranked best[DRAFT_SIZE_LIMIT + 1];
    uint32_t count = MIN(s->draft.ranked_count - 1, s->size_limit);
    for (uint32_t i = 0; i < count; i++)
        best[i] = s->draft.ranking[i + 1];
    double first = first_choice_rate(s), reach = 1, rate = 0;
    for (uint32_t step = 1; step <= LOOKAHEAD_STEPS; step++) {
        for (const node_id *id = frontier->ids; id < frontier->ids + width; id++) {
            if (s->draft.nodes[*id].depth + step > deepest(s, s->draft.depth_limit))
                continue;
            double chance = open_chance(&s->draft, *id) * reach;
            insert_chance(best, &count, s->size_limit, chance * first);
            if (!s->settings.chain)
                insert_chance(best, &count, s->size_limit, chance * (1 - first) * SECOND_CHOICE_RATE);
        }
        reach *= first;
        rate = fmax(rate, choose(s, best, count, s->step_seconds + step * s->drafter_seconds[width]).rate);
    }
    return rate;
}

static uint32_t width_by_cost(const struct spec_controller *s, const struct draft_frontier *frontier)
{
    uint32_t best = 0;
    double best_rate = choose_from_draft(s).rate;
    for (uint32_t most = 1; most < 2 * frontier->count; most *= 2) {
        uint32_t width = MIN(most, frontier->count);
        double rate = rate_after_steps(s, frontier, width);
        if (rate > best_rate) {
            best_rate = rate;
            best = width;
        }
    }
    return best;
}

/* With a pinned size, cost does not count: expand every guess whose child would probably be verified. */
static uint32_t width_when_pinned(const struct spec_controller *s, const struct draft_frontier *frontier)
{
    const struct draft *draft = &s->draft;
    double last = draft->ranked_count > s->size_limit ? draft->ranking[s->size_limit].chance : 0;
    uint32_t width = 0;
    while (width < frontier->count && draft->nodes[frontier->ids[width]].chance * first_choice_rate(s) > last)
        width++;
    return width;
}

static bool draft_step(struct spec_controller *s, const node_id *ids, uint32_t width, sl_error *error)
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
        curve_observe(&s->costs->drafter, (struct pass_timing){rows, seconds, 0});
    else if (s->costs->first_step)
        s->costs->first_step = DECAY_A_ROUND * s->costs->first_step + (1 - DECAY_A_ROUND) * seconds;
    else
        s->costs->first_step = seconds;
    curve_predict(&s->costs->drafter, 0, s->drafter_seconds);
    s->step_seconds += seconds;
    s->steps++;
    for (uint32_t i = 0; i < width; i++)
        s->draft.nodes[ids[i]].expanded = true;
    draft_rank(&s->draft, &s->acceptance->acceptance_model, s->settings.chain);
    return true;
}

static bool run_drafter(struct spec_controller *s, double horizon, sl_error *error)
{
    if (!s->settings.pinned_size && !drafter_pays(s, horizon)) {
        /* A guess that is not verified still shows whether it was right, for the price of one step. */
        if (s->model->seen && s->acceptance->trials < FAIR_TRIAL && could_pay(s))
            return draft_step(s, &(node_id){ROOT}, 1, error);
        if (s->model->awake && s->prior.crowding > 0 && horizon >= FAIR_TRIAL)
            s->model->sleep(s->model);
        return true;
    }
    /* A head's first step is the costly one, and pays only with those that follow. */
    if (is_head(s) && !draft_step(s, &(node_id){ROOT}, 1, error))
        return false;
    while (s->steps < DRAFT_DEPTH_LIMIT) {
        struct draft_frontier frontier = find_frontier(s);
        uint32_t width =
            s->settings.pinned_size ? width_when_pinned(s, &frontier) : width_by_cost(s, &frontier);
        if (!width)
            break;
        if (!draft_step(s, frontier.ids, s->steps ? width : 1, error))
            return false;
    }
    return true;
}

bool spec_propose(struct spec_controller *s, const struct tokens *text, size_t generated, size_t remaining,
                  sl_error *error)
{
    /* The target adds a token of its own to those that it accepts. */
    uint32_t depth = (uint32_t)MIN(MIN(s->settings.depth_limit, s->size_limit), remaining - 1);
    draft_begin(&s->draft, text->items, text->count, depth);
    s->steps = 0;
    s->step_seconds = 0;
    price_passes(s);
    if (depth && s->settings.lookup)
        ngram_propose(&s->ngram, &s->draft);
    draft_rank(&s->draft, &s->acceptance->acceptance_model, s->settings.chain);
    double horizon = (double)MIN(remaining, MAX(generated, USUAL_REPLY));
    if (depth && s->model && text->count + depth <= s->model->context && !run_drafter(s, horizon, error))
        return false;

    struct size_choice choice = choose_from_draft(s);
    s->size = s->settings.pinned_size ? MIN(s->draft.ranked_count - 1, s->size_limit) : choice.size;
    /* Until a pass has been timed the estimates are only relative, so they stay out of the running sums. */
    if (s->costs->target.passes) {
        s->past_tokens = DECAY_A_ROUND * s->past_tokens + choice.tokens;
        s->past_seconds = DECAY_A_ROUND * s->past_seconds + choice.seconds;
    }
    return true;
}

/* The token that follows this guess is now known, so each of its children was right or wrong. */
static void judge_children(struct spec_controller *s, node_id id, sl_token truth)
{
    struct acceptance *acceptance = s->acceptance;
    const struct draft_node *guesses = s->draft.nodes;
    acceptance->hits *= DECAY_A_TOKEN;
    acceptance->trials *= DECAY_A_TOKEN;
    for (node_id child = guesses[id].first_child; child != NO_NODE; child = guesses[child].next_sibling) {
        const struct draft_features *model = &guesses[child].by_origin[ORIGIN_MODEL];
        bool right = guesses[child].token == truth;
        acceptance_learn(&acceptance->acceptance_model, guesses[child].by_origin, right);
        if (model->given && model->rank == RANK_FIRST) {
            acceptance->hits = DECAY_A_TRIAL * acceptance->hits + (right ? 1 : 0);
            acceptance->trials = DECAY_A_TRIAL * acceptance->trials + 1;
        }
    }
}

bool spec_hopeless(const struct spec_controller *s)
{
    return s->acceptance->trials >= FAIR_TRIAL && s->acceptance->hits < HOPELESS_RATE * s->acceptance->trials;
}

void spec_time(struct spec_controller *s, struct pass_timing timing)
{
    if (timing.rows <= CURVE_ROW_LIMIT)
        curve_observe(&s->costs->target, timing);
}

bool spec_accept(struct spec_controller *s, node_id last, sl_token next, sl_error *error)
{
    for (node_id id = last; id != NO_NODE; id = s->draft.nodes[id].parent) {
        judge_children(s, id, next);
        next = s->draft.nodes[id].token;
    }
    ngram_accept(&s->ngram, &s->draft, last);
    return !s->model || s->model->accept(s->model, &s->draft, last, error);
}
