#include "chat/conversation.h"

#include <stdlib.h>
#include <string.h>

enum { CALL_LIMIT = 1024, TOOL_LIMIT = 4096 };

const char *const effort_names[EFFORTS] = {"default", "none", "minimal", "low",
                                           "medium",  "high", "xhigh",   "max"};

bool effort_parse(const char *name, enum reasoning_effort *effort, sl_error *error)
{
    for (*effort = 0; *effort < EFFORTS; ++*effort)
        if (strcmp(name, effort_names[*effort]) == 0)
            return true;
    return FAIL(error, SL_ERROR_ARGUMENT,
                "there is no reasoning effort '%.40s'; give none, minimal, low, medium, high, xhigh or max",
                name);
}

static void message_free(struct chat_message *message)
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
    free(conversation->reply_prefix.items);
    free(conversation->reasoning_prefix.items);
    free(conversation->chosen_tool.items);
    json_object_put(conversation->tools);
    json_object_put(conversation->variables);
    *conversation = (struct conversation){0};
}

struct chat_message *conversation_last(const struct conversation *conversation)
{
    size_t count = conversation->messages.count;
    return count ? &conversation->messages.items[count - 1] : NULL;
}

struct chat_message *conversation_add(struct conversation *conversation, enum role role, sl_error *error)
{
    if (!ARRAY_PUSH(&conversation->messages, (struct chat_message){.role = role}, error))
        return NULL;
    return conversation_last(conversation);
}

struct tool_call *message_add_call(struct chat_message *message, sl_error *error)
{
    bool ok = message->calls.count < CALL_LIMIT ||
              FAIL(error, SL_ERROR_ARGUMENT, "a message has more than %d tool calls; split it", CALL_LIMIT);
    if (!ok || !ARRAY_PUSH(&message->calls, (struct tool_call){0}, error))
        return NULL;
    return &message->calls.items[message->calls.count - 1];
}

void conversation_continue_last(struct conversation *conversation)
{
    struct chat_message *last = &conversation->messages.items[--conversation->messages.count];
    conversation->reply_prefix = last->text;
    conversation->reasoning_prefix = last->reasoning;
    last->text = last->reasoning = (struct string){0};
    message_free(last);
}

json_object *call_arguments(const struct tool_call *call)
{
    const struct string *text = &call->arguments;
    if (!text->count)
        return json_object_new_object();
    sl_error cause;
    json_object *object = json_parse_object(text->items, text->count, "", &cause);
    if (object || cause.status == SL_ERROR_MEMORY)
        return object;
    object = json_object_new_object();
    if (object &&
        json_add(object, "arguments", json_object_new_string_len(text->items, (int)text->count), &cause))
        return object;
    json_object_put(object);
    return NULL;
}

/* Some templates fail on a tool that lacks a description or parameters, so both get defaults. */
bool conversation_add_tool(struct conversation *conversation, const char *name, const char *description,
                           json_object *schema, sl_error *error)
{
    if (!conversation->tools)
        conversation->tools = json_object_new_array();
    if (!conversation->tools)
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
