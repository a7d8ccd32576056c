#include "protocol/request.h"

#include "base/arith.h"
#include "chat/tools.h"

#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

enum {
    MAX_WARNINGS = 8,
    TOOL_BYTES = 7 * KIB, /* the most that the JSON objects of one tool take */
    TOOL_COPIES = 3,
};

void api_request_free(struct api_request *api)
{
    conversation_free(&api->conversation);
    json_object_put(api->aliases);
    free(api->warnings.text.items);
}

static bool is_printable(utf8proc_int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category != UTF8PROC_CATEGORY_CC && category != UTF8PROC_CATEGORY_CF &&
           category != UTF8PROC_CATEGORY_ZL && category != UTF8PROC_CATEGORY_ZP;
}

void text_blank_controls(char *line)
{
    char *out = line;
    for (const char *in = line; *in;) {
        utf8proc_int32_t code;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)in, -1, &code);
        if (length > 0 && is_printable(code)) {
            memmove(out, in, (size_t)length);
            out += length;
        } else {
            *out++ = ' ';
        }
        in += MAX(length, 1);
    }
    *out = '\0';
}

void api_request_warn(struct api_request *api, const char *what, const char *name)
{
    if (api->warning_count++ >= MAX_WARNINGS)
        return;
    char line[160];
    snprintf(line, sizeof line, "left out %s '%.60s', which is not supported", what, name);
    json_next(&api->warnings);
    json_print(&api->warnings, "%s", line);
    text_blank_controls(line);
    if (api->warn)
        api->warn(api->log, line);
}

bool api_request_hold_tool(struct api_request *api, size_t text_bytes)
{
    uint64_t bytes = TOOL_BYTES + TOOL_COPIES * text_bytes;
    return !api->fields.failed && fields_check(&api->fields, !api->hold || api->hold(api->payer, bytes));
}

void api_request_refuse_if(struct api_request *api, bool is_set, const char *name)
{
    if (is_set)
        fields_refuse(&api->fields, "%s is not supported; leave it out", name);
}

void api_request_refuse_foreign(struct api_request *api, const char *const *keys, const char *own)
{
    for (; *keys; keys++)
        if (field_is_filled(api->body, *keys))
            fields_refuse(&api->fields, "%s belongs to another API; this route takes %s", *keys, own);
}

void api_request_append(struct api_request *api, struct string *to, const char *text)
{
    fields_check(&api->fields, string_append_text(to, text, api->fields.error));
}

void api_request_choose_tool(struct api_request *api, const char *name)
{
    api->conversation.tool_choice = TOOLS_REQUIRED;
    api_request_append(api, &api->conversation.chosen_tool, name);
}

enum role api_request_read_role(struct api_request *api, const json_object *message)
{
    const char *role = field_needed_text(&api->fields, message, "role");
    if (text_equals(role, "system") || text_equals(role, "developer"))
        return ROLE_SYSTEM;
    if (text_equals(role, "tool") || text_equals(role, "function"))
        return ROLE_TOOL;
    if (!text_equals(role, "user") && !text_equals(role, "assistant"))
        fields_refuse(&api->fields,
                      "a message's role is '%.40s'; give system, developer, user, assistant or tool", role);
    return text_equals(role, "user") ? ROLE_USER : ROLE_ASSISTANT;
}

json_object *api_request_read_content(struct api_request *api, const json_object *message, enum role role)
{
    json_object *content = json_member(message, "content");
    bool no_parts = json_object_is_type(content, json_type_array) && !json_length(content);
    if (!content || (no_parts && role == ROLE_USER))
        fields_refuse(&api->fields, "a message of the role '%.40s' has no content; give its text as content",
                      field_text(&api->fields, message, "role", ""));
    return content;
}

struct chat_message *api_request_add_message(struct api_request *api, enum role role)
{
    if (api->fields.failed)
        return NULL;
    struct chat_message *message = conversation_add(&api->conversation, role, api->fields.error);
    fields_check(&api->fields, message != NULL);
    return message;
}

void api_request_add_tool(struct api_request *api, const char *name, const json_object *tool,
                          const char *schema_key)
{
    struct fields *f = &api->fields;
    const char *description = field_text(f, tool, "description", NULL);
    json_object *schema = field(f, tool, schema_key, json_type_object);
    if (!*name)
        fields_refuse(f, "a tool's name is empty; give it one");
    struct conversation *c = &api->conversation;
    if (api_request_hold_tool(api, strlen(name) + (description ? strlen(description) : 0)) &&
        fields_check(f, conversation_add_tool(c, name, description, schema, f->error)) &&
        field_flag(f, tool, "strict", false))
        tool_make_strict(
            json_member(json_object_array_get_idx(c->tools, json_length(c->tools) - 1), "function"));
}

static void append_json(struct api_request *api, struct string *to, json_object *string)
{
    if (string)
        fields_check(&api->fields,
                     string_append(to, json_object_get_string(string),
                                   (size_t)json_object_get_string_len(string), api->fields.error));
}

/* Adds a line for each heading of a document or a search result. */
static void add_headings(struct api_request *api, struct chat_message *message, const json_object *part)
{
    static const char *const keys[] = {"title", "source", "context"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (json_string(part, keys[i])) {
            api_request_append(api, &message->text, json_string(part, keys[i]));
            api_request_append(api, &message->text, "\n");
        }
}

void api_request_add_part(struct api_request *api, struct chat_message *message, json_object *part)
{
    if (!message)
        return;
    struct fields *f = &api->fields;
    const char *type = field_text(f, part, "type", "text");
    json_object *source = json_member(part, "source");
    if (text_equals(type, "text") || text_equals(type, "input_text") || text_equals(type, "output_text")) {
        append_json(api, &message->text, field_needed(f, part, "text", json_type_string));
    } else if (text_equals(type, "refusal")) {
        append_json(api, &message->text, field(f, part, "refusal", json_type_string));
    } else if (text_equals(type, "document") && text_equals(field_text(f, source, "type", ""), "text")) {
        add_headings(api, message, part);
        append_json(api, &message->text, field_needed(f, source, "data", json_type_string));
    } else if (text_equals(type, "document") && text_equals(field_text(f, source, "type", ""), "content")) {
        add_headings(api, message, part);
        api_request_add_content(api, message, json_member(source, "content"));
    } else if (text_equals(type, "search_result")) {
        add_headings(api, message, part);
        api_request_add_content(api, message, json_member(part, "content"));
    } else if (text_equals(type, "tool_reference")) {
        /* Claude Code's search for a tool gives this. The model is shown deferred tools like any other. */
        api_request_append(api, &message->text, "The tool ");
        api_request_append(api, &message->text, field_needed_text(f, part, "tool_name"));
        api_request_append(api, &message->text, " is now available.\n");
    } else {
        api_request_append(api, &message->text,
                           strstr(type, "image")
                               ? "[An image was left out: this model reads only text.]"
                               : "[An attachment was left out: this model reads only text.]");
        api_request_warn(api, "content of the type", type);
    }
}

void api_request_add_content(struct api_request *api, struct chat_message *message, json_object *content)
{
    if (!message)
        return;
    if (json_object_is_type(content, json_type_string))
        append_json(api, &message->text, content);
    else if (content && !json_object_is_type(content, json_type_array))
        fields_refuse(&api->fields, "a message's content is malformed; give a string or an array of parts");
    json_object *part;
    for (size_t i = 0; (part = field_item(&api->fields, content, i, "content")); i++)
        api_request_add_part(api, message, part);
}

void api_request_add_reasoning(struct api_request *api, struct chat_message *message, json_object *string)
{
    if (message)
        append_json(api, &message->reasoning, string);
}

void api_request_add_call(struct api_request *api, struct chat_message *message, const char *id,
                          const char *name, json_object *arguments)
{
    struct tool_call *call =
        message && !api->fields.failed ? message_add_call(message, api->fields.error) : NULL;
    if (!fields_check(&api->fields, call != NULL) || !call)
        return;
    api_request_append(api, &call->id, id);
    api_request_append(api, &call->name, name);
    struct json_writer text = {0};
    if (json_object_is_type(arguments, json_type_string))
        json_raw(&text, json_object_get_string(arguments), (size_t)json_object_get_string_len(arguments));
    else if (arguments)
        json_write_value(&text, arguments);
    call->arguments = text.text;
    fields_check(&api->fields, !text.failed || FAIL_MEMORY(api->fields.error));
}

struct chat_message *api_request_add_result(struct api_request *api, const char *id)
{
    struct chat_message *message = api_request_add_message(api, ROLE_TOOL);
    api_request_add_call(api, message, id, "", NULL);
    return message;
}
