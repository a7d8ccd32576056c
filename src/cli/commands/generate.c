/* sluice generate: answers one prompt, and writes the reports that its flags ask for. */
#include "base/file.h"
#include "cli/input.h"
#include "cli/models.h"
#include "cli/output.h"
#include "cli/term/metrics.h"
#include "sluice_chat.h"
#include "sluice_discovery.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HOW_TO_PROMPT "give the prompt with --prompt TEXT, with --prompt-file FILE or through a pipe"

struct generate_run {
    struct reply_view view; /* first, so that the run is also the context of the view's callbacks */
    const struct arguments *arguments;
    struct console *console;
    struct string prompt;
    struct output logits, metrics, passes;
    struct models models;
    sl_engine *engine;
    struct metrics measured;
    sl_ceilings *ceilings;
    sl_request sampling; /* the settings in force */
    sl_error cut;        /* set if the budget cut the reply short */
};

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (!generation_check(arguments, error))
        return false;
    if (!arguments->request.prompt && !arguments->prompt_file && isatty(STDIN_FILENO))
        return FAIL_USAGE(error, "there is no prompt; " HOW_TO_PROMPT);
    const char *outputs[] = {arguments->logits_out, arguments->metrics_json, arguments->passes_out};
    for (size_t i = 0; i < COUNT_OF(outputs); i++)
        if (!output_check(outputs[i], arguments->model, arguments->prompt_file, error) ||
            (arguments->drafter && !output_check(outputs[i], arguments->drafter, NULL, error)))
            return false;
    return true;
}

static bool check_distinct(const struct output *a, const struct output *b, const char *flags, sl_error *error)
{
    return !a->target || !b->target || strcmp(a->target, b->target) != 0 ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s both name %s; change one", flags, a->path);
}

static bool check_on_disk(const struct output *logits, sl_error *error)
{
    struct stat status;
    if (!logits->stream || fstat(fileno(logits->stream), &status) != 0 || !S_ISREG(status.st_mode))
        return true;
    return !disk_file_system(fileno(logits->stream)).in_memory ||
           FAIL(error, SL_ERROR_ARGUMENT,
                "%s is kept in memory, where logits would break the budget; give --logits-out a file on a "
                "disk, or a pipe",
                logits->path);
}

static bool open_outputs(struct generate_run *run, sl_error *error)
{
    const char *logits = run->arguments->logits_out;
    /* If the logits go to stdout, the answer must not be mixed in with them. */
    run->view = (struct reply_view){run->console,
                                    .hides_answer = logits && path_is_descriptor(logits, STDOUT_FILENO)};
    return output_open(&run->logits, logits, error) && check_on_disk(&run->logits, error) &&
           output_open(&run->metrics, run->arguments->metrics_json, error) &&
           output_open(&run->passes, run->arguments->passes_out, error) &&
           check_distinct(&run->logits, &run->metrics, "--logits-out and --metrics-json", error) &&
           check_distinct(&run->logits, &run->passes, "--logits-out and --passes-out", error) &&
           check_distinct(&run->metrics, &run->passes, "--metrics-json and --passes-out", error);
}

static bool read_prompt(struct generate_run *run, sl_error *error)
{
    const char *typed = run->arguments->request.prompt, *path = run->arguments->prompt_file;
    if (typed && !path)
        return string_append_text(&run->prompt, typed, error);
    if (!input_read_prompt(path, run->arguments, &run->prompt, error))
        return false;
    if (!run->prompt.count)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is empty; " HOW_TO_PROMPT, input_name(path));
    return input_compose(typed, &run->prompt, error);
}

/* Beside --prompt, standard input is not read. That would hang a script whose pipe stays open, and eat the
 * input of a `while read` loop. */
static void mention_unread_input(const struct generate_run *run)
{
    const char *typed = run->arguments->request.prompt, *path = run->arguments->prompt_file;
    bool was_read = path ? input_is_stdin(path) || path_is_descriptor(path, STDIN_FILENO) : !typed;
    if (!was_read && input_stdin_pending())
        console_notice(run->console, "standard input is not part of the prompt; %s",
                       path ? "put its text in the prompt's file" : "add it with --prompt-file -");
}

static bool on_logits(void *context, const float *logits, size_t count)
{
    struct generate_run *run = context;
    return output_write(&run->logits, logits, count * sizeof *logits, &run->view.write_error);
}

static bool on_pass(void *context, const sl_pass *pass)
{
    struct generate_run *run = context;
    metrics_print_pass(pass, run->passes.stream);
    return true;
}

/* Even an empty answer is a line. */
static void end_text(struct reply_view *view, bool succeeded)
{
    reply_view_end(view);
    if (succeeded && !view->has_answer && !view->hides_answer && !view->write_error.status &&
        !console_interrupted()) {
        putchar('\n');
        console_flush(&view->write_error);
    }
}

/* This runs after the engine has closed, so that it disturbs neither the timings nor the budget, and never
 * for much longer than the generation took. The answer is already out, so a failure is only a notice. */
static void measure_machine(struct generate_run *run)
{
    const sl_result *result = &run->measured.result;
    sl_engine_options options = metrics_options(result, &run->arguments->engine);
    double seconds = (result->prefill_seconds + result->decode_seconds) / 2;
    sl_error error;
    run->ceilings = sl_measure(run->models.model, &options, fmin(fmax(seconds, 0.005), 0.4), &error);
    if (!run->ceilings && error.status != SL_ERROR_CANCELLED)
        console_notice(run->console, "the metrics lack the machine's limits: %s", error.message);
}

static bool report(struct generate_run *run, sl_error *error)
{
    const sl_result *result = &run->measured.result;
    size_t held = result->prompt_count + result->count;
    console_clear_bar(run->console);
    if (result->finish == SL_FINISH_CONTEXT_FULL)
        console_notice(
            run->console,
            "stopped at %zu tokens because the context window is full; shorten the prompt or raise "
            "--context-window",
            held);
    if (result->finish == SL_FINISH_MAX_TOKENS && run->view.in_reasoning && !run->view.has_answer)
        console_notice(run->console, "the reasoning used up --max-tokens before any answer; raise it");
    if ((run->arguments->metrics || run->metrics.stream) && !run->arguments->no_ceilings &&
        !console_interrupted())
        measure_machine(run);
    if (run->arguments->metrics)
        metrics_print_summary(&run->measured, &run->sampling, run->ceilings, stderr);

    if (console_interrupted())
        return FAIL_CANCELLED(error);
    if (!output_commit(&run->logits, error) || !output_commit(&run->passes, error))
        return false;
    if (run->metrics.stream)
        metrics_print_json(&run->measured, run->ceilings, run->metrics.stream);
    if (!output_commit(&run->metrics, error))
        return false;
    *error = run->cut;
    return !run->cut.status;
}

static bool answer(struct generate_run *run, sl_error *error)
{
    double start = os_seconds();
    if (models_open(&run->models, sl_model_open, run->arguments, run->console, error))
        run->engine = sl_engine_open(run->models.model, &run->models.options, error);
    if (!run->engine)
        return false;

    sl_request request = run->arguments->request;
    request.prompt = run->prompt.items;
    request.prompt_length = run->prompt.count;
    request.context = run;
    request.on_text = reply_view_text;
    request.on_logits = run->logits.stream ? on_logits : NULL;
    request.on_pass = run->passes.stream ? on_pass : NULL;
    run->sampling = request;
    sl_turn turn = {sizeof turn, &request, .reasoning_effort = run->arguments->reasoning_effort,
                    .on_reasoning = reply_view_reasoning};
    run->measured = (struct metrics){.seed = request.seed, .load_seconds = os_seconds() - start};
    mention_unread_input(run);
    if (!sl_model_sampling(run->models.model, &run->sampling, error) ||
        !sl_session_submit(run->engine, &turn, error))
        return false;
    const sl_reply *reply = sl_session_next(run->engine);
    end_text(&run->view, !reply->error);
    if (run->view.write_error.status && run->view.write_error.status != SL_ERROR_CANCELLED) {
        *error = run->view.write_error;
        return false;
    }
    if (reply->error) {
        run->cut = *reply->error;
        *error = run->cut;
    }
    /* The reports of a reply that was cut are still wanted. */
    return (!reply->error || reply->result->finish == SL_FINISH_BUDGET_FULL) &&
           metrics_copy_result(&run->measured, reply->result, error);
}

static bool generate(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct generate_run run = {.arguments = arguments, .console = console};
    bool ok = open_outputs(&run, error) && read_prompt(&run, error) && answer(&run, error);
    sl_engine_close(run.engine);
    ok = ok && report(&run, error);
    sl_free(run.ceilings);
    free(run.measured.tokens);
    models_close(&run.models);
    output_close(&run.passes);
    output_close(&run.metrics);
    output_close(&run.logits);
    free(run.prompt.items);
    return ok;
}

static const struct flag prompt[] = {
    {"--prompt", "TEXT", FLAG_TEXT, ARGUMENT(request.prompt), .help = "The prompt. Default: standard input."},
    {"--prompt-file", "FILE", FLAG_PATH, ARGUMENT(prompt_file),
     .help = "Read the prompt from a text file, or from standard input for -. With --prompt, the file takes "
             "the place of {text} in that, or else follows it."},
    {"--raw", NULL, FLAG_SWITCH, ARGUMENT(request.raw),
     .help = "Continue the prompt as it is, with no chat template. It may spell control tokens."},
    {0},
};

static const struct flag reports[] = {
    {"--metrics", NULL, FLAG_SWITCH, ARGUMENT(metrics),
     .help = "Show speed, reads, memory, sampling and the limit that binds on standard error."},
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

const struct command generate_command = {
    .name = "generate",
    .operand = "MODEL",
    .summary = "Answer a prompt",
    .description = "Answers a prompt within a memory budget, and writes the text to standard output as it "
                   "comes. Reasoning goes to standard error.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Prompt", prompt), &input_flags, &conversation_flags, &sampling_flags,
                          &engine_flags, &speculation_flags, FLAG_GROUP("Reports", reports), &common_flags),
    .takes_prompt = true,
    .check = check,
    .examples = {{"sluice generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt \"Who are you?\"",
                  "Download a small model and ask it something."},
                 {"sluice generate model.gguf --budget 4G --prompt-file question.txt --metrics",
                  "Run a large model in 4 GiB, and see what limits its speed."},
                 {"git diff | sluice generate model.gguf --prompt \"Review this.\" --prompt-file -",
                  "Ask about what comes through a pipe."}},
    .run = generate,
};
