#include "chat/template/variables.h"

#include "chat/tool_format.h"
#include "text/jinja.h"

#include <limits.h>

static const char *const role_names[] = {
    [ROLE_SYSTEM] = "system", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant", [ROLE_TOOL] = "tool"};

/* With no ranges given, all of it is literal. */
static bool add_marked(json_object *object, const char *key, const struct string *text,
                       const struct text_ranges *literal, sl_error *error)
{
    if (text->count >= INT_MAX)
        return FAIL(error, SL_ERROR_ARGUMENT, "a message is longer than 2 GiB; shorten it");
    json_object *string = json_object_new_string_len(text->count ? text->items : "", (int)text->count);
    return json_add(object, key, literal ? jinja_literal_ranges(string, literal) : jinja_literal(string),
                    error);
}

static bool add_text(json_object *object, const char *key, const struct string *text, sl_error *error)
{
    return add_marked(object, key, text, NULL, error);
}

static bool add_call(json_object *calls, const struct call *call, sl_error *error)
{
    json_object *object = jinja_literal(json_tokener_parse("{'type': 'function', 'function': {}}"));
    json_object *function = json_member(object, "function");
    return json_add(calls, NULL, object, error) && add_text(object, "id", &call->id, error) &&
           add_text(function, "name", &call->name, error) &&
           json_add(function, "arguments", call_arguments(call), error);
}

static bool add_calls(json_object *object, const struct message *message, sl_error *error)
{
    if (message->role == ROLE_TOOL)
        return add_text(object, "tool_call_id", &message->calls.items->id, error) &&
               add_text(object, "name", &message->calls.items->name, error);
    json_object *calls = json_object_new_array();
    bool ok = json_add(object, "tool_calls", calls, error);
    for (size_t i = 0; ok && i < message->calls.count; i++)
        ok = add_call(calls, &message->calls.items[i], error);
    return ok;
}

static bool add_message(json_object *messages, const struct message *message, sl_error *error)
{
    json_object *object = json_object_new_object();
    bool ok = json_add(messages, NULL, object, error) &&
              json_add(object, "role", json_object_new_string(role_names[message->role]), error) &&
              add_marked(object, "content", &message->text,
                         message->role == ROLE_ASSISTANT ? &message->literal_text : NULL, error) &&
              (!message->name.count || add_text(object, "name", &message->name, error));
    /* Most templates read the first name, gpt-oss's and LFM's the second. */
    if (ok && message->reasoning.count)
        ok = add_marked(object, "reasoning_content", &message->reasoning, &message->literal_reasoning,
                        error) &&
             add_marked(object, "thinking", &message->reasoning, &message->literal_reasoning, error);
    return ok && (!message->calls.count || add_calls(object, message, error));
}

/* Most templates read the first name, DeepSeek's and Granite's the second. */
static bool switch_thinking(json_object *variables, bool on, sl_error *error)
{
    return json_add(variables, "enable_thinking", json_object_new_boolean(on), error) &&
           json_add(variables, "thinking", json_object_new_boolean(on), error);
}

/* Most templates read the first name, Muse's the second. */
static bool set_effort(json_object *variables, const char *level, sl_error *error)
{
    return json_add(variables, "reasoning_effort", json_object_new_string(level), error) &&
           json_add(variables, "reasoning_strength", json_object_new_string(level), error);
}

static bool add_given(json_object *variables, json_object *given, sl_error *error)
{
    json_object_object_foreach(given, name, member)
    {
        if (json_object_object_add(variables, name, jinja_literal(member)) != 0)
            return FAIL_MEMORY(error);
        json_object_get(member);
    }
    return true;
}

static bool fill_in(json_object *variables, const struct conversation *c, sl_error *error)
{
    for (size_t i = 0; i < c->messages.count; i++)
        if (!add_message(json_member(variables, "messages"), &c->messages.items[i], error))
            return false;
    return json_add(variables, "add_generation_prompt", json_object_new_boolean(!c->no_generation_prompt),
                    error) &&
           (!c->tools || json_add(variables, "tools", jinja_literal(json_object_get(c->tools)), error)) &&
           (!c->thinking || switch_thinking(variables, c->thinking == THINKING_ON, error)) &&
           (!c->effort || set_effort(variables, effort_names[c->effort], error)) &&
           (!c->variables || add_given(variables, c->variables, error));
}

json_object *chat_variables(const struct conversation *conversation, sl_error *error)
{
    json_object *variables = json_tokener_parse("{'messages': [], 'tools': null, 'documents': null}");
    if (variables ? fill_in(variables, conversation, error) : FAIL_MEMORY(error))
        return variables;
    json_object_put(variables);
    return NULL;
}
