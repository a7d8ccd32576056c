/* OpenAI's Completions: a raw prompt, and plain text. */
#include "protocol/openai/openai.h"

enum { DEFAULT_MAX_TOKENS = 16 };

static const struct openai_envelope envelope = {"cmpl-", "text_completion", "text_completion"};

static void read_request(struct api_request *api)
{
    struct fields *f = &api->fields;
    json_object *prompt = json_member(api->body, "prompt");
    json_object *first = json_length(prompt) ? json_object_array_get_idx(prompt, 0) : NULL;
    bool listed = first && !json_object_is_type(first, json_type_int);
    api_request_refuse_if(api, listed && json_length(prompt) > 1, "more than one prompt");
    api->raw_prompt = listed ? first : prompt;
    if (!json_object_is_type(api->raw_prompt, json_type_string) &&
        !json_object_is_type(api->raw_prompt, json_type_array))
        fields_refuse(f, "prompt is missing or malformed; give a string or an array of token ids");

    api->params.max_tokens = DEFAULT_MAX_TOKENS;
    settings_read(api);
    api->top_logprobs = (int)field_integer(f, api->body, "logprobs", BETWEEN(0, TOP_LOGPROB_LIMIT), -1);
    api_request_refuse_foreign(
        api, (const char *[]){"messages", "input", "system", "instructions", "tools", "documents", NULL},
        "prompt");
}

static void write_text(struct api_response *res, const char *text, size_t length, bool last)
{
    openai_open_choice(res, &envelope);
    json_print(res->out, "'text':%.*s,'logprobs':", (int)length, text);
    if (res->request->top_logprobs >= 0)
        logprobs_write_columns(&res->logprobs, res->tokenizer, res->out);
    else
        json_print(res->out, "null");
    openai_close_choice(res, &envelope, last);
}

static void write_reply(struct api_response *res)
{
    const struct reply_part *part = res->transcript.parts.items;
    write_text(res, part ? part->text.items : "", part ? part->text.count : 0, true);
}

static void add(struct api_response *res, const struct reply_part *part, const char *text, size_t length)
{
    (void)part;
    write_text(res, text, length, false);
}

static void write_status(struct api_response *res)
{
    write_text(res, "", 0, res->result != NULL);
}

const struct protocol openai_completions_protocol = {
    .read = read_request,
    .write_error = openai_write_error,
    .write_reply = write_reply,
    .begin = write_status,
    .add = add,
    .write_status = write_status,
    .fail = openai_fail_stream,
    .refuse_length = openai_refuse_length,
};
