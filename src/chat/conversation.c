#include "chat/conversation.h"

#include "chat/reply/partial_json.h"

#include <stdlib.h>
#include <string.h>

enum { CALL_LIMIT = 1024, TOOL_LIMIT = 4096 };

const char *const effort_names[EFFORTS] = {"default", "none", "minimal", "low",
                                           "medium",  "high", "xhigh",   "max"};

bool effort_parse(const char *name, enum effort *effort, sl_error *error)
{
    for (*effort = 0; *effort < EFFORTS; ++*effort)
        if (strcmp(name, effort_names[*effort]) == 0)
            return true;
    return FAIL(error, SL_ERROR_ARGUMENT,
                "there is no reasoning effort '%.40s'; give none, minimal, low, medium, high, xhigh or max",
                name);
}

static void message_free(struct message *message)
{
    for (size_t i = 0; i < message->calls.count; i++) {
        free(message->calls.items[i].id.items);
        free(message->calls.items[i].name.items);
        free(message->calls.items[i].arguments.items);
    }
    free(message->calls.items);
    free(message->reasoning.items);
    free(message->text.items);
    free(message->name.items);
    free(message->literal_text.items);
    free(message->literal_reasoning.items);
}

void conversation_drop_messages(struct conversation *conversation)
{
    while (conversation->messages.count)
        message_free(&conversation->messages.items[--conversation->messages.count]);
}

void conversation_free(struct conversation *conversation)
{
    conversation_drop_messages(conversation);
    free(conversation->messages.items);
    free(conversation->opening.items);
    free(conversation->opening_reasoning.items);
    free(conversation->chosen_tool.items);
    json_object_put(conversation->tools);
    json_object_put(conversation->variables);
    *conversation = (struct conversation){0};
}

struct message *conversation_last(const struct conversation *conversation)
{
    return conversation->messages.count ? &conversation->messages.items[conversation->messages.count - 1]
                                        : NULL;
}

struct message *conversation_add(struct conversation *conversation, enum role role, sl_error *error)
{
    return ARRAY_PUSH(&conversation->messages, (struct message){.role = role}, error)
               ? conversation_last(conversation)
               : NULL;
}

struct call *message_add_call(struct message *message, sl_error *error)
{
    bool ok = message->calls.count < CALL_LIMIT ||
              FAIL(error, SL_ERROR_ARGUMENT, "a message has more than %d tool calls; split it", CALL_LIMIT);
    return ok && ARRAY_PUSH(&message->calls, (struct call){0}, error)
               ? &message->calls.items[message->calls.count - 1]
               : NULL;
}

void conversation_continue_last(struct conversation *conversation)
{
    struct message *last = &conversation->messages.items[--conversation->messages.count];
    conversation->opening = last->text;
    conversation->opening_reasoning = last->reasoning;
    last->text = last->reasoning = (struct string){0};
    message_free(last);
}

json_object *tool_at(const json_object *tools, size_t index)
{
    return json_member(json_object_array_get_idx(tools, index), "function");
}

json_object *tool_named(const json_object *tools, struct text_span name)
{
    for (size_t i = 0; i < json_length(tools); i++)
        if (span_is(name, json_string(tool_at(tools, i), "name")))
            return tool_at(tools, i);
    return NULL;
}

json_object *tools_find(const json_object *tools, const char *name)
{
    return tool_named(tools, (struct text_span){name, name + strlen(name)});
}

/* Some templates fail on a tool that lacks a description or parameters. */
bool conversation_add_tool(struct conversation *conversation, const char *name, const char *description,
                           json_object *schema, sl_error *error)
{
    if (!conversation->tools && !(conversation->tools = json_object_new_array()))
        return FAIL_MEMORY(error);
    if (json_object_array_length(conversation->tools) == TOOL_LIMIT)
        return FAIL(error, SL_ERROR_ARGUMENT, "there are more than %d tools; offer fewer", TOOL_LIMIT);
    json_object *tool = json_tokener_parse("{'type': 'function', 'function': {}}");
    json_object *function = json_member(tool, "function");
    return json_add(conversation->tools, NULL, tool, error) &&
           json_add(function, "name", json_object_new_string(name), error) &&
           json_add(function, "description", json_object_new_string(description ? description : ""), error) &&
           json_add(function, "parameters",
                    schema ? json_object_get(schema)
                           : json_tokener_parse("{'type': 'object', 'properties': {}}"),
                    error);
}
