#include "bench_report.h"
#include "command.h"
#include "failure.h"
#include "input.h"

#include <stdlib.h>
#include <string.h>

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

struct bench {
    const struct arguments *arguments;
    struct console *console;
    struct effort effort;
    struct input file;
    sl_model *model;
    sl_engine *engine;
    bool raw;
    double load_seconds, first_token_at;
    struct bench_run runs[PROMPT_COUNT];
    size_t run_count;
};

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (!arguments->model && (arguments->prompt_file || arguments->request.raw || arguments->warm_up ||
                              arguments->request.max_tokens || arguments->decode_seconds > 0))
        return FAIL_USAGE(error, "there is no model to run the prompts; name one, or leave their flags out");
    return true;
}

static bool has_time_left(void *context, const float *logits, size_t count)
{
    (void)logits, (void)count;
    struct bench *bench = context;
    double now = console_seconds();
    if (bench->first_token_at == 0)
        bench->first_token_at = now;
    return now - bench->first_token_at < bench->effort.decode_seconds;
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
    request.on_logits = has_time_left;
    bench->first_token_at = 0;
    const sl_result *result = sl_generate(bench->engine, &request, error);
    if (!result && error->status == SL_ERROR_TEMPLATE && !bench->raw) {
        console_notice(bench->console, "the model has no chat template that works; the prompts are raw");
        request.raw = bench->raw = true;
        result = sl_generate(bench->engine, &request, error);
    }
    return result && (!console_interrupted() || FAIL_CANCELLED(error)) ? result : NULL;
}

static bool run_prompt(struct bench *bench, const char *name, const char *text, size_t length,
                       sl_error *error)
{
    if (bench->arguments->warm_up && !generate(bench, text, length, error))
        return false;
    const sl_result *result = generate(bench, text, length, error);
    struct bench_run *run = &bench->runs[bench->run_count++];
    *run = (struct bench_run){name, {.load_seconds = bench->load_seconds}};
    return result && metrics_keep(&run->metrics, result, error);
}

static bool run_prompts(struct bench *bench, sl_error *error)
{
    const struct arguments *arguments = bench->arguments;
    if (arguments->prompt_file &&
        !input_read_text(arguments->prompt_file, bench->console, &bench->file, error))
        return false;
    double start = console_seconds();
    bench->model = sl_model_open(arguments->model, &bench->console->observer, error);
    bench->engine = bench->model ? sl_engine_open(bench->model, &arguments->engine, error) : NULL;
    bench->load_seconds = console_seconds() - start;

    bool ok = bench->engine != NULL;
    if (arguments->prompt_file)
        ok = ok && run_prompt(bench, "file", bench->file.bytes, bench->file.length, error);
    else
        for (size_t i = 0; ok && i < PROMPT_COUNT; i++)
            ok = run_prompt(bench, prompts[i].name, prompts[i].text, strlen(prompts[i].text), error);
    sl_engine_close(bench->engine);
    return ok;
}

/* The ceilings come after the prompts, so that their memory is no part of the prompts' peak. */
static bool report(const struct bench *bench, sl_error *error)
{
    const struct arguments *arguments = bench->arguments;
    sl_engine_options options = bench->run_count
                                    ? metrics_options(&bench->runs[0].metrics.result, &arguments->engine)
                                    : arguments->engine;
    sl_ceilings *ceilings = sl_measure(bench->model, &options, bench->effort.measure_seconds, error);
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
    bool ok = (!arguments->model || run_prompts(&bench, error)) && report(&bench, error);
    for (size_t i = 0; i < bench.run_count; i++)
        metrics_free(&bench.runs[i].metrics);
    sl_model_close(bench.model);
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
    {"--max-tokens", "N", FLAG_INTEGER, ARGUMENT(request.max_tokens), .least = 1, .most = INT32_MAX,
     .help = "Most tokens to generate for a prompt. Default: 128, or 16 with --quick."},
    {"--max-seconds", "S", FLAG_REAL, ARGUMENT(decode_seconds), .most = 86400,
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
        "chat, code and maths prompts, and says which limit binds and how much of it they reach.",
    .groups = (const struct flag_group *const[]){&(const struct flag_group){"Report", report_flags},
                                                 &(const struct flag_group){"Prompts", prompt_flags},
                                                 &engine_flags, &common_flags, NULL},
    .check = check,
    .run = run_bench,
};
