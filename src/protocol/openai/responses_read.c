#include "protocol/openai/responses.h"
#include "protocol/settings.h"

#include <stdlib.h>

/* NULL after a mistake. The caller frees it. */
static char *flat_name(struct ask *ask, const char *space, const char *name)
{
    const char *joint = *space && space[strlen(space) - 1] != '_' ? "__" : "";
    char *flat = ask->fields.failed ? NULL : string_format(ask->fields.error, "%s%s%s", space, joint, name);
    fields_check(&ask->fields, flat != NULL);
    return flat;
}

static void read_tools(struct ask *ask, const json_object *owner, const char *space)
{
    struct fields *f = &ask->fields;
    json_object *tools = field(f, owner, "tools", json_type_array), *tool;
    for (size_t i = 0; (tool = field_item(f, tools, i, "tools")); i++) {
        const char *type = field_needed_text(f, tool, "type");
        if (is(type, "namespace") && !*space) {
            read_tools(ask, tool, field_needed_text(f, tool, "name"));
        } else if (is(type, "function") || is(type, "custom")) {
            const char *name = field_needed_text(f, tool, "name");
            char *flat = flat_name(ask, space, name);
            if (!flat)
                return;
            alias_add(ask, flat, space, name, type);
            if (is(type, "custom"))
                custom_add_tool(ask, flat, tool, field(f, tool, "format", json_type_object));
            else
                ask_add_tool(ask, flat, tool, "parameters");
            free(flat);
        } else {
            ask_warn(ask, "a tool of the type", type);
        }
    }
}

/* One turn comes as several items: reasoning, text and calls, in that order. */
static struct message *assistant_turn(struct ask *ask, enum part_kind kind)
{
    struct message *last = conversation_last(&ask->conversation);
    bool goes_on =
        last && last->role == ROLE_ASSISTANT && (kind == PART_CALL || last->calls.count || !last->text.count);
    return goes_on ? last : ask_add_message(ask, ROLE_ASSISTANT);
}

static void read_reasoning(struct ask *ask, const json_object *item)
{
    struct fields *f = &ask->fields;
    const char *key = json_length(field(f, item, "content", json_type_array)) ? "content" : "summary";
    json_object *parts = field(f, item, key, json_type_array), *part;
    for (size_t i = 0; (part = field_item(f, parts, i, key)); i++)
        ask_add_reasoning(ask, assistant_turn(ask, PART_REASONING), field(f, part, "text", json_type_string));
}

static void read_call(struct ask *ask, const json_object *item, bool custom)
{
    struct fields *f = &ask->fields;
    char *name = flat_name(ask, field_text(f, item, "namespace", ""), field_needed_text(f, item, "name"));
    const char *id = field_text(f, item, "call_id", "");
    if (name && custom)
        custom_add_call(ask, assistant_turn(ask, PART_CALL), id, name, item);
    else if (name)
        ask_add_call(ask, assistant_turn(ask, PART_CALL), id, name, json_member(item, "arguments"));
    free(name);
}

static void read_item(struct ask *ask, const json_object *item)
{
    struct fields *f = &ask->fields;
    const char *type = field_text(f, item, "type", "message");
    if (is(type, "message")) {
        enum role role = ask_read_role(ask, item);
        ask_add_content(ask,
                        role == ROLE_ASSISTANT ? assistant_turn(ask, PART_TEXT) : ask_add_message(ask, role),
                        ask_read_content(ask, item, role));
    } else if (is(type, "reasoning")) {
        read_reasoning(ask, item);
    } else if (is(type, "function_call") || is(type, "custom_tool_call")) {
        read_call(ask, item, is(type, "custom_tool_call"));
    } else if (is(type, "function_call_output") || is(type, "custom_tool_call_output")) {
        if (!json_member(item, "output"))
            fields_refuse(f, "a %s has no output; give the tool's result as output", type);
        ask_add_content(ask, ask_add_result(ask, field_text(f, item, "call_id", "")),
                        json_member(item, "output"));
    } else if (is(type, "additional_tools")) {
        read_tools(ask, item, "");
    } else if (is(type, "item_reference")) {
        fields_refuse(f, "item_reference is not supported, since nothing is stored; send the item itself");
    } else {
        ask_warn(ask, "an item of the type", type);
    }
}

static void read_logprobs(struct ask *ask)
{
    json_object *included = field(&ask->fields, ask->body, "include", json_type_array);
    for (size_t i = 0; i < json_length(included); i++) {
        const char *name = json_object_get_string(json_object_array_get_idx(included, i));
        if (name && is(name, "message.output_text.logprobs"))
            ask->rivals =
                (int)field_integer(&ask->fields, ask->body, "top_logprobs", BETWEEN(0, RIVAL_LIMIT), 0);
    }
}

void responses_read(struct ask *ask)
{
    static const char *const stateful[] = {"previous_response_id", "conversation", "prompt"};
    struct fields *f = &ask->fields;
    for (size_t i = 0; i < COUNT_OF(stateful); i++)
        if (json_member(ask->body, stateful[i]))
            fields_refuse(
                f, "%s is not supported, since nothing is stored; send the whole conversation as input",
                stateful[i]);
    ask_refuse_if(ask, field_flag(f, ask->body, "background", false), "background");

    if (*field_text(f, ask->body, "instructions", ""))
        ask_add_content(ask, ask_add_message(ask, ROLE_SYSTEM), json_member(ask->body, "instructions"));
    json_object *input = json_member(ask->body, "input"), *item;
    if (json_object_is_type(input, json_type_string))
        ask_add_content(ask, ask_add_message(ask, ROLE_USER), input);
    else
        field_needed(f, ask->body, "input", json_type_array);
    for (size_t i = 0; (item = field_item(f, input, i, "input")); i++)
        read_item(ask, item);

    read_tools(ask, ask->body, "");
    ask_read_tool_choice(ask);
    settings_read(ask);
    read_logprobs(ask);
    /* Codex sends this for the models that it knows, so it cannot be refused. */
    if (!is(field_text(f, field(f, ask->body, "text", json_type_object), "verbosity", "medium"), "medium"))
        ask_warn(ask, "the hint", "verbosity");
    if (field_is_filled(ask->body, "context_management"))
        ask_warn(ask, "the field", "context_management");
    ask_refuse_foreign(ask, (const char *[]){"messages", "system", NULL}, "instructions and input");
}
