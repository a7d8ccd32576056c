#include "server/responses.h"

static bool is_custom(const struct exchange *x, const struct part *part)
{
    const char *type =
        part->kind == PART_CALL ? json_string(json_member(x->ask.aliases, part->name.items), "type") : NULL;
    return type && is(type, "custom");
}

static struct reply_id item_id(const struct exchange *x, const struct part *part)
{
    static const char *const prefixes[] = {
        [PART_REASONING] = "rs_", [PART_TEXT] = "msg_", [PART_CALL] = "fc_"};
    return exchange_id(x, is_custom(x, part) ? "ctc_" : prefixes[part->kind], part);
}

/* A model may call its one parameter something else. */
static void write_custom_input(struct exchange *x, const struct part *part)
{
    json_object *arguments = call_arguments(&(struct call){.arguments = part->text});
    x->out->failed |= !arguments;
    json_object *input = json_member(arguments, CUSTOM_PARAMETER);
    if (!input && arguments && json_object_object_length(arguments) == 1)
        input = lh_entry_v(json_object_get_object(arguments)->head);
    if (json_object_is_type(input, json_type_string))
        json_write_value(x->out, input);
    else
        json_print(x->out, "%.*s", JSON_TEXT(part->text));
    json_object_put(arguments);
}

/* Tokens do not end where parts do, so the reply's last part has the log probabilities of all. */
static void write_logprobs(struct exchange *x, const struct part *part, bool whole)
{
    bool last = whole && x->result && exchange_index(x, part) + 1 == x->parser.parts.count;
    json_print(x->out, ",'logprobs':");
    logprobs_write(&x->logprobs, last ? 0 : x->logprobs.count, x->loaded->model->tokenizer, x->out);
}

static void write_content(struct exchange *x, const struct part *part, bool whole)
{
    struct string text = whole ? part->text : (struct string){0};
    json_print(x->out, "{'type':%s,'text':%.*s", part->kind == PART_TEXT ? "output_text" : "reasoning_text",
               JSON_TEXT(text));
    if (part->kind == PART_TEXT) {
        json_print(x->out, ",'annotations':[]");
        write_logprobs(x, part, whole);
    }
    json_print(x->out, "}");
}

/* As the client knows it. */
static const char *name_of(const struct exchange *x, const struct part *part)
{
    const char *name = json_string(json_member(x->ask.aliases, part->name.items), "name");
    return name ? name : part->name.items;
}

static void write_call(struct exchange *x, const struct part *part, bool whole)
{
    const json_object *alias = json_member(x->ask.aliases, part->name.items);
    bool custom = is_custom(x, part);
    json_print(x->out, ",'type':%s,'call_id':%s,'name':%s", custom ? "custom_tool_call" : "function_call",
               exchange_id(x, "call_", part).text, name_of(x, part));
    if (json_string(alias, "namespace"))
        json_print(x->out, ",'namespace':%s", json_string(alias, "namespace"));
    json_print(x->out, ",%s:", custom ? "input" : "arguments");
    if (whole && custom)
        write_custom_input(x, part);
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
            write_content(x, part, true);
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
    json_object *choice = json_member(x->ask.body, "tool_choice"),
                *tools = x->result ? json_member(x->ask.body, "tools") : NULL;
    json_print(x->out, x->ask.one_call ? ",'parallel_tool_calls':false" : ",'parallel_tool_calls':true");
    json_print(x->out, choice ? ",'tool_choice':" : ",'tool_choice':'auto'");
    if (choice)
        json_write_value(x->out, choice);
    json_print(x->out, tools ? ",'tools':" : ",'tools':[]");
    if (tools)
        json_write_value(x->out, tools);
}

static void write_response(struct exchange *x, const struct fault *fault)
{
    bool cut = x->result && ending_is_cut(x->ending);
    json_print(x->out, "{'id':%s,'object':'response','created_at':%zu,'model':%s,'status':%s,'output':[",
               exchange_id(x, "resp_", NULL).text, x->created, x->loaded->order.name,
               fault       ? "failed"
               : cut       ? "incomplete"
               : x->result ? "completed"
                           : "in_progress");
    for (size_t i = 0; i < x->parser.parts.count && x->result; i++)
        if (part_is_whole(&x->parser.parts.items[i])) {
            json_next(x->out);
            write_item(x, &x->parser.parts.items[i], true);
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

static void response_event(struct exchange *x, const char *type, const struct fault *fault)
{
    open_event(x, type);
    json_print(x->out, ",'response':");
    write_response(x, fault);
    exchange_close_event(x);
}

static void item_event(struct exchange *x, const struct part *part, bool whole)
{
    open_event(x, whole ? "response.output_item.done" : "response.output_item.added");
    json_print(x->out, ",'output_index':%zu,'item':", exchange_index(x, part));
    write_item(x, part, whole);
    exchange_close_event(x);
}

static void open_part_event(struct exchange *x, const char *type, const struct part *part)
{
    open_event(x, type);
    json_print(x->out, ",'item_id':%s,'output_index':%zu", item_id(x, part).text, exchange_index(x, part));
    if (part->kind != PART_CALL)
        json_print(x->out, ",'content_index':0");
}

static void content_event(struct exchange *x, const struct part *part, bool whole)
{
    if (part->kind == PART_CALL)
        return;
    open_part_event(x, whole ? "response.content_part.done" : "response.content_part.added", part);
    json_print(x->out, ",'part':");
    write_content(x, part, whole);
    exchange_close_event(x);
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

static void open_part(struct exchange *x, const struct part *part)
{
    item_event(x, part, false);
    content_event(x, part, false);
}

static const struct {
    const char *delta, *done, *key;
} events[] = {
    [PART_REASONING] = {"response.reasoning_text.delta", "response.reasoning_text.done", "text"},
    [PART_TEXT] = {"response.output_text.delta", "response.output_text.done", "text"},
    [PART_CALL] = {"response.function_call_arguments.delta", "response.function_call_arguments.done",
                   "arguments"},
};

static void text_event(struct exchange *x, const struct part *part, const char *text, size_t length,
                       bool whole)
{
    open_part_event(x, whole ? events[part->kind].done : events[part->kind].delta, part);
    json_print(x->out, ",%s:%.*s", whole ? events[part->kind].key : "delta", (int)length, text);
    if (part->kind == PART_TEXT)
        write_logprobs(x, part, whole);
    if (part->kind == PART_CALL && whole)
        json_print(x->out, ",'name':%s", name_of(x, part));
    exchange_close_event(x);
}

static void add(struct exchange *x, const struct part *part, const char *text, size_t length)
{
    if (!is_custom(x, part))
        text_event(x, part, text, length, false);
}

static void custom_event(struct exchange *x, const struct part *part, const char *type, const char *key)
{
    open_part_event(x, type, part);
    json_print(x->out, ",%s:", key);
    write_custom_input(x, part);
    exchange_close_event(x);
}

/* Codex runs any call that is done, whatever its status. */
static void close_part(struct exchange *x, const struct part *part)
{
    if (!part_is_whole(part))
        return;
    if (is_custom(x, part)) {
        custom_event(x, part, "response.custom_tool_call_input.delta", "delta");
        custom_event(x, part, "response.custom_tool_call_input.done", "input");
    } else {
        text_event(x, part, part->text.items, part->text.count, true);
    }
    content_event(x, part, true);
    item_event(x, part, true);
}

static void end(struct exchange *x)
{
    response_event(x, ending_is_cut(x->ending) ? "response.incomplete" : "response.completed", NULL);
}

static void fail(struct exchange *x, const struct fault *fault)
{
    response_event(x, "response.failed", fault);
}

const struct dialect responses_dialect = {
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
};
