#include "protocol/long_events.h"
#include "protocol/openai/responses.h"

static struct reply_id item_id(const struct exchange *x, const struct part *part)
{
    static const char *const prefixes[] = {
        [PART_REASONING] = "rs_", [PART_TEXT] = "msg_", [PART_CALL] = "fc_"};
    return exchange_id(x, custom_is_called(x, part) ? "ctc_" : prefixes[part->kind], part);
}

/* Events repeat a part's whole text, so a stream cuts a long one into several contents. */
struct content {
    size_t index, start, end;
};

static struct content content_from(const struct exchange *x, const struct part *part, size_t index,
                                   size_t start)
{
    size_t rest = part->text.count - start, width = 0;
    return (struct content){
        index, start, start + (x->req.streams ? event_piece(part->text.items + start, rest, &width) : rest)};
}

/* The one that a stream has open, with the text that it has so far. */
static struct content open_content(const struct exchange *x, const struct part *part)
{
    struct content content = content_from(x, part, 0, 0);
    while (content.index < x->content_index)
        content = content_from(x, part, content.index + 1, content.end);
    return content;
}

static bool is_last_text(const struct exchange *x, const struct part *part)
{
    for (size_t i = exchange_index(x, part) + 1; i < x->transcript.parts.count; i++)
        if (x->transcript.parts.items[i].kind == PART_TEXT)
            return false;
    return x->result != NULL;
}

/* Tokens do not end where parts do, so the end of the reply's text has the log probabilities of all. */
static void write_logprobs(struct exchange *x, const struct part *part, struct content content)
{
    bool last = content.start < content.end && content.end == part->text.count && is_last_text(x, part);
    json_print(x->out, ",'logprobs':");
    logprobs_write(&x->logprobs, last ? 0 : x->logprobs.count, x->loaded->model->tokenizer, x->out);
}

static void write_content(struct exchange *x, const struct part *part, struct content content)
{
    json_print(x->out, "{'type':%s,'text':%.*s", part->kind == PART_TEXT ? "output_text" : "reasoning_text",
               (int)(content.end - content.start), content.end ? part->text.items + content.start : "");
    if (part->kind == PART_TEXT) {
        json_print(x->out, ",'annotations':[]");
        write_logprobs(x, part, content);
    }
    json_print(x->out, "}");
}

static void write_contents(struct exchange *x, const struct part *part)
{
    for (struct content content = {0}; content.end < part->text.count;) {
        content = content_from(x, part, 0, content.end);
        json_next(x->out);
        write_content(x, part, content);
    }
}

/* As the client knows it. */
static const char *name_of(const struct exchange *x, const struct part *part)
{
    const char *name = json_string(json_member(x->req.aliases, part->name.items), "name");
    return name ? name : part->name.items;
}

static void write_call(struct exchange *x, const struct part *part, bool whole)
{
    const json_object *alias = json_member(x->req.aliases, part->name.items);
    bool custom = custom_is_called(x, part);
    json_print(x->out, ",'type':%s,'call_id':%s,'name':%s", custom ? "custom_tool_call" : "function_call",
               exchange_id(x, "call_", part).text, name_of(x, part));
    if (json_string(alias, "namespace"))
        json_print(x->out, ",'namespace':%s", json_string(alias, "namespace"));
    json_print(x->out, ",%s:", custom ? "input" : "arguments");
    if (whole && custom)
        custom_write_input(x, part);
    else
        json_print(x->out, "%.*s", whole ? (int)part->text.count : 0, whole ? part->text.items : "");
}

static void write_item(struct exchange *x, const struct part *part, bool whole)
{
    json_print(x->out, "{'id':%s,'status':%s", item_id(x, part).text, whole ? "completed" : "in_progress");
    if (part->kind == PART_CALL) {
        write_call(x, part, whole);
    } else {
        json_print(x->out, part->kind == PART_TEXT ? ",'type':'message','role':'assistant','content':["
                                                   : ",'type':'reasoning','summary':[],'content':[");
        if (whole)
            write_contents(x, part);
        json_print(x->out, "]");
    }
    json_print(x->out, "}");
}

static void write_usage(struct exchange *x)
{
    const sl_result *r = x->result;
    json_print(x->out,
               "{'input_tokens':%zu,'input_tokens_details':{'cached_tokens':%zu,'cache_write_tokens':0},"
               "'output_tokens':%zu,'output_tokens_details':{'reasoning_tokens':%zu},'total_tokens':%zu}",
               r->prompt_count, r->cached_tokens, r->count, exchange_reasoning_tokens(x),
               r->prompt_count + r->count);
    exchange_write_figures(x);
}

/* Opening events are also the heartbeat, so only the last repeats the request's tools. */
static void write_settings(struct exchange *x)
{
    json_object *choice = json_member(x->req.body, "tool_choice"),
                *tools = x->result ? json_member(x->req.body, "tools") : NULL;
    json_print(x->out, x->req.one_call ? ",'parallel_tool_calls':false" : ",'parallel_tool_calls':true");
    json_print(x->out, choice ? ",'tool_choice':" : ",'tool_choice':'auto'");
    if (choice)
        json_write_value(x->out, choice);
    json_print(x->out, tools ? ",'tools':" : ",'tools':[]");
    if (tools)
        json_write_value(x->out, tools);
}

static void write_response(struct exchange *x, const struct http_error *fault)
{
    bool cut = x->result && ending_is_cut(x->ending);
    json_print(x->out, "{'id':%s,'object':'response','created_at':%zu,'model':%s,'status':%s,'output':[",
               exchange_id(x, "resp_", NULL).text, x->created, x->loaded->order.name,
               fault       ? "failed"
               : cut       ? "incomplete"
               : x->result ? "completed"
                           : "in_progress");
    for (size_t i = 0; i < x->transcript.parts.count && x->result; i++)
        if (part_is_whole(&x->transcript.parts.items[i])) {
            json_next(x->out);
            write_item(x, &x->transcript.parts.items[i], true);
        }
    json_print(x->out,
               cut ? "],'incomplete_details':{'reason':'max_output_tokens'}" : "],'incomplete_details':null");
    if (fault)
        json_print(x->out, ",'error':{'code':%s,'message':%s}",
                   openai_error_code(fault) ? openai_error_code(fault) : "server_error",
                   fault->error.message);
    else
        json_print(x->out, ",'error':null");
    write_settings(x);
    json_print(x->out, x->result ? ",'usage':" : ",'usage':null");
    if (x->result)
        write_usage(x);
    json_print(x->out, "}");
}

static void write_reply(struct exchange *x)
{
    write_response(x, NULL);
}

static void open_event(struct exchange *x, const char *type)
{
    exchange_open_event(x, type);
    json_print(x->out, ",'sequence_number':%zu", x->events++);
}

static void close_event(struct exchange *x)
{
    event_fold(x->out);
    exchange_close_event(x);
}

static void response_event(struct exchange *x, const char *type, const struct http_error *fault)
{
    open_event(x, type);
    json_print(x->out, ",'response':");
    write_response(x, fault);
    close_event(x);
}

static void item_event(struct exchange *x, const struct part *part, bool whole)
{
    open_event(x, whole ? "response.output_item.done" : "response.output_item.added");
    json_print(x->out, ",'output_index':%zu,'item':", exchange_index(x, part));
    write_item(x, part, whole);
    close_event(x);
}

static void open_part_event(struct exchange *x, const char *type, const struct part *part)
{
    open_event(x, type);
    json_print(x->out, ",'item_id':%s,'output_index':%zu", item_id(x, part).text, exchange_index(x, part));
    if (part->kind != PART_CALL)
        json_print(x->out, ",'content_index':%zu", x->content_index);
}

static void content_event(struct exchange *x, const char *type, const struct part *part,
                          struct content content)
{
    open_part_event(x, type, part);
    json_print(x->out, ",'part':");
    write_content(x, part, content);
    close_event(x);
}

static void beat(struct exchange *x)
{
    response_event(x, "response.in_progress", NULL);
}

static void begin(struct exchange *x)
{
    response_event(x, "response.created", NULL);
    beat(x);
}

static void begin_content(struct exchange *x, const struct part *part, size_t index)
{
    x->content_index = index;
    x->content_width = 0;
    content_event(x, "response.content_part.added", part, (struct content){0});
}

static void end_content(struct exchange *x, const struct part *part)
{
    struct content content = open_content(x, part);
    open_part_event(x, part->kind == PART_TEXT ? "response.output_text.done" : "response.reasoning_text.done",
                    part);
    json_print(x->out, ",'text':%.*s", (int)(content.end - content.start), part->text.items + content.start);
    if (part->kind == PART_TEXT)
        write_logprobs(x, part, content);
    close_event(x);
    content_event(x, "response.content_part.done", part, content);
}

static void open_part(struct exchange *x, const struct part *part)
{
    item_event(x, part, false);
    if (part->kind != PART_CALL)
        begin_content(x, part, 0);
}

static void delta_event(struct exchange *x, const struct part *part, const char *text, size_t length)
{
    static const char *const types[] = {[PART_REASONING] = "response.reasoning_text.delta",
                                        [PART_TEXT] = "response.output_text.delta",
                                        [PART_CALL] = "response.function_call_arguments.delta"};
    open_part_event(
        x, custom_is_called(x, part) ? "response.custom_tool_call_input.delta" : types[part->kind], part);
    json_print(x->out, part->kind == PART_TEXT ? ",'delta':%.*s,'logprobs':[]" : ",'delta':%.*s", (int)length,
               text);
    close_event(x);
}

static void add(struct exchange *x, const struct part *part, const char *text, size_t length)
{
    if (part->kind == PART_CALL) {
        if (!custom_is_called(x, part))
            delta_event(x, part, text, length);
        return;
    }
    for (size_t at = 0, taken; at < length; at += taken) {
        taken = event_piece(text + at, length - at, &x->content_width);
        if (taken) {
            delta_event(x, part, text + at, taken);
        } else {
            end_content(x, part);
            begin_content(x, part, x->content_index + 1);
        }
    }
}

/* The protocol wants the arguments as one string, and no line break can go inside that. */
static void end_call(struct exchange *x, const struct part *part)
{
    if (custom_is_called(x, part)) {
        custom_stream_input(x, part, delta_event);
        open_part_event(x, "response.custom_tool_call_input.done", part);
        json_print(x->out, ",'input':");
        custom_write_input(x, part);
    } else {
        open_part_event(x, "response.function_call_arguments.done", part);
        json_print(x->out, ",'arguments':%.*s,'name':%s", JSON_TEXT(part->text), name_of(x, part));
    }
    close_event(x);
}

/* Codex runs any call that is done, whatever its status. */
static void close_part(struct exchange *x, const struct part *part)
{
    if (!part_is_whole(part))
        return;
    if (part->kind == PART_CALL)
        end_call(x, part);
    else
        end_content(x, part);
    item_event(x, part, true);
}

static void end(struct exchange *x)
{
    response_event(x, ending_is_cut(x->ending) ? "response.incomplete" : "response.completed", NULL);
}

static void fail(struct exchange *x, const struct http_error *fault)
{
    response_event(x, "response.failed", fault);
}

const struct protocol openai_responses_protocol = {
    responses_read,
    openai_write_error,
    write_reply,
    begin,
    open_part,
    add,
    close_part,
    beat,
    end,
    fail,
    openai_refuse_length,
    .refuses_length_in_stream = true,
    .repeats_scores = true,
};
