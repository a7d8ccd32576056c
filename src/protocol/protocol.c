/* What the replies of all dialects have in them. */
#include "server/response.h"

#include <inttypes.h>
#include <stdio.h>

struct reply_id exchange_id(const struct exchange *x, const char *prefix, const struct part *part)
{
    struct reply_id id;
    snprintf(id.text, sizeof id.text, "%s%s%04zx", prefix, x->id, part ? exchange_index(x, part) + 1 : 0);
    return id;
}

size_t exchange_reasoning_tokens(const struct exchange *x)
{
    size_t bytes = 0;
    for (size_t i = 0; i < x->transcript.parts.count; i++)
        bytes +=
            x->transcript.parts.items[i].kind == PART_REASONING ? x->transcript.parts.items[i].text.count : 0;
    return bytes ? x->result->count * bytes / x->ticket.task.generation.parser.input.count : 0;
}

void exchange_open_event(struct exchange *x, const char *type)
{
    json_print(x->out, "event: ");
    json_raw(x->out, type, strlen(type));
    json_print(x->out, "\ndata: {'type':%s", type);
}

void exchange_close_event(struct exchange *x)
{
    json_print(x->out, "}\n\n");
}

void exchange_write_figures(struct exchange *x)
{
    const sl_result *r = x->result;
    double decoded = (double)saturating_sub(r->count, 1);
    json_print(x->out,
               ",'x_sluice':{'ttft_s':%g,'prefill_tok_s':%g,'decode_tok_s':%g,'cached_tokens':%zu,"
               "'tokens_per_pass':%g,'prefill_bytes_read':%zu,'decode_bytes_read':%zu,'seed':%zu,"
               "'accept_top_k':%zu,'lossy_drafts':",
               r->prefill_seconds, (double)(r->prompt_count - r->cached_tokens) / r->prefill_seconds,
               decoded / (decoded > 0 ? r->decode_seconds : 0), r->cached_tokens,
               decoded / (double)r->decode_passes, (size_t)r->prefill_bytes_read,
               (size_t)r->decode_bytes_read, (size_t)x->req.params.seed, (size_t)r->accept_top_k);
    json_print(x->out, r->accept_top_k > 1 ? "true" : "false");
    char hash[17];
    snprintf(hash, sizeof hash, "%016" PRIx64, x->ticket.logits_hash);
    json_print(x->out, ",'drafted_tokens':%zu,'logits_hash':%s,'warnings':[", (size_t)r->drafted,
               json_nullable(x->req.hashes_logits ? hash : NULL));
    json_raw(x->out, x->req.warnings.text.items, x->req.warnings.text.count);
    json_print(x->out, "]}");
}
