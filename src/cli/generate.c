#include "command.h"
#include "failure.h"
#include "foreign.h"
#include "input.h"
#include "metrics.h"
#include "models.h"
#include "output.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HOW_TO_PROMPT "give the prompt with --prompt TEXT, with --prompt-file FILE or through a pipe"

struct generation {
    const struct arguments *arguments;
    struct console *console;
    struct input prompt; /* unless it is on the command line */
    struct output logits, metrics, passes;
    struct models models;
    sl_engine *engine;
    struct metrics figures;
    sl_ceilings *ceilings;
    bool prints_text;
    char last_byte;   /* of the text so far; 0 before any */
    sl_error stopped; /* why a callback ended the generation */
};

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (!prompt_check(arguments, error))
        return false;
    if (!arguments->request.prompt && !arguments->prompt_file && isatty(STDIN_FILENO))
        return FAIL_USAGE(error, "there is no prompt; " HOW_TO_PROMPT);
    const char *outputs[] = {arguments->logits_out, arguments->metrics_json, arguments->passes_out};
    for (size_t i = 0; i < sizeof outputs / sizeof *outputs; i++)
        if (!output_check(outputs[i], arguments->model, arguments->prompt_file, error) ||
            (arguments->drafter && !output_check(outputs[i], arguments->drafter, NULL, error)))
            return false;
    return speculation_check(arguments, error);
}

static bool check_apart(const struct output *a, const struct output *b, const char *flags, sl_error *error)
{
    return !a->target || !b->target || strcmp(a->target, b->target) != 0 ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s both name %s; change one", flags, a->path);
}

static bool open_outputs(struct generation *run, sl_error *error)
{
    const char *logits = run->arguments->logits_out;
    /* Text between the rows would ruin both. */
    run->prints_text = !logits || !output_is_descriptor(logits, STDOUT_FILENO);
    return output_open(&run->logits, logits, error) &&
           output_open(&run->metrics, run->arguments->metrics_json, error) &&
           output_open(&run->passes, run->arguments->passes_out, error) &&
           check_apart(&run->logits, &run->metrics, "--logits-out and --metrics-json", error) &&
           check_apart(&run->logits, &run->passes, "--logits-out and --passes-out", error) &&
           check_apart(&run->metrics, &run->passes, "--metrics-json and --passes-out", error);
}

static bool read_prompt(struct generation *run, sl_error *error)
{
    const char *path = run->arguments->prompt_file;
    if (run->arguments->request.prompt)
        return true;
    if (!input_read_prompt(path, run->arguments, &run->prompt, error))
        return false;
    return run->prompt.length ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s is empty; " HOW_TO_PROMPT, input_name(path));
}

static bool on_text(void *context, const char *text, size_t length)
{
    struct generation *run = context;
    if (length && run->prints_text) {
        console_clear_bar(run->console);
        foreign_write(stdout, text, length);
        run->last_byte = text[length - 1] ? text[length - 1] : ' ';
    }
    return console_flush(&run->stopped) && !console_interrupted();
}

static bool on_logits(void *context, const float *logits, size_t count)
{
    struct generation *run = context;
    return output_write(&run->logits, logits, count * sizeof *logits, &run->stopped);
}

static bool on_pass(void *context, const sl_pass *pass)
{
    struct generation *run = context;
    metrics_print_pass(pass, run->passes.stream);
    return true;
}

static sl_request make_request(struct generation *run)
{
    sl_request request = run->arguments->request;
    request.prompt_length = request.prompt ? strlen(request.prompt) : run->prompt.length;
    request.prompt = request.prompt ? request.prompt : run->prompt.bytes;
    request.context = run;
    request.on_text = on_text;
    request.on_logits = run->logits.stream ? on_logits : NULL;
    request.on_pass = run->passes.stream ? on_pass : NULL;
    return request;
}

/* A terminal has just echoed ^C, so its line is open whatever the text ended with. */
static void end_line(struct generation *run, bool succeeded)
{
    bool open = run->last_byte ? run->last_byte != '\n' : succeeded;
    if (!run->stopped.status && (open || (console_interrupted() && isatty(STDOUT_FILENO))))
        on_text(run, "\n", 1);
}

/* After the engine has closed, so that neither its timings nor its budget are disturbed; and never for much
 * longer than it ran. The answer is out, so a failure here costs only the verdict. */
static void measure_machine(struct generation *run)
{
    const sl_result *result = &run->figures.result;
    sl_engine_options options = metrics_options(result, &run->arguments->engine);
    double seconds = (result->prefill_seconds + result->decode_seconds) / 2;
    sl_error error;
    run->ceilings = sl_measure(run->models.model, &options, fmin(fmax(seconds, 0.005), 0.4), &error);
    if (!run->ceilings && error.status != SL_ERROR_CANCELLED)
        console_notice(run->console, "the metrics lack the machine's limits: %s", error.message);
}

static bool report(struct generation *run, sl_error *error)
{
    const sl_result *result = &run->figures.result;
    size_t held = result->prompt_count + result->count;
    console_clear_bar(run->console);
    if (result->finish == SL_FINISH_CONTEXT_FULL)
        console_notice(
            run->console,
            "stopped at %zu tokens because the context window is full; shorten the prompt or raise "
            "--context-window",
            held);
    if (result->finish == SL_FINISH_BUDGET_FULL)
        console_notice(run->console, "stopped at %zu tokens because the budget is full; raise --budget",
                       held);
    if ((run->arguments->metrics || run->metrics.stream) && !run->arguments->no_ceilings &&
        !console_interrupted())
        measure_machine(run);
    if (run->arguments->metrics)
        metrics_print_summary(&run->figures, run->ceilings, stderr);

    if (console_interrupted())
        return FAIL_CANCELLED(error);
    if (!output_commit(&run->logits, error) || !output_commit(&run->passes, error))
        return false;
    if (run->metrics.stream)
        metrics_print_json(&run->figures, run->ceilings, run->metrics.stream);
    return output_commit(&run->metrics, error);
}

static bool answer(struct generation *run, sl_error *error)
{
    double start = console_seconds();
    if (models_open(&run->models, run->arguments, run->console, error))
        run->engine = sl_engine_open(run->models.model, &run->models.options, error);
    if (!run->engine)
        return false;

    sl_request request = make_request(run);
    run->figures = (struct metrics){.seed = request.seed, .load_seconds = console_seconds() - start};
    const sl_result *result = sl_generate(run->engine, &request, error);
    end_line(run, result);
    if (run->stopped.status && run->stopped.status != SL_ERROR_CANCELLED) {
        *error = run->stopped;
        return false;
    }
    return result && metrics_keep(&run->figures, result, error);
}

static bool generate(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct generation run = {.arguments = arguments, .console = console};
    bool ok = open_outputs(&run, error) && read_prompt(&run, error) && answer(&run, error);
    sl_engine_close(run.engine);
    ok = ok && report(&run, error);
    sl_free(run.ceilings);
    metrics_free(&run.figures);
    models_close(&run.models);
    output_close(&run.passes);
    output_close(&run.metrics);
    output_close(&run.logits);
    free(run.prompt.bytes);
    return ok;
}

static const struct flag prompt[] = {
    {"--prompt", "TEXT", FLAG_TEXT, ARGUMENT(request.prompt), .help = "The prompt. Default: standard input."},
    {"--prompt-file", "FILE", FLAG_PATH, ARGUMENT(prompt_file), .help = "Read the prompt from a text file."},
    {"--system", "TEXT", FLAG_TEXT, ARGUMENT(request.system), .help = "A system message before the prompt."},
    {"--raw", NULL, FLAG_SWITCH, ARGUMENT(request.raw),
     .help = "Continue the prompt as it is, with no chat template. It may spell control tokens."},
    {"--no-thinking", NULL, FLAG_SWITCH, ARGUMENT(request.no_thinking),
     .help = "Ask the chat template to switch reasoning off."},
    {0},
};

static const struct flag reports[] = {
    {"--metrics", NULL, FLAG_SWITCH, ARGUMENT(metrics),
     .help = "Show speed, reads, memory and the limit that binds on standard error."},
    {"--metrics-json", "FILE", FLAG_PATH, ARGUMENT(metrics_json),
     .help = "Write the metrics and the token ids as JSON."},
    {"--no-ceilings", NULL, FLAG_SWITCH, ARGUMENT(no_ceilings),
     .help = "Leave the machine's limits out of the metrics, which saves up to 0.4 seconds."},
    {"--logits-out", "FILE", FLAG_PATH, ARGUMENT(logits_out),
     .help = "Write the logits as float32, one vocabulary row a generated token."},
    {"--passes-out", "FILE", FLAG_PATH, ARGUMENT(passes_out),
     .help = "Write the rows, yield and time of each decoding pass as JSON Lines."},
    {0},
};

static const struct example examples[] = {
    {"sluice generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt \"Who are you?\"",
     "Download a small model and ask it something."},
    {"sluice generate model.gguf --budget 4G --prompt-file question.txt --metrics",
     "Run a large model in 4 GiB, and see what limits its speed."},
    {"git diff | sluice generate model.gguf --system \"Write a commit message.\"",
     "Take the prompt from a pipe."},
    {0},
};

const struct command generate_command = {
    .name = "generate",
    .operand = "MODEL",
    .summary = "Answer a prompt",
    .description =
        "Answers a prompt within a memory budget, and writes the text to standard output as it comes.",
    .groups =
        (const struct flag_group *const[]){
            &(const struct flag_group){"Prompt", prompt},
            &input_flags,
            &sampling_flags,
            &engine_flags,
            &speculation_flags,
            &(const struct flag_group){"Reports", reports},
            &common_flags,
            NULL,
        },
    .check = check,
    .examples = examples,
    .run = generate,
};
