#include "plan/prediction.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

/* How far the cost model is off, as logarithms: in a speed, and in the reads that are wrong guesses. */
static const double SPEED_DOUBT = 0.3, GUESS_DOUBT = 0.07;

/* Bytes a second at which a drafter is read and quantized. */
static const double LOAD_RATE = 1e9;

/* The share of first guesses that are accepted: on prose with a weak drafter, and on code with a good one. */
static const sl_range ACCEPTANCE_RATES = {0.6, 0.85};

/* A smaller speed-up is within the noise, and is no reason to get a drafter. */
static const double WORTHWHILE_SPEEDUP = 1.1;

/* A typical draft model has a sixteenth of the target's weights, within the sizes that are published. */
static const double TYPICAL_SHARE = 1.0 / 16, SMALLEST_DRAFTER = 135e6, LARGEST_DRAFTER = 600e6;
enum { TYPICAL_LAYERS = 28, LONGEST_CHAIN = 16 };

/* Drafters' float matrices are quantized to this as they load. */
#define DRAFTER_TYPE DTYPE_Q8_0

enum { USUAL_PROMPT = 512, USUAL_REPLY = 256 };

static struct cost_model cost_model_for(const struct planner *planner, const sl_plan *plan)
{
    return (struct cost_model){workload_of(planner->layout), plan, &planner->machine, .routing = 0};
}

/* A pass at the plan's depth in which every row wants logits: plain decoding, or verifying a draft. */
static struct pass_estimate decoding_pass(const struct cost_model *model, double rows)
{
    return cost_of_pass(model, (struct pass_size){rows, rows, .depth = model->plan->tokens});
}

/* The prior for speculation */

/* Sums up the cost model in the few terms that the latency curve can put to scale. */
static struct latency_prior latency_prior_of(const struct cost_model *model)
{
    enum { ROWS = 8 };
    struct pass_estimate one = decoding_pass(model, 1), many = decoding_pass(model, ROWS);
    struct latency_prior prior = {.busy = one.compute_seconds,
                                  .row_share = (many.compute_seconds / one.compute_seconds - 1) / (ROWS - 1),
                                  .dense_reads = one.dense_read_seconds,
                                  .misses = one.expert_read_seconds};
    if (prior.misses > 0)
        prior.miss_growth = log(many.expert_read_seconds / prior.misses) / log(ROWS);
    return prior;
}

/* A drafter runs on the target's device, and is always resident. */
static struct latency_prior drafter_prior(const struct cost_model *target, struct workload drafter)
{
    struct cost_model model = *target;
    model.workload = drafter;
    struct latency_prior prior = latency_prior_of(&model);
    return (struct latency_prior){.busy = prior.busy, .row_share = prior.row_share};
}

struct spec_prior prediction_prior_for(const struct cost_model *target, const struct workload *drafter)
{
    const sl_plan *plan = target->plan;
    struct spec_prior prior = {.target = latency_prior_of(target)};
    if (!drafter)
        return prior;
    double held = (double)plan->drafter;
    prior.drafter = drafter_prior(target, *drafter);
    prior.load_seconds = held / LOAD_RATE;
    if (plan->streamed_bytes)
        prior.crowding = fmin(held / (double)plan->streamed_bytes, 1);
    else if (plan->expert_cache < plan->expert_bytes)
        prior.crowding = held / (held + (double)plan->expert_cache);
    return prior;
}

static struct spec_prior prior_with_head(const struct cost_model *target, struct head_summary head)
{
    uint32_t layers = head.layout->config.layer_count;
    struct workload step =
        workload_of_bytes(DRAFTER_TYPE, (double)head.step_bytes, head.block > 1 ? 0 : layers);
    struct spec_prior prior = prediction_prior_for(target, &step);
    struct latency_prior token =
        drafter_prior(target, workload_of_bytes(DRAFTER_TYPE, (double)head.token_bytes, 0));
    prior.token_seconds = head.token_bytes ? token.busy * token.row_share : 0;
    prior.first_step =
        drafter_prior(target, workload_of_bytes(DRAFTER_TYPE, (double)head.first_step_bytes, layers));
    /* A head may borrow the target's output matrix, which streams with the target's other weights. */
    prior.first_step.dense_reads =
        prior.target.dense_reads * (double)head.borrowed_bytes / (double)target->plan->dense_bytes;
    prior.first_step_rows = head.block;
    if (head.block == 1)
        prior.drafter.dense_reads = prior.first_step.dense_reads;
    return prior;
}

struct spec_prior prediction_spec_prior(const struct planner *planner, const sl_plan *plan)
{
    struct cost_model target = cost_model_for(planner, plan);
    if (planner->head)
        return prior_with_head(&target, head_summary(planner->head));
    if (!planner->draft_model)
        return prediction_prior_for(&target, NULL);
    struct workload drafter = workload_of(planner->draft_model->layout);
    return prediction_prior_for(&target, &drafter);
}

uint64_t prediction_spec_key(const struct planner *planner, const sl_plan *plan, const char *kernels,
                             struct reader_options reading)
{
    char host[256] = "", text[512];
    gethostname(host, sizeof host - 1);
    /* The budget is rounded, since the default follows free memory and is never quite the same twice. */
    double room = round(8 * log2((double)MIN(plan->budget, plan->resident_budget)));
    if (planner->gpu)
        room += 1000 * round(8 * log2((double)(plan->host_kept + plan->host_expert_cache + 1)));
    snprintf(text, sizeof text, "%s %s %s %s %g %u %g %u %g %u %g %g", SLUICE_VERSION, host, kernels,
             reading.method, (double)reading.rate, planner->threads, room, planner->layout->kv.bits,
             (double)planner->layout->kv.budget, planner->spec.accept_top_k,
             planner->gpu ? (double)planner->gpu->link_limit : 0, planner->cpu_share);
    uint64_t key = catalog_fingerprint(planner->layout->catalog, XXH3_64bits(text, strlen(text)));
    if (planner->head)
        return catalog_fingerprint(head_summary(planner->head).layout->catalog,
                                   key + planner->layout->kv.aux_window);
    return planner->draft_model ? catalog_fingerprint(planner->draft_model->layout->catalog, key) : key;
}

/* Speeds and their ranges */

static struct pass_estimate decode_token(const struct cost_model *model)
{
    return decoding_pass(model, 1);
}

/* One token's share of a first prompt. Its first chunk reads all that it uses, into untouched memory. */
static struct pass_estimate prefill_token(const struct cost_model *model)
{
    const sl_plan *plan = model->plan;
    double chunks = ceil((double)plan->tokens / plan->prefill_chunk);
    struct pass_size size = {plan->tokens / chunks, .logit_rows = 1, .depth = plan->tokens / 2.0};
    double later_seconds = (chunks - 1) * cost_of_pass(model, size).seconds;
    size.cold = true;
    struct pass_estimate first = cost_of_pass(model, size);
    uint64_t held = plan->host_budget ? plan->host_kept + plan->host_expert_cache
                                      : plan->kept + plan->state + plan->expert_cache;
    double fresh_bytes = fmin((double)held, first.bytes_read + (double)plan->state);
    first.seconds += later_seconds + fresh_bytes * cost_model_processor(model)->fresh_byte;
    first.seconds /= plan->tokens;
    return first;
}

/* An estimate with typical routing, and with the two ends of the range of real routing. */
struct routing_cases {
    struct pass_estimate best, typical, worst;
};

static struct routing_cases estimate_cases(struct cost_model model,
                                           struct pass_estimate (*estimate)(const struct cost_model *))
{
    struct routing_cases cases = {.typical = estimate(&model)};
    model.routing = -1;
    cases.best = estimate(&model);
    model.routing = 1;
    cases.worst = estimate(&model);
    return cases;
}

/* Independent doubts add in quadrature, as logarithms. */
static sl_range widen(double low, double typical, double high, double doubt)
{
    if (!typical)
        return (sl_range){0, 0};
    return (sl_range){typical / exp(hypot(log(typical / low), doubt)),
                      typical * exp(hypot(log(high / typical), doubt))};
}

/* The doubts are the routing, the unsteadiness that the probe saw, and the cost model itself. */
static sl_range speed_range(const struct cost_model *model, struct routing_cases cases)
{
    const struct pass_estimate *pass = &cases.typical;
    double disk_seconds = cost_overlap(model->machine->disk, 0, pass->bytes_read);
    double disk_share = disk_seconds / (disk_seconds + pass->compute_seconds);
    double spread =
        disk_share * model->machine->disk.spread + (1 - disk_share) * cost_model_processor(model)->spread;
    return widen(1 / cases.worst.seconds, 1 / pass->seconds, 1 / cases.best.seconds,
                 hypot(spread, SPEED_DOUBT));
}

static void predict_speeds(const struct planner *planner, const sl_plan *plan, sl_prediction *out)
{
    struct cost_model model = cost_model_for(planner, plan);
    struct routing_cases decode = estimate_cases(model, decode_token);
    struct routing_cases prefill = estimate_cases(model, prefill_token);
    const struct pass_estimate *token = &decode.typical;
    double disk = planner->machine.disk.alone;
    *out = (sl_prediction){
        .decode_tok_s = 1 / token->seconds,
        .prefill_tok_s = 1 / prefill.typical.seconds,
        .compute_seconds = token->compute_seconds,
        .read_seconds = token->dense_read_seconds + token->expert_read_seconds,
        .multiply_adds = (uint64_t)token->multiply_adds,
        .bytes_read = (uint64_t)token->bytes_read,
        .expert_hit_rate = token->hit_rate,
        .disk = disk ? disk : NAN,
        .decode_range = speed_range(&model, decode),
        .prefill_range = speed_range(&model, prefill),
        .bytes_read_range = widen(decode.best.bytes_read, token->bytes_read, decode.worst.bytes_read,
                                  plan->experts && !plan->streamed_bytes ? GUESS_DOUBT : 0),
        .expert_hit_range = {decode.worst.hit_rate, decode.best.hit_rate},
        .measured = planner->machine.measured,
    };
}

double prediction_usual_request(const struct planner *planner, const sl_plan *plan)
{
    struct cost_model model = cost_model_for(planner, plan);
    struct pass_size prompt = {USUAL_PROMPT, .logit_rows = 1, .depth = USUAL_PROMPT / 2.0};
    return cost_of_pass(&model, prompt).seconds + USUAL_REPLY * decode_token(&model).seconds;
}

/* A drafter's gain */

/* The best speed-up that a chain of guesses gives, if each is accepted at that rate and only after the one
 * before it. It sets *size to that chain's length, or leaves it alone if no chain beats plain decoding. */
static double best_chain(const struct cost_model *target, const struct spec_prior *prior, uint32_t longest,
                         double acceptance_rate, double plain_tok_s, uint32_t *size)
{
    double step = latency_prior_seconds(prior->drafter, 1), drafting = step;
    if (prior->first_step_rows)
        drafting = latency_prior_seconds(prior->first_step, prior->first_step_rows);
    double best = plain_tok_s, tokens = 1;
    for (uint32_t guesses = 1; guesses <= longest; guesses++, drafting += step) {
        tokens += pow(acceptance_rate, guesses);
        double seconds =
            drafting + tokens * prior->token_seconds + decoding_pass(target, guesses + 1).seconds;
        if (tokens / seconds > best) {
            best = tokens / seconds;
            *size = guesses;
        }
    }
    return best / plain_tok_s;
}

/* The plan with a typical draft model, whose memory the target loses. */
static bool plan_typical_drafter(const struct planner *planner, uint32_t tokens, sl_plan *plan,
                                 uint64_t *bytes)
{
    struct workload w = workload_of(planner->layout);
    double weights = 0;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        weights += w.work.dense[type] + w.work.output[type] + w.experts * w.work.expert[type];
    weights = fmin(fmax(weights * TYPICAL_SHARE, SMALLEST_DRAFTER), LARGEST_DRAFTER);
    *bytes = dtype_bytes(DRAFTER_TYPE, (uint64_t)weights);
    struct planner crowded = *planner;
    uint64_t *budget = planner->gpu ? &crowded.gpu_budget : &crowded.budget;
    *budget = saturating_sub(*budget, *bytes + *bytes / 4); /* with its KV cache, scratch and tokenizer */
    return planner_plan(&crowded, tokens, plan, &(sl_error){0});
}

/* `plan` has the planner's own drafter, if there is room for it. The engine parks a drafter that loses time,
 * so a speed-up is never below 1. */
static sl_drafter_gain predict_gain(const struct planner *planner, sl_plan plan, double plain_tok_s)
{
    sl_drafter_gain gain = {
        .typical = !plan.drafter, .bytes = plan.drafter, .acceptance = ACCEPTANCE_RATES, .speedup = {1, 1}};
    gain.fits = !gain.typical || plan_typical_drafter(planner, plan.tokens, &plan, &gain.bytes);
    if (!gain.fits)
        return gain;
    struct cost_model target = cost_model_for(planner, &plan);
    struct workload typical = workload_of_bytes(DRAFTER_TYPE, (double)gain.bytes, TYPICAL_LAYERS);
    struct spec_prior prior =
        gain.typical ? prediction_prior_for(&target, &typical) : prediction_spec_prior(planner, &plan);
    uint32_t longest = gain.typical ? LONGEST_CHAIN : MIN(plan.draft_size, LONGEST_CHAIN);
    if (prior.first_step_rows > 1)
        longest = MIN(longest, prior.first_step_rows);
    gain.speedup.low = best_chain(&target, &prior, longest, gain.acceptance.low, plain_tok_s, &gain.low_size);
    gain.speedup.high =
        best_chain(&target, &prior, longest, gain.acceptance.high, plain_tok_s, &gain.high_size);
    gain.pays = gain.speedup.high >= WORTHWHILE_SPEEDUP;
    return gain;
}

/* The whole prediction */

static void order_kernels(const struct model_layout *layout, struct probe_order *order)
{
    const struct model_work *work = &layout->work;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        order->types[type] |= work->dense[type] || work->output[type] || work->expert[type];
    order->types[DTYPE_F32] |= work->state > 0;
    order->kv_widths[kv_width_index(layout->kv.bits)] = true;
}

void prediction_order(const struct planner *planner, struct probe_order *order)
{
    order_kernels(planner->layout, order);
    if (planner->draft_model)
        order_kernels(planner->draft_model->layout, order);
    order->types[DRAFTER_TYPE] = true;
}

static bool has_costs(const struct planner *planner)
{
    const struct processor_costs *costs = planner->gpu ? &planner->machine.gpu : &planner->machine.cpu;
    struct probe_order needed = {0};
    prediction_order(planner, &needed);
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        if (needed.types[type] && !linear_cost_at(costs->matmul[type], 1))
            return false;
    return linear_cost_at(costs->attention[kv_width_index(planner->layout->kv.bits)], 1) > 0;
}

bool prediction_make(const struct planner *planner, uint32_t tokens, sl_prediction *out, sl_error *error)
{
    if (!has_costs(planner))
        return FAIL(
            error, SL_ERROR_ARGUMENT,
            "the speeds were measured for another model, device or --kv-bits; measure them for this one");
    /* Without speculation, the drafter's memory goes to the target. */
    struct planner plain = planner_without_drafter(planner);
    uint32_t longest = planner_most_tokens(planner);
    sl_plan plan, plain_plan, longest_plan;
    if (!planner_plan(planner, tokens, &plan, error) || !planner_plan(&plain, tokens, &plain_plan, error) ||
        !planner_plan(&plain, longest, &longest_plan, error))
        return false;
    sl_prediction at_longest;
    predict_speeds(&plain, &longest_plan, &at_longest);
    predict_speeds(&plain, &plain_plan, out);
    out->longest_tokens = longest;
    out->longest_decode_tok_s = at_longest.decode_tok_s;
    out->longest_decode_range = at_longest.decode_range;
    out->drafter = predict_gain(plan.drafter ? planner : &plain, plan, out->decode_tok_s);
    return true;
}
