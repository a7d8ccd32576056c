#include "cli/args/command.h"
#include "cli/commands/bench_report.h"
#include "cli/input.h"
#include "cli/models.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { PROMPT_COUNT = 3 };

static const struct prompt {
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

struct effort {
    uint32_t tokens;
    double decode_seconds, measure_seconds;
};

static const struct effort full = {128, 60, 3}, quick = {16, 5, 0.6};

/* A hash of each token's logits. */
struct prints {
    uint64_t *hashes;
    size_t count, capacity;
};

struct bench {
    const struct arguments *arguments;
    struct console *console;
    struct effort effort;
    struct input file;
    struct models models;
    sl_engine *engine;
    bool raw;
    double load_seconds, first_token_at;
    struct bench_run runs[PROMPT_COUNT];
    size_t run_count;
    struct prints drafted[PROMPT_COUNT], latest;
};

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (!arguments->model &&
        (arguments->prompt_file || arguments->drafter || arguments->request.raw || arguments->warm_up ||
         arguments->request.max_tokens || arguments->decode_seconds > 0))
        return FAIL_USAGE(error, "there is no model to run the prompts; name one, or leave their flags out");
    return speculation_check(arguments, error);
}

static bool add_print(struct prints *prints, uint64_t hash)
{
    if (prints->count == prints->capacity) {
        uint64_t *grown = realloc(prints->hashes, (2 * prints->capacity + 256) * sizeof *grown);
        if (!grown)
            return false;
        *prints = (struct prints){grown, prints->count, 2 * prints->capacity + 256};
    }
    prints->hashes[prints->count++] = hash;
    return true;
}

static bool on_logits(void *context, const float *logits, size_t count)
{
    struct bench *bench = context;
    return add_print(&bench->latest, XXH3_64bits(logits, count * sizeof *logits));
}

/* Asked only between passes, since stopping inside one would throw away tokens that it has paid for. */
static bool has_time_left(void *context, const sl_pass *pass)
{
    struct bench *bench = context;
    if (!bench->first_token_at)
        bench->first_token_at = os_seconds() - pass->seconds - pass->draft_seconds;
    return os_seconds() - bench->first_token_at < bench->effort.decode_seconds;
}

static bool is_baseline(const struct bench *bench)
{
    const char *mode = bench->arguments->engine.mode;
    return mode && strcmp(mode, "baseline") == 0;
}

static const sl_result *generate(struct bench *bench, const char *text, size_t length, sl_error *error)
{
    sl_request request = SL_REQUEST_INIT;
    request.prompt = text;
    request.prompt_length = length;
    request.raw = bench->raw;
    request.max_tokens = bench->effort.tokens;
    request.temperature = 0;
    request.context = bench;
    /* With nothing to compare them to, the logits may stay on a GPU. */
    request.on_logits = is_baseline(bench) ? NULL : on_logits;
    request.on_pass = has_time_left;
    bench->latest.count = 0;
    bench->first_token_at = 0;
    const sl_result *result = sl_generate(bench->engine, &request, error);
    if (!result && error->status == SL_ERROR_TEMPLATE && !bench->raw) {
        console_notice(bench->console, "the model has no chat template that works; the prompts are raw");
        request.raw = bench->raw = true;
        result = sl_generate(bench->engine, &request, error);
    }
    return result && (!console_interrupted() || FAIL_CANCELLED(error)) ? result : NULL;
}

static bool run_prompt(struct bench *bench, size_t index, struct metrics *metrics, sl_error *error)
{
    const char *text = bench->arguments->prompt_file ? bench->file.bytes : prompts[index].text;
    size_t length = bench->arguments->prompt_file ? bench->file.length : strlen(text);
    if (bench->arguments->warm_up && !generate(bench, text, length, error))
        return false;
    const sl_result *result = generate(bench, text, length, error);
    metrics->load_seconds = bench->load_seconds;
    return result && metrics_keep(metrics, result, error);
}

static bool run_prompts(struct bench *bench, sl_error *error)
{
    const struct arguments *arguments = bench->arguments;
    if (arguments->prompt_file && !input_read_prompt(arguments->prompt_file, arguments, &bench->file, error))
        return false;
    double start = os_seconds();
    if (models_open(&bench->models, arguments, bench->console, error))
        bench->engine = sl_engine_open(bench->models.model, &bench->models.options, error);
    bench->load_seconds = os_seconds() - start;

    bool ok = bench->engine != NULL;
    bench->run_count = arguments->prompt_file ? 1 : PROMPT_COUNT;
    for (size_t i = 0; ok && i < bench->run_count; i++) {
        bench->runs[i].name = arguments->prompt_file ? "file" : prompts[i].name;
        ok = run_prompt(bench, i, &bench->runs[i].metrics, error);
        bench->drafted[i] = bench->latest;
        bench->latest = (struct prints){0};
    }
    sl_engine_close(bench->engine);
    return ok;
}

static bool are_identical(const struct bench_run *run, const struct prints *drafted,
                          const struct prints *plain)
{
    const sl_result *a = &run->metrics.result, *b = &run->plain.result;
    size_t count = drafted->count < plain->count ? drafted->count : plain->count;
    bool cut_short = a->finish == SL_FINISH_CANCELLED || b->finish == SL_FINISH_CANCELLED;
    return (cut_short || a->count == b->count) &&
           memcmp(a->tokens, b->tokens, count * sizeof *a->tokens) == 0 &&
           memcmp(drafted->hashes, plain->hashes, count * sizeof *plain->hashes) == 0;
}

/* In an engine of its own, so that the weights have the memory that the drafter took. */
static bool run_plain_prompts(struct bench *bench, sl_error *error)
{
    bool drafted = bench->models.drafter != NULL;
    for (size_t i = 0; i < bench->run_count; i++)
        drafted |= bench->runs[i].metrics.result.drafted > 0;
    if (!drafted || is_baseline(bench))
        return true;
    sl_engine_options options = metrics_options(&bench->runs->metrics.result, &bench->models.options);
    options.mode = "baseline";

    bench->engine = sl_engine_open(bench->models.model, &options, error);
    bool ok = bench->engine != NULL;
    for (size_t i = 0; ok && i < bench->run_count; i++) {
        ok = run_prompt(bench, i, &bench->runs[i].plain, error);
        bench->runs[i].identical = ok && are_identical(&bench->runs[i], &bench->drafted[i], &bench->latest);
    }
    sl_engine_close(bench->engine);
    return ok;
}

static bool check_identical(const struct bench *bench, sl_error *error)
{
    for (const struct bench_run *run = bench->runs; run < bench->runs + bench->run_count; run++)
        if (run->plain.result.count && !run->identical && run->metrics.result.accept_top_k == 1)
            return FAIL(error, SL_ERROR_UNSUPPORTED,
                        "speculation changed the output for the %s prompt, which is a bug; report it, and "
                        "use --mode baseline",
                        run->name);
    return true;
}

/* The ceilings come after the prompts, so that their memory is no part of the prompts' peak. */
static bool report(const struct bench *bench, sl_error *error)
{
    const struct arguments *arguments = bench->arguments;
    sl_engine_options options = bench->run_count
                                    ? metrics_options(&bench->runs[0].metrics.result, &arguments->engine)
                                    : arguments->engine;
    sl_ceilings *ceilings = sl_measure(bench->models.model, &options, bench->effort.measure_seconds, error);
    bool ok = ceilings && (!console_interrupted() || FAIL_CANCELLED(error));
    console_clear_bar(bench->console);
    if (ok)
        (arguments->json ? bench_report_json : bench_report_markdown)(
            &(struct bench_report){arguments->model, ceilings, options.read_limit, arguments->warm_up,
                                   bench->runs, bench->run_count});
    sl_free(ceilings);
    return ok;
}

static bool run_bench(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct bench bench = {arguments, console, arguments->quick ? quick : full, .raw = arguments->request.raw};
    if (arguments->request.max_tokens)
        bench.effort.tokens = arguments->request.max_tokens;
    if (arguments->decode_seconds > 0)
        bench.effort.decode_seconds = arguments->decode_seconds;
    bool ok = (!arguments->model || (run_prompts(&bench, error) && run_plain_prompts(&bench, error))) &&
              report(&bench, error) && check_identical(&bench, error);
    for (size_t i = 0; i < bench.run_count; i++) {
        metrics_free(&bench.runs[i].metrics);
        metrics_free(&bench.runs[i].plain);
        free(bench.drafted[i].hashes);
    }
    free(bench.latest.hashes);
    models_close(&bench.models);
    free(bench.file.bytes);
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

static const struct example examples[] = {
    {"sluice bench", "Measure the machine alone."},
    {"sluice bench model.gguf --budget 4G > report.md", "Time a model, and keep the report."},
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
    .examples = examples,
    .run = run_bench,
};
