#include "base/json/write.h"
#include "base/ledger.h"
#include "cli/args/command.h"
#include "cli/models.h"
#include "cli/term/console.h"
#include "sluice_discovery.h"

#include <inttypes.h>
#include <math.h>

enum { PLAN_VERSION = 1 };

/* The machine is measured for longer, the more that hangs on the answer. */
static const double WEIGHT_BYTES_A_SECOND = 1e9, LEAST_SECONDS = 0.005, MOST_SECONDS = 4;

struct report {
    sl_plan *plan;
    sl_prediction *prediction; /* or NULL */
    uint64_t download_bytes;
};

/* One figure of the plan, in both of its forms. */
struct row {
    const char *key; /* NULL ends a table */
    size_t member;
    const char *label, *meaning;
};

#define PLAN(member) offsetof(sl_plan, member)

static const struct row weights[] = {
    {"dense_bytes", PLAN(dense_bytes), "dense", "used on every pass"},
    {"expert_bytes", PLAN(expert_bytes), "experts", "used when routed to"},
    {"embedding_bytes", PLAN(embedding_bytes), "embeddings", "read a row at a time"},
    {0},
};

static const struct row shares[] = {
    {"runtime", PLAN(runtime), "runtime", "code, libraries and stacks"},
    {"text", PLAN(text), "text", "headers, tokenizer and chat template"},
    {"scratch", PLAN(scratch), "scratch", "activations of one pass"},
    {"state", PLAN(state), "state", "KV cache, recurrent state and a head's context"},
    {"kept", PLAN(kept), "kept", "dense weights that stay in memory"},
    {"ring", PLAN(ring), "ring", "room for dense weights that stream through"},
    {"expert_cache", PLAN(expert_cache), "expert cache", "experts that were used lately"},
    {"drafter", PLAN(drafter), "drafter", "its weights and scratch, and a small model's KV cache"},
    {"unused", PLAN(unused), "unused", "left for a longer conversation"},
    {0},
};

static const struct row host_shares[] = {
    {"host_kept", PLAN(host_kept), "kept", "dense weights that stream to the GPU from memory"},
    {"host_expert_cache", PLAN(host_expert_cache), "expert cache", "experts that the GPU has no room for"},
    {"host_embeddings", PLAN(host_embeddings), "embeddings", "so that no token waits for the disk"},
    {0},
};

static uint64_t bytes_of(const sl_plan *plan, const struct row *row)
{
    return *(const uint64_t *)((const char *)plan + row->member);
}

static void print_rows(const sl_plan *plan, const char *title, const struct row *rows)
{
    uint64_t total = 0;
    for (const struct row *row = rows; row->key; row++)
        total += bytes_of(plan, row);
    printf("\n%-15s %10s\n", title, size_format(total).text);
    for (const struct row *row = rows; row->key; row++)
        if (bytes_of(plan, row))
            printf("  %-13s %10s  %s\n", row->label, size_format(bytes_of(plan, row)).text, row->meaning);
}

/* A prediction is not good for more than two or three digits. */
static struct size_text rate_format(double rate)
{
    struct size_text out = {"unknown"};
    if (isfinite(rate))
        snprintf(out.text, sizeof out.text, "%.*f tok/s", rate < 0.1 ? 3 : rate < 1 ? 2 : rate < 10, rate);
    return out;
}

static void print_prediction(const sl_plan *plan, const sl_prediction *p)
{
    printf("\nPredicted speed on the CPU, without speculation\n");
    printf("  %-11s %12s  %.0f ms of arithmetic a token", "decoding", rate_format(p->decode_tok_s).text,
           p->compute_seconds * 1e3);
    if (p->bytes_read && isfinite(p->disk))
        printf(", %.0f ms of reads", p->read_seconds * 1e3);
    printf("\n  %-11s %12s  a first prompt of %" PRIu32 " tokens\n", "prefill",
           rate_format(p->prefill_tok_s).text, plan->tokens);
    if (!p->bytes_read)
        return;
    printf("  %-11s %12s  a token", "reads", size_format(p->bytes_read).text);
    if (isfinite(p->disk))
        printf(", at %.2f GB/s", p->disk / 1e9);
    if (plan->experts)
        printf("; %.0f%% of expert uses need none", 100 * p->expert_hit_rate);
    putchar('\n');
}

static void print_table(const struct report *report)
{
    const sl_plan *plan = report->plan;
    printf("%s: %" PRIu32 " layers, ", plan->family, plan->layers);
    if (plan->experts)
        printf("%" PRIu32 " of %" PRIu32 " experts active, ", plan->active_experts, plan->experts);
    printf("context window %" PRIu32 "\n", plan->context_window);
    printf("Planned for %" PRIu32 " tokens, with up to %" PRIu32 " prompt tokens or %" PRIu32
           " drafted ones a pass.\n",
           plan->tokens, plan->prefill_chunk, plan->draft_size);
    if (plan->drafter_mode)
        printf("The drafter's mode is %s.\n", plan->drafter_mode);
    print_rows(plan, "Weights", weights);
    print_rows(plan, plan->host_budget ? "GPU budget" : "Budget", shares);
    if (plan->host_kept || plan->host_expert_cache || plan->host_embeddings)
        print_rows(plan, "On the host", host_shares);
    if (report->prediction)
        print_prediction(plan, report->prediction);
    putchar('\n');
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

static void print_prediction_json(struct json_writer *json, const sl_prediction *p)
{
    json_field_number(json, "decode_tok_s", p->decode_tok_s);
    json_field_number(json, "prefill_tok_s", p->prefill_tok_s);
    json_field_number(json, "decode_compute_s", p->compute_seconds);
    json_field_number(json, "decode_read_s", p->read_seconds);
    json_field_count(json, "decode_multiply_adds_per_token", p->multiply_adds);
    json_field_count(json, "decode_bytes_read_per_token", p->bytes_read);
    json_field_number(json, "expert_hit_rate", p->expert_hit_rate);
    json_field_number(json, "disk_bytes_s", p->disk);
}

static void print_json(const struct report *report)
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
    for (const struct row *row = host_shares; row->key; row++)
        json_field_count(json, row->key, bytes_of(plan, row));
    json_field_count(json, "streamed_bytes", plan->streamed_bytes);
    for (const struct row *row = weights; row->key; row++)
        json_field_count(json, row->key, bytes_of(plan, row));
    for (const struct row *row = shares; row->key; row++)
        json_field_count(json, row->key, bytes_of(plan, row));
    json_field_count(json, "download_bytes", report->download_bytes);
    if (report->prediction)
        print_prediction_json(json, report->prediction);
    json_print(json, "}\n");
}

/* The trials take the memory that the plan has for a run. */
static sl_prediction *predict(const struct models *models, const sl_plan *plan, sl_error *error)
{
    double bytes = (double)(plan->dense_bytes + plan->expert_bytes);
    double seconds = fmin(fmax(bytes / WEIGHT_BYTES_A_SECOND, LEAST_SECONDS), MOST_SECONDS);
    sl_speeds *speeds = sl_speeds_measure(models->model, &models->options,
                                          plan->budget - plan->runtime - plan->text, seconds, error);
    sl_prediction *prediction =
        speeds ? sl_predict(models->model, &models->options, plan, speeds, error) : NULL;
    sl_free(speeds);
    return prediction;
}

static bool show_plan(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct models models;
    struct report report = {0};
    bool ok = models_peek(&models, arguments, console, error) &&
              (report.plan = sl_model_plan(models.model, &models.options, arguments->tokens, error)) &&
              (arguments->quick || report.plan->host_budget ||
               (report.prediction = predict(&models, report.plan, error)));
    console_clear_bar(console);
    if (ok) {
        report.download_bytes = sl_model_download_bytes(models.model);
        (arguments->json ? print_json : print_table)(&report);
        if (report.plan->host_budget && !arguments->quick)
            console_notice(console, "speed is not predicted for a GPU; --device cpu gives the CPU's");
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

static const struct example examples[] = {
    {"sluice plan model.gguf --budget 2G --tokens 8000",
     "See whether 2 GiB holds a conversation of 8,000 tokens."},
    {"sluice plan Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M --budget 4G",
     "See how fast a model would run, before downloading it."},
    {0},
};

const struct command plan_command = {
    .name = "plan",
    .operand = "MODEL",
    .summary = "Show where a budget would go, and predict the speed",
    .description =
        "Shows where each byte of a budget would go, and the smallest budget that runs the model. It "
        "then measures this machine for up to 4 seconds, and predicts the speed. Of a model on the hub it "
        "fetches only the headers and the tokenizer.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Plan", flags), &engine_flags, &speculation_flags, &common_flags),
    .check = speculation_check,
    .examples = examples,
    .run = show_plan,
};
