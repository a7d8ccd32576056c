#include "protocol/logprobs.h"

#include "base/arith.h"
#include "text/tokenizer.h"

#include <math.h>

/* JSON has no infinity, and this is what OpenAI sends in its place. */
static const float LEAST_LOGPROB = -9999;

static void insert_top(struct logprob *out, uint32_t wanted, struct token_logprob alternative)
{
    uint32_t place = out->top_count;
    for (; place && out->top[place - 1].logprob < alternative.logprob; place--)
        if (place < wanted)
            out->top[place] = out->top[place - 1];
    if (place < wanted)
        out->top[place] = alternative;
    out->top_count = MIN(out->top_count + 1, wanted);
}

struct logprob logprob_of(sl_token token, const float *logits, uint32_t vocab_size, uint32_t top_logprobs)
{
    struct logprob out = {.chosen.token = token};
    float best = -INFINITY;
    for (uint32_t i = 0; i < vocab_size; i++) {
        best = fmaxf(best, logits[i]);
        insert_top(&out, top_logprobs, (struct token_logprob){(sl_token)i, logits[i]});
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

static void open_token_logprob(struct token_logprob entry, const struct tokenizer *tokenizer,
                               struct json_writer *out)
{
    size_t length = 0;
    const char *piece = tokenizer_piece(tokenizer, entry.token, &length);
    json_next(out);
    json_print(out, "{'token':%.*s,'logprob':%g,'bytes':[", (int)length, length ? piece : "", entry.logprob);
    for (size_t i = 0; i < length; i++)
        json_print(out, i ? ",%zu" : "%zu", (size_t)(unsigned char)piece[i]);
    json_print(out, "]");
}

void logprobs_write(const struct logprobs *logprobs, const struct tokenizer *tokenizer,
                    struct json_writer *out)
{
    json_print(out, "[");
    for (size_t i = 0; i < logprobs->count; i++) {
        const struct logprob *entry = &logprobs->items[i];
        open_token_logprob(entry->chosen, tokenizer, out);
        json_print(out, ",'top_logprobs':[");
        for (uint32_t k = 0; k < entry->top_count; k++) {
            open_token_logprob(entry->top[k], tokenizer, out);
            json_print(out, "}");
        }
        json_print(out, "]}");
    }
    json_print(out, "]");
}

void logprobs_write_columns(const struct logprobs *logprobs, const struct tokenizer *tokenizer,
                            struct json_writer *out)
{
    json_print(out, "{'tokens':[");
    for (size_t i = 0; i < logprobs->count; i++) {
        json_next(out);
        write_token(logprobs->items[i].chosen.token, tokenizer, out);
    }
    json_print(out, "],'token_logprobs':[");
    for (size_t i = 0; i < logprobs->count; i++)
        json_print(out, i ? ",%g" : "%g", logprobs->items[i].chosen.logprob);
    json_print(out, "],'top_logprobs':[");
    for (size_t i = 0; i < logprobs->count; i++) {
        const struct logprob *entry = &logprobs->items[i];
        json_print(out, i ? ",{" : "{");
        for (uint32_t k = 0; k < entry->top_count; k++) {
            json_next(out);
            write_token(entry->top[k].token, tokenizer, out);
            json_print(out, ":%g", entry->top[k].logprob);
        }
        json_print(out, "}");
    }
    json_print(out, "]}");
}
