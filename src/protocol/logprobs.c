#include "protocol/logprobs.h"

#include "text/tokenizer.h"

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
