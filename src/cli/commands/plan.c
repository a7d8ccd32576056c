/* sluice plan: shows where a budget would go, and predicts the speed. */
#include "base/json/write.h"
#include "base/ledger.h"
#include "cli/models.h"
#include "sluice_discovery.h"

#include <inttypes.h>
#include <math.h>

enum { PLAN_VERSION = 1 };

/* The machine is measured for longer, the larger the model. */
static const double WEIGHT_BYTES_A_SECOND = 5e8, LEAST_SECONDS = 0.005, MOST_SECONDS = 4;

struct plan_report {
    sl_plan *plan;
    sl_prediction *prediction;
    bool quick; /* nothing was measured, so the prediction's speeds are left out */
    uint64_t download_bytes;
};

/* One figure of the plan, in both of its forms. */
struct plan_row {
    const char *key; /* NULL ends a table */
    size_t member;
    const char *label, *meaning;
};

#define PLAN(member) offsetof(sl_plan, member)

static const struct plan_row weights[] = {
    {"dense_bytes", PLAN(dense_bytes), "dense", "used on every pass"},
    {"expert_bytes", PLAN(expert_bytes), "experts", "used when routed to"},
    {"embedding_bytes", PLAN(embedding_bytes), "embeddings", "read a row at a time"},
    {0},
};

static const struct plan_row shares[] = {
    {"runtime", PLAN(runtime), "runtime", "code, libraries and stacks"},
    {"text", PLAN(text), "tokenizer", "headers, tokenizer and chat template"},
    {"scratch", PLAN(scratch), "scratch", "activations of one pass"},
    {"state", PLAN(state), "KV cache", "the conversation, with any recurrent state"},
    {"kept", PLAN(kept), "resident", "dense weights that stay in memory"},
    {"ring", PLAN(ring), "stream buffer", "dense weights on their way from the disk"},
    {"expert_cache", PLAN(expert_cache), "expert cache", "experts that were used lately"},
    {"drafter", PLAN(drafter), "drafter", "its weights and scratch, and a small model's KV cache"},
    {"unused", PLAN(unused), "unused", "left for a longer conversation"},
    {0},
};

static const struct plan_row host_shares[] = {
    {"host_kept", PLAN(host_kept), "dense", "dense weights that stream to the GPU from memory"},
    {"host_expert_cache", PLAN(host_expert_cache), "expert cache", "experts that the GPU has no room for"},
    {"host_embeddings", PLAN(host_embeddings), "embeddings", "so that no token waits for the disk"},
    {0},
};

static uint64_t bytes_of(const sl_plan *plan, const struct plan_row *row)
{
    return *(const uint64_t *)((const char *)plan + row->member);
}

static void print_rows(const sl_plan *plan, const char *title, const struct plan_row *rows)
{
    uint64_t total = 0;
    for (const struct plan_row *row = rows; row->key; row++)
        total += bytes_of(plan, row);
    printf("\n%-15s %10s\n", title, size_format(total).text);
    for (const struct plan_row *row = rows; row->key; row++)
        if (bytes_of(plan, row))
            printf("  %-13s %10s  %s\n", row->label, size_format(bytes_of(plan, row)).text, row->meaning);
}

/* A prediction is good for two digits at most. */
static int decimals_for(double value)
{
    return value > 0 && value < 10 ? (int)fmin(ceil(-log10(value)) + 1, 4) : 0;
}

static void print_figure(const char *label, double typical, sl_range range, double scale, const char *unit)
{
    struct phrase figure = {"unknown"};
    int decimals = decimals_for(range.low * scale);
    if (isfinite(typical) && range.low == range.high)
        figure = phrase("%.*f%s", decimals, typical * scale, unit);
    else if (isfinite(typical))
        figure = phrase("%.*f to %.*f%s", decimals, range.low * scale, decimals, range.high * scale, unit);
    printf("  %-12s %19s  ", label, figure.text);
}

static void print_prediction(const struct plan_report *report)
{
    const sl_plan *plan = report->plan;
    const sl_prediction *p = report->prediction;
    if (report->quick && !p->bytes_read)
        return;
    printf("\nPredicted for %s %s, without speculation\n", p->measured || report->quick ? "the" : "a typical",
           plan->host_budget ? "GPU" : "CPU");
    if (!report->quick) {
        print_figure("decoding", p->decode_tok_s, p->decode_range, 1, " tok/s");
        printf("%.0f ms of arithmetic a token", p->compute_seconds * 1e3);
        if (p->read_seconds > 0)
            printf(", %.0f ms of reads", p->read_seconds * 1e3);
        putchar('\n');
        print_figure("prefill", p->prefill_tok_s, p->prefill_range, 1, " tok/s");
        printf("a first prompt of %" PRIu32 " tokens\n", plan->tokens);
    }
    if (p->bytes_read) {
        print_figure("reads", (double)p->bytes_read, p->bytes_read_range, 1.0 / MIB, " MiB");
        printf("from the disk for each token");
        if (isfinite(p->disk) && !report->quick)
            printf(", at %.2f GB/s", p->disk / 1e9);
        putchar('\n');
    }
    if (p->expert_hit_rate < 1) {
        print_figure("expert hits", p->expert_hit_rate, p->expert_hit_range, 100, "%");
        printf("of expert uses are in the cache\n");
    }
}

static void print_longest(const struct plan_report *report)
{
    const sl_prediction *p = report->prediction;
    sl_range speed = p->longest_decode_range;
    printf("The budget holds a conversation of %" PRIu32 " tokens%s", p->longest_tokens,
           p->longest_tokens == report->plan->context_window ? ", the whole context window" : "");
    if (!report->quick && isfinite(speed.low))
        printf("; at its end, %.*f to %.*f tok/s", decimals_for(speed.low), speed.low,
               decimals_for(speed.low), speed.high);
    printf(".\n");
}

static void print_gain(const sl_drafter_gain *gain)
{
    if (isnan(gain->speedup.high))
        return;
    if (gain->typical)
        printf("A small drafter of %s (--drafter) ", size_format(gain->bytes).text);
    else
        printf("The drafter ");
    if (!gain->fits)
        printf("would not fit in this budget.\n");
    else if (!gain->pays)
        printf("would gain nothing here, even with %.0f%% of its guesses accepted.\n",
               100 * gain->acceptance.high);
    else
        printf("would decode %.1f to %.1f times as fast, with %.0f%% to %.0f%% of its\nguesses accepted and "
               "%" PRIu32 " to %" PRIu32 " guesses a pass.\n",
               gain->speedup.low, gain->speedup.high, 100 * gain->acceptance.low, 100 * gain->acceptance.high,
               gain->low_size, gain->high_size);
}

static void print_table(const struct plan_report *report)
{
    const sl_plan *plan = report->plan;
    printf("%s: %" PRIu32 " layers, ", plan->family, plan->layers);
    if (plan->experts)
        printf("%" PRIu32 " of %" PRIu32 " experts active, ", plan->active_experts, plan->experts);
    printf("context window %" PRIu32 "\n", plan->context_window);
    printf("Planned for a conversation of %" PRIu32 " tokens; --tokens changes that.\n", plan->tokens);
    if (plan->drafter_mode)
        printf("The drafter's mode is %s.\n", plan->drafter_mode);
    print_rows(plan, "Weights", weights);
    print_rows(plan, plan->host_budget ? "GPU budget" : "Budget", shares);
    if (plan->host_kept || plan->host_expert_cache || plan->host_embeddings)
        print_rows(plan, "On the host", host_shares);
    print_prediction(report);
    putchar('\n');
    print_longest(report);
    if (!report->quick)
        print_gain(&report->prediction->drafter);
    if (report->download_bytes)
        printf("The weights are still on the hub: %s to download.\n",
               size_format(report->download_bytes).text);
    if (plan->host_budget)
        printf("The host needs a budget of at least %" PRIu64 "M. The rest is of the GPU's.\n",
               divide_up(plan->smallest_host_budget, MIB));
    if (plan->streamed_bytes)
        printf("Each pass reads %s of dense weights.\n", size_format(plan->streamed_bytes).text);
    printf("The smallest budget is %" PRIu64 "M. With %" PRIu64 "M, no weight is read twice.\n",
           divide_up(plan->smallest_budget, MIB), divide_up(plan->resident_budget, MIB));
}

static void print_range_json(struct json_writer *json, const char *key, sl_range range)
{
    json_print(json, ", %s: [%g, %g]", key, range.low, range.high);
}

static void print_speeds_json(struct json_writer *json, const sl_prediction *p)
{
    json_field_bool(json, "measured", p->measured);
    json_field_number(json, "decode_tok_s", p->decode_tok_s);
    print_range_json(json, "decode_tok_s_range", p->decode_range);
    json_field_number(json, "prefill_tok_s", p->prefill_tok_s);
    print_range_json(json, "prefill_tok_s_range", p->prefill_range);
    json_field_number(json, "longest_decode_tok_s", p->longest_decode_tok_s);
    print_range_json(json, "longest_decode_tok_s_range", p->longest_decode_range);
    json_field_number(json, "decode_compute_s", p->compute_seconds);
    json_field_number(json, "decode_read_s", p->read_seconds);
    json_field_number(json, "disk_bytes_s", p->disk);
    const sl_drafter_gain *gain = &p->drafter;
    json_print(json, ", 'drafter_gain': {'bytes': %zu", (size_t)gain->bytes);
    json_field_bool(json, "typical", gain->typical);
    json_field_bool(json, "fits", gain->fits);
    json_field_bool(json, "pays", gain->pays);
    print_range_json(json, "acceptance_rate", gain->acceptance);
    print_range_json(json, "speedup", gain->speedup);
    json_print(json, ", 'draft_size': [%zu, %zu]}", (size_t)gain->low_size, (size_t)gain->high_size);
}

static void print_json(const struct plan_report *report)
{
    const sl_plan *plan = report->plan;
    struct json_writer *json = &(struct json_writer){.stream = stdout};
    json_print(json, "{'version': %zu", (size_t)PLAN_VERSION);
    json_field_text(json, "family", plan->family);
    json_field_count(json, "layers", plan->layers);
    json_field_count(json, "experts", plan->experts);
    json_field_count(json, "active_experts", plan->active_experts);
    json_field_count(json, "context_window", plan->context_window);
    json_field_count(json, "tokens", plan->tokens);
    json_field_count(json, "prefill_chunk", plan->prefill_chunk);
    json_field_count(json, "draft_size", plan->draft_size);
    json_field_text(json, "drafter_mode", plan->drafter_mode ? plan->drafter_mode : "none");
    json_field_count(json, "budget", plan->budget);
    json_field_count(json, "smallest_budget", plan->smallest_budget);
    json_field_count(json, "resident_budget", plan->resident_budget);
    json_field_text(json, "device", plan->device);
    json_field_count(json, "host_budget", plan->host_budget);
    json_field_count(json, "smallest_host_budget", plan->smallest_host_budget);
    for (const struct plan_row *row = host_shares; row->key; row++)
        json_field_count(json, row->key, bytes_of(plan, row));
    json_field_count(json, "streamed_bytes", plan->streamed_bytes);
    for (const struct plan_row *row = weights; row->key; row++)
        json_field_count(json, row->key, bytes_of(plan, row));
    for (const struct plan_row *row = shares; row->key; row++)
        json_field_count(json, row->key, bytes_of(plan, row));
    json_field_count(json, "download_bytes", report->download_bytes);
    const sl_prediction *p = report->prediction;
    json_field_count(json, "longest_tokens", p->longest_tokens);
    json_field_count(json, "decode_multiply_adds_per_token", p->multiply_adds);
    json_field_count(json, "decode_bytes_read_per_token", p->bytes_read);
    print_range_json(json, "decode_bytes_read_per_token_range", p->bytes_read_range);
    json_field_number(json, "expert_hit_rate", p->expert_hit_rate);
    print_range_json(json, "expert_hit_rate_range", p->expert_hit_range);
    if (!report->quick)
        print_speeds_json(json, p);
    json_print(json, "}\n");
}

static sl_prediction *predict_with(const struct models *models, const sl_plan *plan, sl_speeds *speeds,
                                   sl_error *error)
{
    sl_prediction *prediction =
        speeds ? sl_predict(models->model, &models->options, plan, speeds, error) : NULL;
    sl_free(speeds);
    return prediction;
}

/* The probe takes the host memory that the plan has for a run. A busy machine's speeds give way to those that
 * doctor saved, or else to a typical machine's. */
static sl_prediction *measure_and_predict(const struct models *models, const sl_plan *plan,
                                          struct console *console, sl_error *error)
{
    const sl_engine_options *options = &models->options;
    double bytes = (double)(plan->dense_bytes + plan->expert_bytes);
    double seconds = fmin(fmax(bytes / WEIGHT_BYTES_A_SECOND, LEAST_SECONDS), MOST_SECONDS);
    uint64_t memory = plan->host_budget ? plan->host_budget - plan->smallest_host_budget
                                        : plan->budget - plan->runtime - plan->text;
    sl_speeds *speeds = sl_speeds_measure(models->model, options, memory, seconds, error);
    if (speeds || error->status != SL_ERROR_MEMORY)
        return predict_with(models, plan, speeds, error);
    console_notice(console, "%s", error->message);
    sl_prediction *prediction = predict_with(models, plan, sl_speeds_recall(options, error), error);
    if (prediction)
        console_notice(console, "these speeds are from the last run of 'sluice doctor'");
    return prediction ? prediction : predict_with(models, plan, sl_speeds_typical(options, error), error);
}

static bool show_plan(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct models models;
    struct plan_report report = {.quick = arguments->quick};
    if (models_open(&models, sl_model_peek, arguments, console, error))
        report.plan = sl_model_plan(models.model, &models.options, arguments->tokens, error);
    if (report.plan && report.quick)
        report.prediction =
            predict_with(&models, report.plan, sl_speeds_typical(&models.options, error), error);
    else if (report.plan)
        report.prediction = measure_and_predict(&models, report.plan, console, error);
    console_clear_bar(console);
    bool ok = report.prediction != NULL;
    if (ok) {
        report.download_bytes = sl_model_download_bytes(models.model);
        if (arguments->json)
            print_json(&report);
        else
            print_table(&report);
    }
    sl_free(report.prediction);
    sl_free(report.plan);
    models_close(&models);
    return ok;
}

static const struct flag flags[] = {
    {"--tokens", "N", FLAG_INTEGER, ARGUMENT(tokens), .min = 1, .max = INT32_MAX,
     .help = "Tokens to hold, prompt and answer together. Default: a short conversation."},
    {"--quick", NULL, FLAG_SWITCH, ARGUMENT(quick), .help = "Measure nothing, and leave out the speed."},
    {"--json", NULL, FLAG_SWITCH, ARGUMENT(json), .help = "Print JSON, with sizes in bytes."},
    {0},
};

const struct command plan_command = {
    .name = "plan",
    .operand = "MODEL",
    .summary = "Show where a budget would go, and predict the speed",
    .description =
        "Shows where each byte of a budget would go, and the longest conversation that it holds. It then "
        "measures this machine for up to 4 seconds, and predicts the speed and what a drafter would gain. Of "
        "a model on the hub it fetches only the headers and the tokenizer.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Plan", flags), &engine_flags, &speculation_flags, &common_flags),
    .check = speculation_check,
    .examples = {{"sluice plan model.gguf --budget 2G --tokens 8000",
                  "See whether 2 GiB holds a conversation of 8,000 tokens."},
                 {"sluice plan Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M --budget 4G",
                  "See how fast a model would run, before downloading it."}},
    .run = show_plan,
};
