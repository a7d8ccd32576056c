/* OpenAI's Completions: a raw prompt, and plain text. */
#include "protocol/openai/openai.h"
#include "protocol/settings.h"

enum { USUAL_LIMIT = 16 };

static const struct envelope envelope = {"cmpl-", "text_completion", "text_completion"};

static void read_request(struct api_request *req)
{
    struct fields *f = &req->fields;
    json_object *prompt = json_member(req->body, "prompt");
    json_object *first = json_length(prompt) ? json_object_array_get_idx(prompt, 0) : NULL;
    bool listed = first && !json_object_is_type(first, json_type_int);
    api_request_refuse_if(req, listed && json_length(prompt) > 1, "more than one prompt");
    req->raw_prompt = listed ? first : prompt;
    if (!json_object_is_type(req->raw_prompt, json_type_string) &&
        !json_object_is_type(req->raw_prompt, json_type_array))
        fields_refuse(f, "prompt is missing or malformed; give a string or an array of token ids");

    req->params.max_tokens = USUAL_LIMIT;
    settings_read(req);
    req->top_logprobs = (int)field_integer(f, req->body, "logprobs", BETWEEN(0, TOP_LOGPROB_LIMIT), -1);
    api_request_refuse_foreign(
        req, (const char *[]){"messages", "input", "system", "instructions", "tools", "documents", NULL},
        "prompt");
}

static void write_text(struct exchange *x, const char *text, size_t length, bool last)
{
    envelope_open(x, &envelope);
    json_print(x->out, "'text':%.*s,'logprobs':", (int)length, text);
    if (x->req.top_logprobs >= 0)
        logprobs_write_columns(&x->logprobs, x->logprobs_sent, x->loaded->model->tokenizer, x->out);
    else
        json_print(x->out, "null");
    x->logprobs_sent = x->logprobs.count;
    envelope_close(x, &envelope, last);
}

static void write_reply(struct exchange *x)
{
    const struct part *part = x->transcript.parts.items;
    write_text(x, part ? part->text.items : "", part ? part->text.count : 0, true);
}

static void add(struct exchange *x, const struct part *part, const char *text, size_t length)
{
    (void)part;
    write_text(x, text, length, false);
}

static void beat(struct exchange *x)
{
    write_text(x, "", 0, false);
}

static void end(struct exchange *x)
{
    write_text(x, "", 0, true);
}

const struct protocol openai_completions_protocol = {
    read_request,
    openai_write_error,
    write_reply,
    .begin = beat,
    .add = add,
    .beat = beat,
    .end = end,
    .fail = envelope_fail,
    .refuse_length = openai_refuse_length,
};
