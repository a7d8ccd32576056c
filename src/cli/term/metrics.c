#include "cli/term/metrics.h"

#include "base/ledger.h"
#include "base/names.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { METRICS_VERSION = 1, PASS_VERSION = 1 };

static double ratio(uint64_t count, double whole)
{
    return whole > 0 ? (double)count / whole : NAN;
}

bool metrics_copy_result(struct metrics *metrics, const sl_result *result, sl_error *error)
{
    sl_token *tokens = allocate(result->prompt_count + result->count, sizeof *tokens, error);
    if (!tokens)
        return false;
    memcpy(tokens, result->prompt_tokens, result->prompt_count * sizeof *tokens);
    if (result->count)
        memcpy(tokens + result->prompt_count, result->tokens, result->count * sizeof *tokens);
    metrics->result = *result;
    metrics->tokens = tokens;
    metrics->result.prompt_tokens = tokens;
    metrics->result.tokens = tokens + result->prompt_count;
    return true;
}

sl_engine_options metrics_options(const sl_result *result, const sl_engine_options *given)
{
    sl_engine_options options = *given;
    options.budget = result->budget;
    options.io = result->io;
    options.device = result->gpu_budget ? "cuda" : "cpu";
    options.gpu_budget = result->gpu_budget;
    options.observer = NULL; /* the engine has given the reader's notices already */
    return options;
}

/* The first token comes out of the prefill. */
static size_t decoded(const sl_result *result)
{
    return result->count ? result->count - 1 : 0;
}

struct stage_metrics metrics_stage(const sl_result *result, const sl_ceilings *ceilings, sl_stage which)
{
    struct stage_metrics stage = {.name = "decode",
                                  .tokens = decoded(result),
                                  .seconds = result->decode_seconds,
                                  .bytes_read = result->decode_bytes_read,
                                  .work = result->decode_work};
    if (which == SL_STAGE_PREFILL)
        stage = (struct stage_metrics){.name = "prefill",
                                       .tokens = result->count ? result->prompt_count : 0,
                                       .seconds = result->prefill_seconds,
                                       .bytes_read = result->prefill_bytes_read,
                                       .work = result->prefill_work};
    stage.share = NAN;
    if (ceilings)
        stage.limit = limit_names[sl_verdict(ceilings, result, which, &stage.share)];
    return stage;
}

static void print_stage(FILE *stream, struct stage_metrics stage)
{
    if (!stage.tokens || stage.seconds <= 0)
        return;
    fprintf(stream, "%-8s %zu token%s in %.2f s, %.2f tok/s, read %s (%s a token)", stage.name, stage.tokens,
            stage.tokens == 1 ? "" : "s", stage.seconds, ratio(stage.tokens, stage.seconds),
            size_format(stage.bytes_read).text, size_format(stage.bytes_read / stage.tokens).text);
    if (stage.limit)
        fprintf(stream, ", %.0f%% of the %s limit", 100 * stage.share, stage.limit);
    fputc('\n', stream);
}

double metrics_tokens_per_pass(const sl_result *result)
{
    return ratio(decoded(result), (double)result->decode_passes);
}

static double estimated_speedup(const sl_result *result)
{
    if (!result->decode_passes)
        return NAN;
    return result->drafted ? result->plain_seconds / result->decode_seconds : 1;
}

static void print_drafts(const sl_result *result, FILE *stream)
{
    if (result->drafted)
        fprintf(stream,
                "drafts   %.2f tokens a pass, %.0f%% of %" PRIu64
                " accepted, an estimated %.2f times plain decoding\n",
                metrics_tokens_per_pass(result),
                100 * ratio(decoded(result) - result->decode_passes, (double)result->drafted),
                result->drafted, estimated_speedup(result));
    if (result->accept_top_k > 1)
        fprintf(stream, "lossy    drafts were accepted from the model's top %" PRIu32 "\n",
                result->accept_top_k);
}

void metrics_print_summary(const struct metrics *metrics, const sl_request *sampling,
                           const sl_ceilings *ceilings, FILE *stream)
{
    const sl_result *result = &metrics->result;
    print_stage(stream, metrics_stage(result, ceilings, SL_STAGE_PREFILL));
    print_stage(stream, metrics_stage(result, ceilings, SL_STAGE_DECODE));
    print_drafts(result, stream);
    if (ceilings)
        fprintf(
            stream,
            "limits   disk %.2f GB/s, memory %.1f GB/s, %.0f G integer and %.0f G float multiply-adds/s\n",
            ceilings->disk / 1e9, ceilings->memory / 1e9, ceilings->integer_multiply_adds / 1e9,
            ceilings->float_multiply_adds / 1e9);
    if (ceilings && ceilings->link > 0)
        fprintf(stream, "         link to the GPU %.1f GB/s\n", ceilings->link / 1e9);
    if (result->expert_uses)
        fprintf(stream, "experts  %.1f%% of uses needed no read\n",
                100 * ratio(result->expert_hits, (double)result->expert_uses));
    fprintf(stream, "memory   peak %s, budget %s\n", size_format(result->peak_rss).text,
            size_format(result->budget).text);
    if (result->gpu_budget)
        fprintf(stream,
                "gpu      budget %s; while decoding, %s was sent and the CPU ran %" PRIu64 " experts\n",
                size_format(result->gpu_budget).text, size_format(result->decode_work.link_bytes).text,
                result->decode_cpu_experts);
    fprintf(stream,
            "sampling temperature %g, top-k %" PRId32 ", top-p %g, min-p %g\n"
            "         penalties: repetition %g, presence %g, frequency %g\n",
            sampling->temperature, sampling->top_k, sampling->top_p, sampling->min_p,
            sampling->repetition_penalty, sampling->presence_penalty, sampling->frequency_penalty);
    fprintf(stream, "run      kernels %s, io %s, threads %" PRIu32 ", seed %" PRIu64 ", finish %s\n",
            result->kernels, result->io, result->threads, metrics->seed, finish_names[result->finish]);
}

/* JSON */

static void write_stage_fields(struct json_writer *json, const sl_result *result, const sl_ceilings *ceilings,
                               sl_stage which)
{
    struct stage_metrics stage = metrics_stage(result, ceilings, which);
    const char *name = stage.name;
    json_field_count(json, phrase("%s_bytes_read", name).text, stage.bytes_read);
    json_field_count(json, phrase("%s_memory_bytes", name).text, stage.work.memory_bytes);
    json_field_count(json, phrase("%s_link_bytes", name).text, stage.work.link_bytes);
    json_field_count(json, phrase("%s_integer_multiply_adds", name).text, stage.work.integer_multiply_adds);
    json_field_count(json, phrase("%s_float_multiply_adds", name).text, stage.work.float_multiply_adds);
    json_field_number(json, phrase("%s_bytes_read_per_token", name).text,
                      ratio(stage.bytes_read, (double)stage.tokens));
    json_field_number(json, phrase("%s_disk_bytes_s", name).text,
                      stage.tokens ? ratio(stage.bytes_read, stage.seconds) : NAN);
    json_field_text(json, phrase("%s_limit", name).text, stage.limit);
    json_field_number(json, phrase("%s_limit_share", name).text, stage.share);
    for (sl_limit limit = SL_LIMIT_DISK; limit <= SL_LIMIT_LINK; limit++)
        json_field_number(json, phrase("%s_%s_share", name, limit_names[limit]).text,
                          ceilings ? sl_share(ceilings, result, which, limit) : NAN);
}

static void write_tokens(struct json_writer *json, const char *key, const sl_token *tokens, size_t count)
{
    json_print(json, ", %s: [", key);
    for (size_t i = 0; i < count; i++)
        json_print(json, i ? ", %zu" : "%zu", (size_t)tokens[i]);
    json_print(json, "]");
}

void metrics_write_ceilings(struct json_writer *json, const sl_ceilings *ceilings)
{
    json_field_number(json, "disk_ceiling_bytes_s", ceilings ? ceilings->disk : NAN);
    json_field_number(json, "link_ceiling_bytes_s", ceilings && ceilings->link > 0 ? ceilings->link : NAN);
    json_field_number(json, "memory_ceiling_bytes_s", ceilings ? ceilings->memory : NAN);
    json_field_number(json, "integer_ceiling_multiply_adds_s",
                      ceilings ? ceilings->integer_multiply_adds : NAN);
    json_field_number(json, "float_ceiling_multiply_adds_s", ceilings ? ceilings->float_multiply_adds : NAN);
}

void metrics_write_fields(struct json_writer *json, const struct metrics *metrics,
                          const sl_ceilings *ceilings)
{
    const sl_result *result = &metrics->result;
    json_field_text(json, "finish_reason", finish_names[result->finish]);
    json_field_count(json, "prompt_tokens", result->prompt_count);
    json_field_number(json, "load_s", metrics->load_seconds);
    json_field_number(json, "ttft_s", result->prefill_seconds);
    json_field_number(json, "prefill_tok_s",
                      ratio(result->prompt_count - result->cached_tokens, result->prefill_seconds));
    json_field_number(json, "decode_tok_s",
                      decoded(result) ? ratio(decoded(result), result->decode_seconds) : NAN);
    write_stage_fields(json, result, ceilings, SL_STAGE_PREFILL);
    write_stage_fields(json, result, ceilings, SL_STAGE_DECODE);
    json_field_number(json, "expert_hit_rate", ratio(result->expert_hits, (double)result->expert_uses));
    json_field_count(json, "prefill_cpu_experts", result->prefill_cpu_experts);
    json_field_count(json, "decode_cpu_experts", result->decode_cpu_experts);
    json_field_number(json, "tokens_per_pass", metrics_tokens_per_pass(result));
    json_field_count(json, "drafted_tokens", result->drafted);
    json_field_number(json, "draft_s", result->draft_seconds);
    json_field_number(json, "estimated_speedup", estimated_speedup(result));
    json_field_count(json, "accept_top_k", result->accept_top_k);
    json_field_bool(json, "lossy_drafts", result->accept_top_k > 1);
    json_field_count(json, "peak_rss_bytes", result->peak_rss);
    json_field_count(json, "budget_bytes", result->budget);
    json_field_count(json, "gpu_budget_bytes", result->gpu_budget);
    json_field_text(json, "kernels", result->kernels);
    json_field_text(json, "io", result->io);
    json_field_count(json, "threads", result->threads);
    json_field_count(json, "seed", metrics->seed);
    write_tokens(json, "prompt_token_ids", result->prompt_tokens, result->prompt_count);
    write_tokens(json, "token_ids", result->tokens, result->count);
}

void metrics_print_json(const struct metrics *metrics, const sl_ceilings *ceilings, FILE *stream)
{
    struct json_writer *json = &(struct json_writer){.stream = stream};
    json_print(json, "{'version': %zu", (size_t)METRICS_VERSION);
    metrics_write_ceilings(json, ceilings);
    metrics_write_fields(json, metrics, ceilings);
    json_print(json, "}\n");
}

void metrics_print_pass(const sl_pass *pass, FILE *stream)
{
    struct json_writer *json = &(struct json_writer){.stream = stream};
    json_print(json, "{'version': %zu", (size_t)PASS_VERSION);
    json_field_count(json, "context", pass->context);
    json_field_count(json, "rows", pass->rows);
    json_field_count(json, "tokens", pass->tokens);
    json_field_number(json, "pass_s", pass->seconds);
    json_field_number(json, "disk_wait_s", pass->disk_wait_seconds);
    json_field_count(json, "bytes_read", pass->bytes_read);
    json_field_count(json, "draft_steps", pass->draft_steps);
    json_field_number(json, "draft_steps_s", pass->draft_step_seconds);
    json_field_number(json, "draft_s", pass->draft_seconds);
    json_print(json, "}\n");
}
