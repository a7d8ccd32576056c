#include "protocol/openai/openai.h"

#include <stdlib.h>

/* Errors */

const char *openai_error_code(const struct api_error *error, const char *fallback)
{
    switch (error->kind) {
    case API_PROMPT_TOO_LONG: return "context_length_exceeded";
    case API_UNAUTHORIZED: return "invalid_api_key";
    case API_BUSY: return "rate_limit_exceeded";
    case API_SERVER_ERROR: return "server_error";
    default: return fallback;
    }
}

void openai_write_error(const struct api_error *error, struct json_writer *out)
{
    const char *type = "invalid_request_error";
    if (error->kind == API_SERVER_ERROR)
        type = "server_error";
    if (error->kind == API_BUSY)
        type = "rate_limit_error";
    json_print(out, "{'error':{'message':%s,'type':%s,'param':null,'code':%s}}", error->message, type,
               json_nullable(openai_error_code(error, NULL)));
}

void openai_refuse_length(size_t tokens, size_t limit, sl_error *error)
{
    error_set(error, SL_ERROR_CONTEXT,
              "the input of %zu tokens exceeds the context window, which has room for %zu; shorten it",
              tokens, limit);
}

/* The envelope */

static void open_object(struct api_response *res, const struct openai_envelope *envelope)
{
    json_print(res->out, res->request->streams ? "data: {" : "{");
    json_print(res->out, "'id':%s,'object':%s,'created':%zu,'model':%s,'choices':[",
               api_response_id(res, envelope->id_prefix, NULL).text,
               res->request->streams ? envelope->chunk : envelope->whole, res->created, res->model);
}

void openai_open_choice(struct api_response *res, const struct openai_envelope *envelope)
{
    open_object(res, envelope);
    json_print(res->out, "{'index':0,");
}

static void write_usage(struct api_response *res)
{
    const sl_result *r = res->result;
    json_print(res->out,
               ",'usage':{'prompt_tokens':%zu,'completion_tokens':%zu,'total_tokens':%zu,"
               "'prompt_tokens_details':{'cached_tokens':%zu}}",
               r->prompt_count, r->count, r->prompt_count + r->count, r->cached_tokens);
}

void openai_close_choice(struct api_response *res, const struct openai_envelope *envelope, bool last)
{
    static const char *const reasons[] = {[STOP_END_TURN] = "stop",
                                          [STOP_SEQUENCE] = "stop",
                                          [STOP_TOOL_CALLS] = "tool_calls",
                                          [STOP_MAX_TOKENS] = "length",
                                          [STOP_CONTEXT_FULL] = "length"};
    json_print(res->out, ",'finish_reason':%s}]", json_nullable(last ? reasons[res->stop_reason] : NULL));
    res->logprobs.count = 0; /* the choice has them */
    if (last)
        api_response_write_x_sluice(res);
    if (!res->request->streams) {
        write_usage(res);
        json_print(res->out, "}");
        return;
    }
    sse_close_event(res->out);
    if (last && res->request->streams_usage) {
        open_object(res, envelope);
        json_print(res->out, "]");
        write_usage(res);
        sse_close_event(res->out);
    }
    if (last)
        json_print(res->out, "data: [DONE]\n\n");
}

void openai_fail_stream(struct api_response *res, const struct api_error *error)
{
    json_print(res->out, "data: ");
    openai_write_error(error, res->out);
    json_print(res->out, "\n\n");
}

/* Tools */

void openai_read_tool_choice(struct api_request *api)
{
    json_object *choice = json_member(api->body, "tool_choice"), *function = json_member(choice, "function");
    if (!function)
        function = json_member(choice, "custom");
    if (json_object_is_type(choice, json_type_object)) {
        const char *name = json_string(function ? function : choice, "name");
        api_request_refuse_if(api, !name, "a tool_choice object that names no function");
        api_request_choose_tool(api, name ? name : "");
        return;
    }
    const char *word = field_text(&api->fields, api->body, "tool_choice", "auto");
    if (text_equals(word, "none"))
        api->conversation.tool_choice = TOOLS_NONE;
    else if (text_equals(word, "required"))
        api->conversation.tool_choice = TOOLS_REQUIRED;
    else if (!text_equals(word, "auto"))
        fields_refuse(&api->fields, "tool_choice is '%.40s'; give auto, none, required or a function", word);
}

void openai_add_alias(struct api_request *api, const char *flat, const char *space, const char *name,
                      const char *type)
{
    sl_error *error = api->fields.error;
    if (!api->aliases)
        api->aliases = json_object_new_object();
    json_object *alias = api->aliases ? json_object_new_object() : NULL;
    fields_check(&api->fields,
                 json_add(api->aliases, flat, alias, error) &&
                     json_add(alias, "type", json_object_new_string(type), error) &&
                     json_add(alias, "name", json_object_new_string(name), error) &&
                     (!*space || json_add(alias, "namespace", json_object_new_string(space), error)));
}

/* A custom tool's grammar is not enforced, but goes in the description for the model to read. */
void openai_add_custom_tool(struct api_request *api, const char *name, const json_object *tool,
                            const json_object *grammar)
{
    struct fields *f = &api->fields;
    const char *rules = field_text(f, grammar, "definition", "");
    char *description =
        string_format(f->error, "%s%s%s", field_text(f, tool, "description", ""),
                      *rules ? "\n\nThe " CUSTOM_PARAMETER " follows this grammar:\n" : "", rules);
    json_object *schema =
        json_tokener_parse("{'type': 'object', 'properties': {'" CUSTOM_PARAMETER "': {'type': 'string', "
                           "'description': 'The whole text'}}, 'required': ['" CUSTOM_PARAMETER "']}");
    if (fields_check(f, description != NULL) && description &&
        api_request_hold_tool(api, strlen(name) + strlen(description)))
        fields_check(f, conversation_add_tool(&api->conversation, name, description, schema, f->error));
    json_object_put(schema);
    free(description);
}

void openai_add_custom_call(struct api_request *api, struct chat_message *message, const char *id,
                            const char *name, const json_object *call)
{
    struct fields *f = &api->fields;
    json_object *arguments = json_object_new_object(), *input = field(f, call, "input", json_type_string);
    if (input && arguments)
        fields_check(f, json_add(arguments, CUSTOM_PARAMETER, json_object_get(input), f->error));
    api_request_add_call(api, message, id, name, arguments);
    json_object_put(arguments);
}

void openai_write_arguments(struct api_response *res, const struct reply_part *part, bool whole)
{
    bool custom = api_response_is_custom_call(res, part);
    if (!whole) {
        json_field_text(res->out, custom ? "input" : "arguments", "");
    } else if (custom) {
        json_object *input = api_response_custom_input(res, part);
        json_field_value(res->out, "input", input);
        json_object_put(input);
    } else {
        json_print(res->out, ",'arguments':%.*s", JSON_TEXT(part->text));
    }
}
