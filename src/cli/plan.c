#include "command.h"
#include "console.h"
#include "json_line.h"
#include "models.h"
#include "size.h"

#include <inttypes.h>

enum { PLAN_VERSION = 1 };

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
    {"state", PLAN(state), "state", "KV cache and recurrent state"},
    {"kept", PLAN(kept), "kept", "dense weights that stay in memory"},
    {"ring", PLAN(ring), "ring", "room for dense weights that stream through"},
    {"expert_cache", PLAN(expert_cache), "expert cache", "experts that were used lately"},
    {"drafter", PLAN(drafter), "drafter", "its weights, KV cache and scratch"},
    {"unused", PLAN(unused), "unused", "left for a longer conversation"},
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

static void print_table(const sl_plan *plan)
{
    printf("%s: %" PRIu32 " layers, ", plan->family, plan->layers);
    if (plan->experts)
        printf("%" PRIu32 " of %" PRIu32 " experts active, ", plan->active_experts, plan->experts);
    printf("context window %" PRIu32 "\n", plan->context_window);
    printf("Planned for %" PRIu32 " tokens, with up to %" PRIu32 " prompt tokens or %" PRIu32
           " drafted ones a pass.\n",
           plan->tokens, plan->prefill_chunk, plan->draft_size);
    print_rows(plan, "Weights", weights);
    print_rows(plan, "Budget", shares);
    putchar('\n');
    if (plan->streamed_bytes)
        printf("Each pass reads %s of dense weights.\n", size_format(plan->streamed_bytes).text);
    printf("The smallest budget is %s. With %s, no weight is read twice.\n",
           size_format_flag(plan->smallest_budget).text, size_format_flag(plan->resident_budget).text);
}

static void print_json(const sl_plan *plan)
{
    json_line_open(stdout, PLAN_VERSION);
    json_line_word(stdout, "family", plan->family);
    json_line_count(stdout, "layers", plan->layers);
    json_line_count(stdout, "experts", plan->experts);
    json_line_count(stdout, "active_experts", plan->active_experts);
    json_line_count(stdout, "context_window", plan->context_window);
    json_line_count(stdout, "tokens", plan->tokens);
    json_line_count(stdout, "prefill_chunk", plan->prefill_chunk);
    json_line_count(stdout, "draft_size", plan->draft_size);
    json_line_count(stdout, "budget", plan->budget);
    json_line_count(stdout, "smallest_budget", plan->smallest_budget);
    json_line_count(stdout, "resident_budget", plan->resident_budget);
    json_line_count(stdout, "streamed_bytes", plan->streamed_bytes);
    for (const struct row *row = weights; row->key; row++)
        json_line_count(stdout, row->key, bytes_of(plan, row));
    for (const struct row *row = shares; row->key; row++)
        json_line_count(stdout, row->key, bytes_of(plan, row));
    json_line_close(stdout);
}

static bool show_plan(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct models models;
    sl_plan *plan = models_open(&models, arguments, console, error)
                        ? sl_model_plan(models.model, &models.options, arguments->tokens, error)
                        : NULL;
    bool ok = plan;
    console_clear_bar(console);
    if (ok)
        (arguments->json ? print_json : print_table)(plan);
    sl_free(plan);
    models_close(&models);
    return ok;
}

static const struct flag flags[] = {
    {"--tokens", "N", FLAG_INTEGER, ARGUMENT(tokens), .least = 1, .most = INT32_MAX,
     .help = "Tokens to hold, prompt and answer together. Default: a short conversation."},
    {"--json", NULL, FLAG_SWITCH, ARGUMENT(json), .help = "Print JSON, with sizes in bytes."},
    {0},
};

const struct command plan_command = {
    .name = "plan",
    .operand = "MODEL",
    .summary = "Show where a budget would go, and the smallest that runs",
    .description =
        "Shows where each byte of a budget would go, and the smallest budget that runs the model. It "
        "reads only the model's headers.",
    .groups = (const struct flag_group *const[]){&(const struct flag_group){"Plan", flags}, &engine_flags,
                                                 &speculation_flags, &common_flags, NULL},
    .check = speculation_check,
    .run = show_plan,
};
