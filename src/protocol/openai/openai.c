#include "protocol/openai/openai.h"

const char *openai_error_code(const struct http_error *fault)
{
    switch (http_error_status(fault)) {
    case HTTP_UNAUTHORIZED: return "invalid_api_key";
    case HTTP_BUSY: return "rate_limit_exceeded";
    case HTTP_FAILED:
    case HTTP_UNAVAILABLE: return "server_error";
    default: return fault->error.status == SL_ERROR_CONTEXT ? "context_length_exceeded" : NULL;
    }
}

void openai_write_error(const struct http_error *fault, struct json_writer *out)
{
    enum http_status status = http_error_status(fault);
    const char *type = status >= HTTP_FAILED ? "server_error"
                       : status == HTTP_BUSY ? "rate_limit_error"
                                             : "invalid_request_error";
    json_print(out, "{'error':{'message':%s,'type':%s,'param':null,'code':%s}}", fault->error.message, type,
               json_nullable(openai_error_code(fault)));
}

void openai_refuse_length(size_t tokens, size_t limit, sl_error *error)
{
    error_set(error, SL_ERROR_CONTEXT,
              "the input of %zu tokens exceeds the context window, which has room for %zu; shorten it",
              tokens, limit);
}

static void open_object(struct exchange *x, const struct envelope *envelope)
{
    json_print(x->out, x->req.streams ? "data: {" : "{");
    json_print(x->out, "'id':%s,'object':%s,'created':%zu,'model':%s,'choices':[",
               exchange_id(x, envelope->id_prefix, NULL).text,
               x->req.streams ? envelope->chunk : envelope->whole, x->created, x->loaded->order.name);
}

void envelope_open(struct exchange *x, const struct envelope *envelope)
{
    open_object(x, envelope);
    json_print(x->out, "{'index':0,");
}

static void write_usage(struct exchange *x)
{
    const sl_result *r = x->result;
    json_print(x->out,
               ",'usage':{'prompt_tokens':%zu,'completion_tokens':%zu,'total_tokens':%zu,"
               "'prompt_tokens_details':{'cached_tokens':%zu}}",
               r->prompt_count, r->count, r->prompt_count + r->count, r->cached_tokens);
}

void envelope_close(struct exchange *x, const struct envelope *envelope, bool last)
{
    static const char *const reasons[] = {[ENDING_TURN] = "stop",
                                          [ENDING_STOP] = "stop",
                                          [ENDING_CALLS] = "tool_calls",
                                          [ENDING_LENGTH] = "length",
                                          [ENDING_CONTEXT] = "length"};
    json_print(x->out, ",'finish_reason':%s}]", json_nullable(last ? reasons[x->ending] : NULL));
    if (last)
        exchange_write_figures(x);
    if (!x->req.streams) {
        write_usage(x);
        json_print(x->out, "}");
        return;
    }
    exchange_close_event(x);
    if (last && x->req.streams_usage) {
        open_object(x, envelope);
        json_print(x->out, "]");
        write_usage(x);
        exchange_close_event(x);
    }
    if (last)
        json_print(x->out, "data: [DONE]\n\n");
}

void envelope_fail(struct exchange *x, const struct http_error *fault)
{
    json_print(x->out, "data: ");
    openai_write_error(fault, x->out);
    json_print(x->out, "\n\n");
}
