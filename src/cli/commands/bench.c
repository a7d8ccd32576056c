/* sluice bench: measures the machine's ceilings, times a model against them, and checks that speculative
 * decoding changes no logit. */
#include "base/ledger.h"
#include "cli/input.h"
#include "cli/models.h"
#include "cli/term/metrics.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <xxhash.h>

enum { BENCH_VERSION = 1, PROMPT_COUNT = 3, LONGEST_LABEL = 127 };

static const struct bench_prompt {
    const char *name, *text;
} prompts[PROMPT_COUNT] = {
    {"chat",
     "I am moving to a small town by the sea next month, and I know nobody there. I work from home, "
     "I like walking and cooking, and I am shy in large groups. Suggest how I could make a few friends "
     "in my first three months, week by week, and tell me what to do if the first attempts fail.\n"},
    {"code", "Write a Python class for a cache of fixed size that evicts the least recently used entry. It "
             "needs get(key) and put(key, value), both in constant time, and must not use OrderedDict. Add "
             "type hints, then write unit tests for eviction, for updating a key and for a size of one.\n"},
    {"maths",
     "A reservoir holds 9,000 cubic metres and is two thirds full. A stream adds 120 cubic metres an "
     "hour. One gate lets out 200 cubic metres an hour, and a second, opened five hours later, lets "
     "out 150. When is the reservoir one quarter full? Work step by step, and check the answer.\n"},
};

struct bench_effort {
    uint32_t tokens;
    double decode_seconds, measure_seconds;
};

static const struct bench_effort full = {128, 60, 3}, quick = {16, 5, 0.6};

/* One prompt's run on one engine. */
struct bench_run {
    struct metrics metrics;
    struct logit_hashes ARRAY_OF(uint64_t) hashes; /* one for each token */
};

struct bench_state {
    const struct arguments *arguments;
    struct console *console;
    struct bench_effort effort;
    struct string file;
    struct models models;
    bool raw;
    double load_seconds, first_token_at;
    /* `plain` has the same prompts without speculation, and is zeroed if nothing was drafted. */
    struct bench_run runs[PROMPT_COUNT], plain[PROMPT_COUNT], *current;
    size_t run_count;
    sl_ceilings *ceilings;
};

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (!arguments->model &&
        (arguments->prompt_file || arguments->drafter || arguments->request.raw || arguments->warm_up ||
         arguments->request.max_tokens || arguments->decode_seconds > 0))
        return FAIL_USAGE(error, "there is no model to run the prompts; name one, or leave their flags out");
    return speculation_check(arguments, error);
}

static bool on_logits(void *context, const float *logits, size_t count)
{
    struct bench_state *bench = context;
    return ARRAY_PUSH(&bench->current->hashes, XXH3_64bits(logits, count * sizeof *logits), &(sl_error){0});
}

/* The time is checked only between passes, since cancelling a pass would count its time but not its tokens.
 */
static bool has_time_left(void *context, const sl_pass *pass)
{
    struct bench_state *bench = context;
    if (!bench->first_token_at)
        bench->first_token_at = os_seconds() - pass->seconds - pass->draft_seconds;
    return os_seconds() - bench->first_token_at < bench->effort.decode_seconds;
}

static bool is_baseline(const struct bench_state *bench)
{
    return text_equals(bench->arguments->engine.mode, "baseline");
}

static const char *prompt_name(const struct bench_state *bench, size_t index)
{
    return bench->arguments->prompt_file ? "file" : prompts[index].name;
}

static const sl_result *generate(struct bench_state *bench, sl_engine *engine, size_t index, sl_error *error)
{
    sl_request request = SL_REQUEST_INIT;
    request.prompt = bench->arguments->prompt_file ? bench->file.items : prompts[index].text;
    request.prompt_length = strlen(request.prompt);
    request.raw = bench->raw;
    request.max_tokens = bench->effort.tokens;
    request.temperature = 0;
    request.context = bench;
    /* With nothing to compare them to, the logits may stay on a GPU. */
    request.on_logits = is_baseline(bench) ? NULL : on_logits;
    request.on_pass = has_time_left;
    bench->current->hashes.count = 0;
    bench->first_token_at = 0;
    const sl_result *result = sl_generate(engine, &request, error);
    if (!result && error->status == SL_ERROR_TEMPLATE && !bench->raw) {
        console_notice(bench->console, "the model has no chat template that works; the prompts are raw");
        request.raw = bench->raw = true;
        result = sl_generate(engine, &request, error);
    }
    return result && (!console_interrupted() || FAIL_CANCELLED(error)) ? result : NULL;
}

/* Runs each prompt, and closes the engine, which is NULL if it did not open. */
static bool run_prompts(struct bench_state *bench, sl_engine *engine, struct bench_run *runs, sl_error *error)
{
    bool ok = engine != NULL;
    for (size_t i = 0; ok && i < bench->run_count; i++) {
        bench->current = &runs[i];
        runs[i].metrics.load_seconds = bench->load_seconds;
        ok = !bench->arguments->warm_up || generate(bench, engine, i, error);
        const sl_result *result = ok ? generate(bench, engine, i, error) : NULL;
        ok = result && metrics_copy_result(&runs[i].metrics, result, error);
    }
    sl_engine_close(engine);
    return ok;
}

static bool run_model(struct bench_state *bench, sl_error *error)
{
    const struct arguments *arguments = bench->arguments;
    struct models *models = &bench->models;
    if (arguments->prompt_file && !input_read_prompt(arguments->prompt_file, arguments, &bench->file, error))
        return false;
    double start = os_seconds();
    if (!models_open(models, sl_model_open, arguments, bench->console, error))
        return false;
    sl_engine *engine = sl_engine_open(models->model, &models->options, error);
    bench->load_seconds = os_seconds() - start;
    bench->run_count = arguments->prompt_file ? 1 : PROMPT_COUNT;
    if (!run_prompts(bench, engine, bench->runs, error))
        return false;

    bool drafted = models->drafter != NULL;
    for (size_t i = 0; i < bench->run_count; i++)
        drafted |= bench->runs[i].metrics.result.drafted > 0;
    if (!drafted || is_baseline(bench))
        return true;
    /* The plain runs get a new engine, in which the weights have the memory that the drafter took. */
    sl_engine_options options = metrics_options(&bench->runs->metrics.result, &models->options);
    options.mode = "baseline";
    return run_prompts(bench, sl_engine_open(models->model, &options, error), bench->plain, error);
}

/* Whether a prompt gave the same tokens and logits with and without speculation, as far as both runs went. */
static bool is_identical(const struct bench_state *bench, size_t index)
{
    const struct bench_run *run = &bench->runs[index], *plain = &bench->plain[index];
    const sl_result *a = &run->metrics.result, *b = &plain->metrics.result;
    size_t count = MIN(run->hashes.count, plain->hashes.count);
    bool cut_short = a->finish == SL_FINISH_CANCELLED || b->finish == SL_FINISH_CANCELLED;
    return (cut_short || a->count == b->count) &&
           memcmp(a->tokens, b->tokens, count * sizeof *a->tokens) == 0 &&
           memcmp(run->hashes.items, plain->hashes.items, count * sizeof *run->hashes.items) == 0;
}

static bool check_identical(const struct bench_state *bench, sl_error *error)
{
    for (size_t i = 0; i < bench->run_count; i++)
        if (bench->plain[i].metrics.result.count && !is_identical(bench, i) &&
            bench->runs[i].metrics.result.accept_top_k == 1)
            return FAIL(error, SL_ERROR_UNSUPPORTED,
                        "speculation changed the output for the %s prompt, which is a bug; report it, and "
                        "use --mode baseline",
                        prompt_name(bench, i));
    return true;
}

/* The report. It is meant to be shared, so it names no folder, user or host. */

/* Text that needs no escaping in a Markdown table. */
static struct phrase make_label(const char *text, size_t length)
{
    struct phrase label = phrase("%.*s", (int)MIN(length, LONGEST_LABEL), text);
    for (char *c = label.text; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr(" ._:+-@()", *c))
            *c = '?';
    return label;
}

static struct phrase model_label(const char *name)
{
    size_t end = strlen(name);
    while (end && name[end - 1] == '/')
        end--;
    size_t start = end;
    while (start && name[start - 1] != '/')
        start--;
    return make_label(name + start, end - start);
}

static struct phrase cpu_label(void)
{
    char line[256], name[sizeof line] = "";
    FILE *file = fopen("/proc/cpuinfo", "re");
    while (file && !*name && fgets(line, sizeof line, file))
        sscanf(line, "model name : %255[^\n]", name);
    if (file)
        fclose(file);
    struct utsname system;
    if (!*name)
        snprintf(name, sizeof name, "%s", uname(&system) == 0 ? system.machine : "unknown");
    return make_label(name, strlen(name));
}

static void print_machine(const struct bench_state *bench)
{
    const sl_ceilings *ceilings = bench->ceilings;
    printf("## Sluice %s on %s\n\n", sl_version(), cpu_label().text);
    printf("Threads: %" PRIu32 ". Kernels: %s. I/O: %s. Budget: %s.", ceilings->threads, ceilings->kernels,
           ceilings->io, size_format(ceilings->budget).text);
    if (bench->arguments->engine.read_limit)
        printf(" Read limit: %s a second.", size_format(bench->arguments->engine.read_limit).text);
    if (bench->arguments->engine.link_limit)
        printf(" Link limit: %s a second.", size_format(bench->arguments->engine.link_limit).text);
    puts("\n\n| Ceiling | Rate | Measured by |\n| --- | ---: | --- |");
    printf("| Disk | %.2f GB/s | Reading %s |\n", ceilings->disk / 1e9,
           bench->arguments->model ? "the model's file" : "a temporary file");
    if (ceilings->link > 0)
        printf("| Link | %.1f GB/s | Sending to the GPU from pinned memory |\n", ceilings->link / 1e9);
    printf("| Memory | %.1f GB/s | Reading %s with all threads |\n", ceilings->memory / 1e9,
           size_format(ceilings->memory_span).text);
    const char *kernel = "The best of Sluice's kernels, on data in the cache";
    printf("| Integer multiply-adds | %.1f G/s | %s |\n", ceilings->integer_multiply_adds / 1e9, kernel);
    printf("| Float multiply-adds | %.1f G/s | %s |\n", ceilings->float_multiply_adds / 1e9, kernel);
}

static void print_stage(const struct bench_state *bench, size_t index, sl_stage which)
{
    const sl_result *result = &bench->runs[index].metrics.result;
    struct stage_metrics stage = metrics_stage(result, bench->ceilings, which);
    if (!stage.tokens || !stage.limit)
        return;
    printf("| %s | %s | %zu | %.2f | %s | %.2f | ", prompt_name(bench, index), stage.name, stage.tokens,
           (double)stage.tokens / stage.seconds, size_format(stage.bytes_read / stage.tokens).text,
           (double)stage.bytes_read / stage.seconds / 1e9);
    if (which == SL_STAGE_DECODE && result->expert_uses)
        printf("%.1f%% ", 100 * (double)result->expert_hits / (double)result->expert_uses);
    printf("| %s | %.0f%% |\n", stage.limit, 100 * stage.share);
}

static double decode_rate(const struct bench_run *run)
{
    struct stage_metrics stage = metrics_stage(&run->metrics.result, NULL, SL_STAGE_DECODE);
    return stage.tokens ? (double)stage.tokens / stage.seconds : NAN;
}

static void print_speculation(const struct bench_state *bench)
{
    uint32_t top_k = bench->runs->metrics.result.accept_top_k;
    if (top_k > 1)
        printf("\n**Lossy:** drafts were accepted from the model's top %" PRIu32 ".\n", top_k);
    const char *heading = "\n| Speculation on | Tokens a pass | Plain tok/s | Speed-up | Output |\n| --- | "
                          "---: | ---: | ---: | --- |\n";
    for (size_t i = 0; i < bench->run_count; i++) {
        double plain = decode_rate(&bench->plain[i]), speedup = decode_rate(&bench->runs[i]) / plain;
        if (!isfinite(speedup))
            continue;
        const char *difference = top_k > 1 ? "lossy" : "DIFFERENT";
        printf("%s| %s | %.2f | %.2f | %.2fx | %s |\n", heading, prompt_name(bench, i),
               metrics_tokens_per_pass(&bench->runs[i].metrics.result), plain, speedup,
               is_identical(bench, i) ? "identical" : difference);
        heading = "";
    }
}

static void print_markdown(const struct bench_state *bench)
{
    print_machine(bench);
    if (!bench->run_count)
        return;
    printf("\n### %s\n\n", model_label(bench->arguments->model).text);
    puts(
        "| Prompt | Stage | Tokens | tok/s | Read a token | Disk GB/s | Expert hits | Limit | Share of it |\n"
        "| --- | --- | ---: | ---: | ---: | ---: | ---: | --- | ---: |");
    for (size_t i = 0; i < bench->run_count; i++) {
        print_stage(bench, i, SL_STAGE_PREFILL);
        print_stage(bench, i, SL_STAGE_DECODE);
    }
    print_speculation(bench);
    printf("\nPeak memory: %s. %s\n",
           size_format(bench->runs[bench->run_count - 1].metrics.result.peak_rss).text,
           bench->arguments->warm_up ? "Each prompt ran once before it was timed."
                                     : "The first prompt started with no weights in memory.");
}

static void print_json(const struct bench_state *bench)
{
    const sl_ceilings *ceilings = bench->ceilings;
    struct json_writer *json = &(struct json_writer){.stream = stdout};
    json_print(json, "{'version': %zu", (size_t)BENCH_VERSION);
    json_field_text(json, "sluice", sl_version());
    json_field_text(json, "cpu", cpu_label().text);
    json_field_text(json, "model",
                    bench->arguments->model ? model_label(bench->arguments->model).text : NULL);
    json_field_count(json, "threads", ceilings->threads);
    json_field_text(json, "kernels", ceilings->kernels);
    json_field_text(json, "io", ceilings->io);
    json_field_count(json, "budget_bytes", ceilings->budget);
    metrics_write_ceilings(json, ceilings);
    json_field_count(json, "memory_span_bytes", ceilings->memory_span);
    json_print(json, ", 'runs': [");
    for (size_t i = 0; i < bench->run_count; i++) {
        const struct bench_run *run = &bench->runs[i], *plain = &bench->plain[i];
        json_next(json);
        json_print(json, "{'name': %s", prompt_name(bench, i));
        metrics_write_fields(json, &run->metrics, ceilings);
        json_field_number(json, "plain_decode_tok_s", decode_rate(plain));
        json_field_number(json, "speedup", decode_rate(run) / decode_rate(plain));
        if (plain->metrics.result.count)
            json_field_bool(json, "identical", is_identical(bench, i));
        else
            json_field_text(json, "identical", NULL);
        json_print(json, "}");
    }
    json_print(json, "]}\n");
}

/* The ceilings are measured after the prompts, so that their memory is no part of the prompts' peak. */
static bool report(struct bench_state *bench, sl_error *error)
{
    const struct arguments *arguments = bench->arguments;
    sl_engine_options options = arguments->engine;
    if (bench->run_count)
        options = metrics_options(&bench->runs[0].metrics.result, &options);
    bench->ceilings = sl_measure(bench->models.model, &options, bench->effort.measure_seconds, error);
    bool ok = bench->ceilings && (!console_interrupted() || FAIL_CANCELLED(error));
    console_clear_bar(bench->console);
    if (ok && arguments->json)
        print_json(bench);
    else if (ok)
        print_markdown(bench);
    return ok;
}

static bool run_bench(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct bench_state bench = {.arguments = arguments,
                                .console = console,
                                .effort = arguments->quick ? quick : full,
                                .raw = arguments->request.raw};
    if (arguments->request.max_tokens)
        bench.effort.tokens = arguments->request.max_tokens;
    if (arguments->decode_seconds > 0)
        bench.effort.decode_seconds = arguments->decode_seconds;
    bool ok = (!arguments->model || run_model(&bench, error)) && report(&bench, error) &&
              check_identical(&bench, error);
    for (size_t i = 0; i < bench.run_count; i++) {
        free(bench.runs[i].metrics.tokens);
        free(bench.runs[i].hashes.items);
        free(bench.plain[i].metrics.tokens);
        free(bench.plain[i].hashes.items);
    }
    sl_free(bench.ceilings);
    models_close(&bench.models);
    free(bench.file.items);
    return ok;
}

static const struct flag report_flags[] = {
    {"--quick", NULL, FLAG_SWITCH, ARGUMENT(quick), .help = "Generate fewer tokens, and measure briefly."},
    {"--json", NULL, FLAG_SWITCH, ARGUMENT(json), .help = "Print JSON and not Markdown."},
    {0},
};

static const struct flag prompt_flags[] = {
    {"--prompt-file", "FILE", FLAG_PATH, ARGUMENT(prompt_file),
     .help = "Run this prompt and not the built-in ones."},
    {"--raw", NULL, FLAG_SWITCH, ARGUMENT(request.raw), .help = "Use no chat template."},
    {"--max-tokens", "N", FLAG_INTEGER, ARGUMENT(request.max_tokens), .min = 1, .max = INT32_MAX,
     .help = "Most tokens to generate for a prompt. Default: 128, or 16 with --quick."},
    {"--max-seconds", "S", FLAG_REAL, ARGUMENT(decode_seconds), .max = 86400,
     .help = "Stop a reply this long after its first token. Default: 60, or 5 with --quick."},
    {"--warm-up", NULL, FLAG_SWITCH, ARGUMENT(warm_up),
     .help = "Run each prompt once before timing it, which loads the weights that it needs."},
    {0},
};

const struct command bench_command = {
    .name = "bench",
    .operand = "[MODEL]",
    .summary = "Measure the machine's limits, and how near a model comes to them",
    .description =
        "Measures the ceilings of the disk, the memory and the arithmetic. With a model, it also runs "
        "chat, code and maths prompts, and says which limit binds and how much of it they reach. If anything "
        "was drafted, it runs them again without speculation, and compares speed and output.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Report", report_flags), FLAG_GROUP("Prompts", prompt_flags),
                          &input_flags, &engine_flags, &speculation_flags, &common_flags),
    .check = check,
    .examples = {{"sluice bench", "Measure the machine alone."},
                 {"sluice bench model.gguf --budget 4G > report.md", "Time a model, and keep the report."}},
    .run = run_bench,
};
