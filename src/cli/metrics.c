#include "metrics.h"

#include "json_line.h"
#include "size.h"

#include <inttypes.h>
#include <math.h>

enum { METRICS_VERSION = 1 };

static const char *const finishes[] = {
    [SL_FINISH_END_OF_TEXT] = "end_of_text", [SL_FINISH_STOP_STRING] = "stop_string",
    [SL_FINISH_MAX_TOKENS] = "max_tokens",   [SL_FINISH_CONTEXT_FULL] = "context_full",
    [SL_FINISH_BUDGET_FULL] = "budget_full", [SL_FINISH_CANCELLED] = "cancelled",
};

static double ratio(uint64_t count, double whole)
{
    return whole > 0 ? (double)count / whole : NAN;
}

/* The first token comes out of the prefill. */
static size_t decoded(const sl_result *result)
{
    return result->count ? result->count - 1 : 0;
}

static void print_stage(FILE *stream, const char *name, size_t tokens, double seconds, uint64_t bytes)
{
    if (tokens && seconds > 0)
        fprintf(stream, "%-8s %zu token%s in %.2f s, %.2f tok/s, read %s (%s a token)\n", name, tokens,
                tokens == 1 ? "" : "s", seconds, ratio(tokens, seconds), size_format(bytes).text,
                size_format(bytes / tokens).text);
}

void metrics_print_summary(const struct metrics *metrics, FILE *stream)
{
    const sl_result *result = metrics->result;
    print_stage(stream, "prefill", result->count ? result->prompt_count : 0, result->prefill_seconds,
                result->prefill_bytes_read);
    print_stage(stream, "decode", decoded(result), result->decode_seconds, result->decode_bytes_read);
    if (result->expert_uses)
        fprintf(stream, "experts  %.1f%% of uses needed no read\n",
                100 * ratio(result->expert_hits, (double)result->expert_uses));
    fprintf(stream, "memory   peak %s, budget %s\n", size_format(result->peak_rss).text,
            size_format(result->budget).text);
    fprintf(stream, "run      kernels %s, io %s, threads %" PRIu32 ", seed %" PRIu64 ", finish %s\n",
            result->kernels, result->io, result->threads, metrics->seed, finishes[result->finish]);
}

void metrics_print_json(const struct metrics *metrics, FILE *stream)
{
    const sl_result *result = metrics->result;
    json_line_open(stream, METRICS_VERSION);
    json_line_word(stream, "finish_reason", finishes[result->finish]);
    json_line_count(stream, "prompt_tokens", result->prompt_count);
    json_line_real(stream, "load_s", metrics->load_seconds);
    json_line_real(stream, "ttft_s", result->prefill_seconds);
    json_line_real(stream, "prefill_tok_s", ratio(result->prompt_count, result->prefill_seconds));
    json_line_real(stream, "decode_tok_s",
                   decoded(result) ? ratio(decoded(result), result->decode_seconds) : NAN);
    json_line_count(stream, "prefill_bytes_read", result->prefill_bytes_read);
    json_line_count(stream, "decode_bytes_read", result->decode_bytes_read);
    json_line_real(stream, "expert_hit_rate", ratio(result->expert_hits, (double)result->expert_uses));
    json_line_real(stream, "tokens_per_pass", ratio(decoded(result), (double)result->decode_passes));
    json_line_count(stream, "peak_rss_bytes", result->peak_rss);
    json_line_count(stream, "budget_bytes", result->budget);
    json_line_word(stream, "kernels", result->kernels);
    json_line_word(stream, "io", result->io);
    json_line_count(stream, "threads", result->threads);
    json_line_count(stream, "seed", metrics->seed);
    json_line_tokens(stream, "prompt_token_ids", result->prompt_tokens, result->prompt_count);
    json_line_tokens(stream, "token_ids", result->tokens, result->count);
    json_line_close(stream);
}
