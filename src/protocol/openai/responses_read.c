#include "protocol/openai/responses.h"
#include "protocol/settings.h"

#include <stdlib.h>

/* NULL after a mistake. The caller frees it. */
static char *flat_name(struct api_request *req, const char *space, const char *name)
{
    const char *joint = *space && space[strlen(space) - 1] != '_' ? "__" : "";
    char *flat = req->fields.failed ? NULL : string_format(req->fields.error, "%s%s%s", space, joint, name);
    fields_check(&req->fields, flat != NULL);
    return flat;
}

static void read_tools(struct api_request *req, const json_object *owner, const char *space)
{
    struct fields *f = &req->fields;
    json_object *tools = field(f, owner, "tools", json_type_array), *tool;
    for (size_t i = 0; (tool = field_item(f, tools, i, "tools")); i++) {
        const char *type = field_needed_text(f, tool, "type");
        if (is(type, "namespace") && !*space) {
            read_tools(req, tool, field_needed_text(f, tool, "name"));
        } else if (is(type, "function") || is(type, "custom")) {
            const char *name = field_needed_text(f, tool, "name");
            char *flat = flat_name(req, space, name);
            if (!flat)
                return;
            alias_add(req, flat, space, name, type);
            if (is(type, "custom"))
                custom_add_tool(req, flat, tool, field(f, tool, "format", json_type_object));
            else
                api_request_add_tool(req, flat, tool, "parameters");
            free(flat);
        } else {
            api_request_warn(req, "a tool of the type", type);
        }
    }
}

/* One turn comes as several items: reasoning, text and calls, in that order. */
static struct message *assistant_turn(struct api_request *req, enum part_kind kind)
{
    struct message *last = conversation_last(&req->conversation);
    bool goes_on =
        last && last->role == ROLE_ASSISTANT && (kind == PART_CALL || last->calls.count || !last->text.count);
    return goes_on ? last : api_request_add_message(req, ROLE_ASSISTANT);
}

static void read_reasoning(struct api_request *req, const json_object *item)
{
    struct fields *f = &req->fields;
    const char *key = json_length(field(f, item, "content", json_type_array)) ? "content" : "summary";
    json_object *parts = field(f, item, key, json_type_array), *part;
    for (size_t i = 0; (part = field_item(f, parts, i, key)); i++)
        api_request_add_reasoning(req, assistant_turn(req, PART_REASONING),
                                  field(f, part, "text", json_type_string));
}

static void read_call(struct api_request *req, const json_object *item, bool custom)
{
    struct fields *f = &req->fields;
    char *name = flat_name(req, field_text(f, item, "namespace", ""), field_needed_text(f, item, "name"));
    const char *id = field_text(f, item, "call_id", "");
    if (name && custom)
        custom_add_call(req, assistant_turn(req, PART_CALL), id, name, item);
    else if (name)
        api_request_add_call(req, assistant_turn(req, PART_CALL), id, name, json_member(item, "arguments"));
    free(name);
}

static void read_item(struct api_request *req, const json_object *item)
{
    struct fields *f = &req->fields;
    const char *type = field_text(f, item, "type", "message");
    if (is(type, "message")) {
        enum role role = api_request_read_role(req, item);
        api_request_add_content(
            req, role == ROLE_ASSISTANT ? assistant_turn(req, PART_TEXT) : api_request_add_message(req, role),
            api_request_read_content(req, item, role));
    } else if (is(type, "reasoning")) {
        read_reasoning(req, item);
    } else if (is(type, "function_call") || is(type, "custom_tool_call")) {
        read_call(req, item, is(type, "custom_tool_call"));
    } else if (is(type, "function_call_output") || is(type, "custom_tool_call_output")) {
        if (!json_member(item, "output"))
            fields_refuse(f, "a %s has no output; give the tool's result as output", type);
        api_request_add_content(req, api_request_add_result(req, field_text(f, item, "call_id", "")),
                                json_member(item, "output"));
    } else if (is(type, "additional_tools")) {
        read_tools(req, item, "");
    } else if (is(type, "item_reference")) {
        fields_refuse(f, "item_reference is not supported, since nothing is stored; send the item itself");
    } else {
        api_request_warn(req, "an item of the type", type);
    }
}

static void read_logprobs(struct api_request *req)
{
    json_object *included = field(&req->fields, req->body, "include", json_type_array);
    for (size_t i = 0; i < json_length(included); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(included, i));
        if (name && is(name, "message.output_text.logprobs"))
            req->top_logprobs =
                (int)field_integer(&req->fields, req->body, "top_logprobs", BETWEEN(0, TOP_LOGPROB_LIMIT), 0);
    }
}

void responses_read(struct api_request *req)
{
    static const char *const stateful[] = {"previous_response_id", "conversation", "prompt"};
    struct fields *f = &req->fields;
    for (size_t i = 0; i < COUNT_OF(stateful); i++)
        if (json_member(req->body, stateful[i]))
            fields_refuse(
                f, "%s is not supported, since nothing is stored; send the whole conversation as input",
                stateful[i]);
    api_request_refuse_if(req, field_flag(f, req->body, "background", false), "background");

    if (*field_text(f, req->body, "instructions", ""))
        api_request_add_content(req, api_request_add_message(req, ROLE_SYSTEM),
                                json_member(req->body, "instructions"));
    json_object *input = json_member(req->body, "input"), *item;
    if (json_object_is_type(input, json_type_string))
        api_request_add_content(req, api_request_add_message(req, ROLE_USER), input);
    else
        field_needed(f, req->body, "input", json_type_array);
    for (size_t i = 0; (item = field_item(f, input, i, "input")); i++)
        read_item(req, item);

    read_tools(req, req->body, "");
    api_request_read_tool_choice(req);
    settings_read(req);
    read_logprobs(req);
    /* Codex sends this for the models that it knows, so it cannot be refused. */
    if (!is(field_text(f, field(f, req->body, "text", json_type_object), "verbosity", "medium"), "medium"))
        api_request_warn(req, "the hint", "verbosity");
    if (field_is_filled(req->body, "context_management"))
        api_request_warn(req, "the field", "context_management");
    api_request_refuse_foreign(req, (const char *[]){"messages", "system", NULL}, "instructions and input");
}
