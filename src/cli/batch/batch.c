/* sluice batch: runs many jobs in one session, so that they share their passes and every read of the weights.
 */
#include "base/ledger.h"
#include "cli/batch/records.h"
#include "cli/output.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_MAX_BATCH = 32,
    /* A shorter common prefix would not fill a page of the prefix cache. */
    MIN_SHARED_PREFIX_BYTES = 256,
    LOG_SECONDS = 60,
};

/* A running job, or a free slot if `job` is NULL. */
struct batch_slot {
    struct batch_run *batch;
    struct batch_job *job;
    uint64_t prompt, prefilled, generated; /* tokens; the prompt's are known once it starts */
};

/* Exponentially decaying sums of seconds, and of the tokens computed in them. */
struct token_rate {
    double seconds, tokens;
};

/* What the speed and the time left are estimated from. A prompt token and a generated token cost differently,
 * so passes with any prefill and passes that only decode are timed apart. */
struct pace {
    uint64_t jobs_left, bytes_waiting;     /* the bytes are those of prompts that are not tokenized yet */
    uint64_t bytes_counted, prompt_tokens; /* of the tokenized prompts, which give the tokens per byte */
    uint64_t prefill_left, prefilling;     /* tokens, and jobs */
    uint64_t generated, generated_by_running, replies;
    struct token_rate prefill, decode;
    double updated_at;
};

struct batch_run {
    const struct arguments *arguments;
    struct console *console;
    struct string prompt; /* `items` is NULL if there is no prompt */
    struct models models;
    sl_plan *plan;
    struct batch_jobs jobs;
    struct records records;
    sl_ceilings *ceilings;
    sl_session *session;
    struct batch_slot slots[MAX_BATCH];
    uint32_t max_running, running;
    size_t total, done_before, done, failed;
    struct pace pace;
    double opened_at, started_at, logged_at;
};

/* Progress */

/* A rate covers about this many recent tokens, since the speed changes as the passes fill up. */
static const double DECAY_TOKENS = 500;

static void rate_add(struct token_rate *rate, double seconds, uint64_t tokens)
{
    double kept = exp(-(double)tokens / DECAY_TOKENS);
    rate->seconds = (rate->seconds + seconds) * kept;
    rate->tokens = (rate->tokens + (double)tokens) * kept;
}

static bool is_prefilling(const struct batch_slot *slot)
{
    return slot->prefilled && !slot->generated;
}

static void pace_update(struct pace *pace, struct batch_slot *slot, const sl_progress *progress, double now)
{
    bool had_prefill = pace->prefilling > 0, is_prefill = progress->stage == SL_STAGE_PREFILL;
    if (is_prefill && !slot->prompt) {
        slot->prompt = progress->total;
        pace->bytes_waiting -= slot->job->bytes;
        pace->bytes_counted += slot->job->bytes;
        pace->prompt_tokens += slot->prompt;
        pace->prefill_left += slot->prompt;
    }
    /* The count can go back, since a job that was preempted for memory recomputes its tokens. */
    uint64_t tokens = saturating_sub(progress->done, is_prefill ? slot->prefilled : slot->generated);
    if (is_prefilling(slot))
        pace->prefilling--;
    if (is_prefill) {
        slot->prefilled += tokens;
        pace->prefill_left -= tokens;
    } else {
        slot->generated += tokens;
        pace->generated += tokens;
        pace->generated_by_running += tokens;
    }
    if (is_prefilling(slot))
        pace->prefilling++;
    rate_add(had_prefill || pace->prefilling ? &pace->prefill : &pace->decode, now - pace->updated_at,
             tokens);
    pace->updated_at = now;
}

/* The mean length of a reply includes the tokens of running jobs, since the finished ones are biased to be
 * short. */
static double tokens_to_generate(const struct pace *pace, uint32_t max_tokens)
{
    double jobs = (double)pace->jobs_left;
    double usual = pace->replies ? jobs * (double)pace->generated / (double)pace->replies : NAN;
    double at_most = max_tokens ? jobs * max_tokens - (double)pace->generated_by_running : NAN;
    return fmin(usual, at_most >= 0 ? at_most : NAN);
}

static double seconds_per_token(struct token_rate rate)
{
    return rate.tokens >= 1 ? rate.seconds / rate.tokens : NAN;
}

/* Returns NaN until enough has been measured. */
static double seconds_left(const struct batch_run *batch)
{
    const struct pace *pace = &batch->pace;
    double prefill = seconds_per_token(pace->prefill), decode = seconds_per_token(pace->decode);
    double uncounted =
        (double)pace->bytes_waiting * (double)pace->prompt_tokens / (double)pace->bytes_counted;
    return ((double)pace->prefill_left + uncounted) * prefill +
           tokens_to_generate(pace, batch->arguments->request.max_tokens) *
               (isnan(decode) ? prefill : decode);
}

/* Such as "3 of 20 jobs done, 1 failed". */
static struct phrase count_text(const struct batch_run *batch)
{
    struct phrase done = phrase("%zu of %zu jobs done", batch->done_before + batch->done, batch->total);
    return batch->failed ? phrase("%s, %zu failed", done.text, batch->failed) : done;
}

static void show_progress(struct batch_run *batch)
{
    struct console *console = batch->console;
    double now = os_seconds();
    if (console->draws_bars ? !console_bar_is_due(console) : now - batch->logged_at < LOG_SECONDS)
        return;
    double left = seconds_left(batch);
    double rate = 1 / seconds_per_token(batch->pace.prefilling ? batch->pace.prefill : batch->pace.decode);
    size_t ended = batch->done_before + batch->done + batch->failed;
    /* The line shows how many jobs run, since a tight budget admits fewer than --max-batch, which is slower.
     */
    size_t running = 0;
    for (size_t i = 0; i < batch->max_running; i++)
        if (batch->slots[i].prefilled)
            running++;
    struct phrase line = count_text(batch);
    if (isfinite(rate))
        line = phrase("%s, %zu running at %.1f tok/s", line.text, running, rate);
    line = phrase("%s%s", line.text, console_time_left(left).text);
    double fraction =
        isfinite(left) ? 1 - left / (now - batch->started_at + left) : (double)ended / (double)batch->total;
    if (console->draws_bars)
        console_draw_bar(console, "batch", fraction, line.text);
    else
        console_notice(console, "%s", line.text);
    batch->logged_at = now;
}

static bool on_progress(void *context, const sl_progress *progress)
{
    struct batch_slot *slot = context;
    pace_update(&slot->batch->pace, slot, progress, os_seconds());
    show_progress(slot->batch);
    return !console_interrupted();
}

static void report_failure(struct batch_run *batch, const struct batch_job *job, const sl_error *error)
{
    if (console_interrupted())
        return;
    console_notice(batch->console, "%s%s: %s", job->path,
                   job->line ? phrase(", line %zu", job->line).text : "", error->message);
    batch->failed++;
}

static const char *truncation_note(const sl_reply *reply)
{
    switch (reply->result->finish) {
    case SL_FINISH_MAX_TOKENS:
        return reply->text_length ? ", cut at the token limit" : ", cut at the token limit before any answer";
    case SL_FINISH_CONTEXT_FULL: return ", cut because the context window is full";
    default: return "";
    }
}

/* Running */

/* Charges the session for the list of jobs, the prompt and `bytes` more. */
static bool reserve_memory(struct batch_run *batch, uint64_t bytes, sl_error *error)
{
    return sl_session_reserve(batch->session, batch->jobs.bytes + batch->prompt.count + bytes, error);
}

static bool submit(struct batch_run *batch, struct batch_slot *slot, sl_error *error)
{
    const struct arguments *arguments = batch->arguments;
    struct batch_job *job = slot->job;
    sl_request request = arguments->request;
    request.context = slot;
    sl_turn turn = {sizeof turn, &request, .reasoning_effort = arguments->reasoning_effort,
                    .on_progress = on_progress};
    if (job->request) {
        /* Lines that differ only in their custom_id are there to get different samples. */
        request.seed ^= job->seed_salt;
        return sl_session_submit_json(batch->session, job->request, job->bytes, &turn, error);
    }
    struct string text = {0};
    bool ok = reserve_memory(batch, READING_COPIES * job->bytes, error) &&
              job_read(job, arguments->encoding, &text, error) &&
              input_compose(batch->prompt.items, &text, error);
    request.prompt = text.items;
    request.prompt_length = text.count;
    ok = ok && sl_session_submit(batch->session, &turn, error);
    free(text.items);
    reserve_memory(batch, 0, error);
    return ok;
}

static void free_slot(struct batch_run *batch, struct batch_slot *slot, bool replied)
{
    struct pace *pace = &batch->pace;
    pace->bytes_waiting -= slot->prompt ? 0 : slot->job->bytes;
    pace->prefill_left -= slot->prompt - slot->prefilled;
    if (is_prefilling(slot))
        pace->prefilling--;
    pace->generated_by_running -= slot->generated;
    if (replied)
        pace->replies++;
    pace->jobs_left--;
    *slot = (struct batch_slot){0};
    batch->running--;
}

static void start_job(struct batch_run *batch, struct batch_job *job)
{
    struct batch_slot *slot = batch->slots;
    while (slot->job)
        slot++;
    *slot = (struct batch_slot){.batch = batch, .job = job};
    batch->running++;
    sl_error error;
    if (submit(batch, slot, &error))
        return;
    report_failure(batch, job, &error);
    free_slot(batch, slot, false);
}

static void end_job(struct batch_run *batch, const sl_reply *reply)
{
    struct batch_slot *slot = reply->context;
    const struct batch_job *job = slot->job;
    free_slot(batch, slot, !reply->error);
    if (!reply->error && reply->result->finish == SL_FINISH_CANCELLED)
        return;
    sl_error error;
    if (reply->error || !records_save(&batch->records, job, reply, batch->started_at - batch->opened_at,
                                      batch->ceilings, &error)) {
        report_failure(batch, job, reply->error ? reply->error : &error);
        return;
    }
    batch->done++;
    batch->logged_at = os_seconds();
    bool shows_time = batch->pace.jobs_left && !batch->console->draws_bars;
    console_notice(batch->console, "%zu of %zu: %s" OUT_SUFFIX ", %zu tokens%s%s",
                   batch->done_before + batch->done, batch->total, job->name, reply->result->count,
                   truncation_note(reply), console_time_left(shows_time ? seconds_left(batch) : NAN).text);
}

static void run_jobs(struct batch_run *batch)
{
    struct batch_jobs *jobs = &batch->jobs;
    batch->logged_at = batch->started_at = os_seconds();
    batch->pace = (struct pace){.jobs_left = jobs->count, .updated_at = batch->started_at};
    for (size_t i = 0; i < jobs->count; i++)
        batch->pace.bytes_waiting += jobs->items[i].bytes;
    for (size_t next = 0;;) {
        while (next < jobs->count && batch->running < batch->max_running && !console_interrupted())
            start_job(batch, &jobs->items[next++]);
        const sl_reply *reply = sl_session_next(batch->session);
        if (!reply)
            return;
        end_job(batch, reply);
        if (batch->records.unwritable)
            return;
    }
}

/* Getting ready */

/* The prompt file is appended to --prompt. Any {text} stays, to be replaced by each job's text. */
static bool read_prompt(struct batch_run *batch, sl_error *error)
{
    const char *typed = batch->arguments->request.prompt, *path = batch->arguments->prompt_file;
    struct string file = {0};
    bool ok = !path || (input_read_prompt(path, batch->arguments, &file, error) &&
                        (file.count || FAIL(error, SL_ERROR_ARGUMENT, "%s is empty; write the prompt in it",
                                            input_name(path))));
    if (ok && typed)
        ok = string_append_text(&batch->prompt, typed, error) &&
             string_append_text(&batch->prompt, path ? input_separator(typed) : "", error);
    ok = ok && (!path || string_append_text(&batch->prompt, file.items, error));
    free(file.items);
    return ok;
}

/* Plans for the budget that the session will have. No observer: the session will give the same notices. */
static sl_plan *make_plan(const struct models *models, sl_error *error)
{
    sl_engine_options options = models->options;
    options.observer = NULL;
    options.budget = budget_within_limit(options.budget, NULL);
    return sl_model_plan(models->model, &options, 0, error);
}

static bool open_model(struct batch_run *batch, sl_error *error)
{
    const struct models *models = &batch->models;
    if (!models_open(&batch->models, sl_model_open, batch->arguments, batch->console, error))
        return false;
    batch->plan = make_plan(models, error);
    /* A session needs a little more than the plan, so only the session's refusal names a budget that works.
     */
    if (!batch->plan && error->status == SL_ERROR_BUDGET)
        sl_session_close(sl_session_open(models->model, &models->options, NULL, error));
    return batch->plan && records_open(&batch->records, batch->arguments, batch->prompt.items, models,
                                       batch->plan->device, error);
}

/* With a GPU, the plan's own budget and shares are of its memory. */
static uint64_t host_budget(const sl_plan *plan)
{
    return plan->host_budget ? plan->host_budget : plan->budget;
}

static uint64_t room_to_read(const sl_plan *plan)
{
    return host_budget(plan) - (plan->host_budget ? plan->smallest_host_budget : plan->runtime + plan->text);
}

/* Drops the finished jobs and the bad ones. Bad files are reported at the start, while the user is still
 * watching. */
static bool find_work(struct batch_run *batch, sl_error *error)
{
    struct batch_jobs *jobs = &batch->jobs;
    if (!jobs_find(jobs, batch->arguments, room_to_read(batch->plan), batch->console, error))
        return false;
    batch->total = jobs->count;
    for (struct batch_job *job = jobs->items; job < jobs->items + jobs->count; job++) {
        bool finished = false;
        if (job->problem) {
            console_notice(batch->console, "%s", job->problem);
            batch->failed++;
        } else if (!records_find(&batch->records, job, &finished, error)) {
            return false;
        }
        if (finished)
            batch->done_before++;
        if (finished || job->problem)
            job_drop(job);
    }
    jobs_compact(jobs);
    if (batch->done_before && jobs->count)
        console_notice(batch->console, "resuming: %zu of %zu jobs are done already", batch->done_before,
                       batch->total);
    if (batch->records.unhashed && jobs->count)
        console_notice(batch->console,
                       "%zu of those are kept from an older Sluice, whose default sampling may have differed",
                       batch->records.unhashed);
    return true;
}

/* Each record has the machine's limits. They are measured before the session opens, while the budget has
 * room. */
static void measure_machine(struct batch_run *batch)
{
    const sl_plan *plan = batch->plan;
    sl_engine_options options = batch->models.options;
    options.observer = NULL;
    options.budget = host_budget(plan) > batch->jobs.bytes ? host_budget(plan) - batch->jobs.bytes : 1;
    double seconds = (double)(plan->dense_bytes + plan->expert_bytes) / 1e10;
    sl_error error;
    batch->ceilings = sl_measure(batch->models.model, &options, fmin(fmax(seconds, 0.005), 0.4), &error);
    if (!batch->ceilings)
        console_notice(batch->console, "the records lack the machine's limits: %s", error.message);
}

static bool prompts_share_prefix(const struct batch_run *batch)
{
    const char *system = batch->arguments->request.system,
               *prompt = batch->prompt.items ? batch->prompt.items : "";
    const char *place = strstr(prompt, TEXT_PLACEHOLDER);
    for (size_t i = 0; i < batch->jobs.count; i++)
        if (batch->jobs.items[i].request)
            return true;
    return (system ? strlen(system) : 0) + (place ? (size_t)(place - prompt) : strlen(prompt)) >=
           MIN_SHARED_PREFIX_BYTES;
}

static bool open_session(struct batch_run *batch, sl_error *error)
{
    batch->max_running = batch->arguments->max_batch ? batch->arguments->max_batch : DEFAULT_MAX_BATCH;
    sl_session_options options = {sizeof options, .max_batch = batch->max_running,
                                  .no_prefix_cache = !prompts_share_prefix(batch)};
    measure_machine(batch);
    batch->session = sl_session_open(batch->models.model, &batch->models.options, &options, error);
    return batch->session && reserve_memory(batch, 0, error);
}

static bool summarize(struct batch_run *batch, sl_error *error)
{
    const char *folder = batch->arguments->output;
    size_t done = batch->done_before + batch->done;
    if (console_interrupted()) {
        console_notice(batch->console, "stopped with %s; the same command resumes", count_text(batch).text);
        return FAIL_CANCELLED(error);
    }
    if (batch->records.unwritable)
        return FAIL(
            error, SL_ERROR_IO,
            "stopped with %s, since %s takes no more results; mend that, and the same command resumes",
            count_text(batch).text, folder);
    if (batch->failed)
        return FAIL(
            error, SL_ERROR_ARGUMENT,
            "%zu of %zu jobs failed, and %zu are in %s; mend those, and the same command runs only them",
            batch->failed, batch->total, done, folder);
    if (batch->total)
        console_notice(batch->console, "%zu of %zu jobs are %sin %s", done, batch->total,
                       batch->done ? "" : "already ", folder);
    else
        console_notice(batch->console, "this shard has no jobs");
    return true;
}

static bool run(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct batch_run batch = {.arguments = arguments, .console = console, .opened_at = os_seconds()};
    bool ok = read_prompt(&batch, error) && output_make_folder(arguments->output, 0777, error) &&
              open_model(&batch, error) && find_work(&batch, error) &&
              (!batch.jobs.count || open_session(&batch, error));
    if (ok && batch.session)
        run_jobs(&batch);
    ok = ok && summarize(&batch, error);
    sl_session_close(batch.session);
    sl_free(batch.ceilings);
    records_close(&batch.records);
    jobs_free(&batch.jobs);
    sl_free(batch.plan);
    models_close(&batch.models);
    free(batch.prompt.items);
    return ok;
}

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (!arguments->files.count)
        return FAIL_USAGE(error, "batch needs files; name them after the model");
    for (size_t i = 0; i < arguments->files.count; i++)
        if (input_is_stdin(arguments->files.items[i]))
            return FAIL_USAGE(error, "batch cannot resume from standard input; save the text in a file");
    if (!arguments->output)
        return FAIL_USAGE(error, "batch needs a folder for its results; give --out DIR");
    return generation_check(arguments, error);
}

static const struct flag work[] = {
    {"--out", "DIR", FLAG_PATH, ARGUMENT(output),
     .help = "The folder for the results. It is made if need be."},
    {"--shard", "I/N", FLAG_SHARD, ARGUMENT(shard),
     .help = "Do only every Nth job, starting with job I. 0/N is the same as N/N."},
    {"--max-batch", "N", FLAG_INTEGER, ARGUMENT(max_batch), .min = 1, .max = MAX_BATCH,
     .help = "Most jobs that share a pass. Default: 32."},
    {"--force", NULL, FLAG_SWITCH, ARGUMENT(force), .help = "Replace results that came from other settings."},
    {0},
};

static const struct flag prompt[] = {
    {"--prompt", "TEXT", FLAG_TEXT, ARGUMENT(request.prompt),
     .help = "What to do with each file. The file's text takes the place of {text}, or else follows. "
             "Default: the file is the whole prompt."},
    {"--prompt-file", "FILE", FLAG_PATH, ARGUMENT(prompt_file),
     .help = "Read that from a text file, or more of it."},
    {"--raw", NULL, FLAG_SWITCH, ARGUMENT(request.raw), .help = "Continue the text, with no chat template."},
    {0},
};

const struct command batch_command = {
    .name = "batch",
    .operand = "MODEL FILE...",
    .summary = "Run a prompt over many files, and resume if interrupted",
    .description =
        "Runs a job for each text file, or for each line of an OpenAI batch file. The jobs share "
        "their passes, and so every read of the weights. Each leaves NAME.out.txt and "
        "NAME.meta.json. The same command resumes after any interruption, and a bad file fails alone.",
    .groups =
        FLAG_GROUPS(FLAG_GROUP("Batch", work), FLAG_GROUP("Prompt", prompt), &input_flags,
                    &conversation_flags, &sampling_flags, &engine_flags, &speculation_flags, &common_flags),
    .examples = {{"sluice batch model.gguf notes/*.txt --prompt \"Summarize this.\" --out done",
                  "Summarize each file. After an interruption, run it again."},
                 {"sluice batch model.gguf requests.jsonl --out done",
                  "Answer the requests of an OpenAI batch file."},
                 {"sluice batch model.gguf requests.jsonl --out done \\\n--shard \"$SLURM_ARRAY_TASK_ID/8\"",
                  "Be one of eight tasks of a Slurm array."}},
    .takes_files = true,
    .fixed_seed = true,
    .check = check,
    .run = run,
};
