#include "protocol/logprobs.h"

#include "base/arith.h"

#include <math.h>

/* JSON has no infinity, and this is what OpenAI sends in its place. */
static const float LEAST_LOGPROB = -9999;

static void consider(struct logprob *out, uint32_t wanted, struct scored rival)
{
    uint32_t place = out->top_count;
    for (; place && out->top[place - 1].logprob < rival.logprob; place--)
        if (place < wanted)
            out->top[place] = out->top[place - 1];
    if (place < wanted)
        out->top[place] = rival;
    out->top_count = MIN(out->top_count + 1, wanted);
}

struct logprob logprob_of(sl_token token, const float *logits, uint32_t vocab_size, uint32_t top_logprobs)
{
    struct logprob out = {.chosen.token = token};
    float best = -INFINITY;
    for (uint32_t i = 0; i < vocab_size; i++) {
        best = fmaxf(best, logits[i]);
        consider(&out, top_logprobs, (struct scored){(sl_token)i, logits[i]});
    }
    double sum = 0;
    for (uint32_t i = 0; i < vocab_size; i++)
        sum += expf(logits[i] - best);
    float total = best + (float)log(sum);
    out.chosen.logprob = fmaxf(logits[token] - total, LEAST_LOGPROB);
    for (uint32_t i = 0; i < out.top_count; i++)
        out.top[i].logprob = fmaxf(out.top[i].logprob - total, LEAST_LOGPROB);
    return out;
}

static void write_token(sl_token token, const struct tokenizer *tokenizer, struct json_writer *out)
{
    size_t length = 0;
    const char *piece = tokenizer_piece(tokenizer, token, &length);
    json_print(out, "%.*s", (int)length, length ? piece : "");
}

/* It leaves the object open. */
static void write_scored(struct scored scored, const struct tokenizer *tokenizer, struct json_writer *out)
{
    size_t length = 0;
    const char *piece = tokenizer_piece(tokenizer, scored.token, &length);
    json_next(out);
    json_print(out, "{'token':");
    write_token(scored.token, tokenizer, out);
    json_print(out, ",'logprob':%g,'bytes':[", scored.logprob);
    for (size_t i = 0; i < length; i++)
        json_print(out, i ? ",%zu" : "%zu", (size_t)(unsigned char)piece[i]);
    json_print(out, "]");
}

void logprobs_write(const struct logprobs *logprobs, size_t first, const struct tokenizer *tokenizer,
                    struct json_writer *out)
{
    json_print(out, "[");
    for (size_t i = first; i < logprobs->count; i++) {
        const struct logprob *entry = &logprobs->items[i];
        write_scored(entry->chosen, tokenizer, out);
        json_print(out, ",'top_logprobs':[");
        for (uint32_t rival = 0; rival < entry->top_count; rival++) {
            write_scored(entry->top[rival], tokenizer, out);
            json_print(out, "}");
        }
        json_print(out, "]}");
    }
    json_print(out, "]");
}

void logprobs_write_columns(const struct logprobs *logprobs, size_t first, const struct tokenizer *tokenizer,
                            struct json_writer *out)
{
    json_print(out, "{'tokens':[");
    for (size_t i = first; i < logprobs->count; i++) {
        json_next(out);
        write_token(logprobs->items[i].chosen.token, tokenizer, out);
    }
    json_print(out, "],'token_logprobs':[");
    for (size_t i = first; i < logprobs->count; i++)
        json_print(out, i > first ? ",%g" : "%g", logprobs->items[i].chosen.logprob);
    json_print(out, "],'top_logprobs':[");
    for (size_t i = first; i < logprobs->count; i++) {
        const struct logprob *entry = &logprobs->items[i];
        json_print(out, i > first ? ",{" : "{");
        for (uint32_t rival = 0; rival < entry->top_count; rival++) {
            json_next(out);
            write_token(entry->top[rival].token, tokenizer, out);
            json_print(out, ":%g", entry->top[rival].logprob);
        }
        json_print(out, "}");
    }
    json_print(out, "]}");
}
