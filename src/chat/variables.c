#include "chat/variables.h"

#include "chat/source.h"
#include "text/jinja.h"

#include <limits.h>
#include <stdlib.h>

static const char *const role_names[] = {
    [ROLE_SYSTEM] = "system", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant", [ROLE_TOOL] = "tool"};

static bool add_message(json_object *messages, enum role role, const struct string *text, sl_error *error)
{
    if (text->count >= INT_MAX)
        return FAIL(error, SL_ERROR_ARGUMENT, "a message is longer than 2 GiB; shorten it");
    json_object *message = json_object_new_object();
    if (!chat_json_add(messages, NULL, message, error) ||
        !chat_json_add(message, "role", json_object_new_string(role_names[role]), error))
        return false;
    json_object *content = json_object_new_string_len(text->items, (int)text->count);
    return chat_json_add(message, "content", role == ROLE_ASSISTANT ? content : jinja_literal(content),
                         error);
}

/* System messages from `first_demoted` on count as the user's. */
static enum role role_at(const struct conversation *conversation, size_t index, size_t first_demoted)
{
    enum role role = conversation->messages[index].role;
    return role == ROLE_SYSTEM && index >= first_demoted ? ROLE_USER : role;
}

static bool add_messages(json_object *messages, const struct conversation *conversation, enum bending bending,
                         sl_error *error)
{
    size_t first_demoted = bending >= BEND_LATE_SYSTEM ? 0 : conversation->count;
    while (bending == BEND_LATE_SYSTEM && first_demoted < conversation->count &&
           conversation->messages[first_demoted].role == ROLE_SYSTEM)
        first_demoted++;

    struct string text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < conversation->count; i++) {
        const struct message *message = &conversation->messages[i];
        enum role role = role_at(conversation, i, first_demoted);
        ok = string_append(&text, "\n\n", text.count && message->length ? 2 : 0, error) &&
             string_append(&text, message->text, message->length, error);
        if (bending >= BEND_MERGE && role != ROLE_TOOL && i + 1 < conversation->count &&
            role_at(conversation, i + 1, first_demoted) == role)
            continue;
        ok = ok && add_message(messages, role, &text, error);
        text.count = 0;
    }
    free(text.items);
    return ok;
}

static bool add_none(json_object *variables, const char *name, sl_error *error)
{
    return json_object_object_add(variables, name, NULL) == 0 || FAIL_MEMORY(error);
}

/* Most templates read the first name, DeepSeek's and Granite's the second. */
static bool switch_thinking_off(json_object *variables, sl_error *error)
{
    return chat_json_add(variables, "enable_thinking", json_object_new_boolean(false), error) &&
           chat_json_add(variables, "thinking", json_object_new_boolean(false), error);
}

json_object *chat_variables(const struct conversation *conversation, enum bending bending,
                            bool generation_prompt, sl_error *error)
{
    json_object *variables = json_object_new_object();
    bool ok = variables || FAIL_MEMORY(error);
    ok = ok && chat_json_add(variables, "messages", json_object_new_array(), error) &&
         add_messages(json_member(variables, "messages"), conversation, bending, error) &&
         add_none(variables, "tools", error) && add_none(variables, "documents", error) &&
         chat_json_add(variables, "add_generation_prompt", json_object_new_boolean(generation_prompt),
                       error) &&
         (!conversation->no_thinking || switch_thinking_off(variables, error));
    if (ok)
        return variables;
    json_object_put(variables);
    return NULL;
}
