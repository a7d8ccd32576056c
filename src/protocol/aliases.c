#include "protocol/aliases.h"

#include "protocol/long_events.h"

#include <stdlib.h>

#define CUSTOM_PARAMETER "input"

void alias_add(struct api_request *req, const char *flat, const char *space, const char *name,
               const char *type)
{
    sl_error *error = req->fields.error;
    req->aliases = req->aliases ? req->aliases : json_object_new_object();
    json_object *alias = req->aliases ? json_object_new_object() : NULL;
    fields_check(&req->fields,
                 json_add(req->aliases, flat, alias, error) &&
                     json_add(alias, "type", json_object_new_string(type), error) &&
                     json_add(alias, "name", json_object_new_string(name), error) &&
                     (!*space || json_add(alias, "namespace", json_object_new_string(space), error)));
}

/* Its grammar cannot be enforced, but the model can read it. */
void custom_add_tool(struct api_request *req, const char *name, const json_object *tool,
                     const json_object *grammar)
{
    struct fields *f = &req->fields;
    const char *rules = field_text(f, grammar, "definition", "");
    char *description =
        string_format(f->error, "%s%s%s", field_text(f, tool, "description", ""),
                      *rules ? "\n\nThe " CUSTOM_PARAMETER " follows this grammar:\n" : "", rules);
    json_object *schema =
        json_tokener_parse("{'type': 'object', 'properties': {'" CUSTOM_PARAMETER "': {'type': 'string', "
                           "'description': 'The whole text'}}, 'required': ['" CUSTOM_PARAMETER "']}");
    if (fields_check(f, description != NULL) && description &&
        api_request_hold_tool(req, strlen(name) + strlen(description)))
        fields_check(f, conversation_add_tool(&req->conversation, name, description, schema, f->error));
    json_object_put(schema);
    free(description);
}

void custom_add_call(struct api_request *req, struct message *message, const char *id, const char *name,
                     const json_object *call)
{
    struct fields *f = &req->fields;
    json_object *arguments = json_object_new_object(), *input = field(f, call, "input", json_type_string);
    if (input && arguments)
        fields_check(f, json_add(arguments, CUSTOM_PARAMETER, json_object_get(input), f->error));
    api_request_add_call(req, message, id, name, arguments);
    json_object_put(arguments);
}

bool custom_is_called(const struct exchange *x, const struct part *part)
{
    const char *type =
        part->kind == PART_CALL ? json_string(json_member(x->req.aliases, part->name.items), "type") : NULL;
    return type && is(type, "custom");
}

/* A model may call its one parameter something else. The caller releases the string. */
static json_object *input_of(struct exchange *x, const struct part *part)
{
    json_object *arguments = call_arguments(&(struct call){.arguments = part->text});
    json_object *input = json_member(arguments, CUSTOM_PARAMETER);
    if (!input && arguments && json_object_object_length(arguments) == 1)
        input = lh_entry_v(json_object_get_object(arguments)->head);
    input = json_object_is_type(input, json_type_string)
                ? json_object_get(input)
                : json_object_new_string_len(part->text.items, (int)part->text.count);
    x->out->failed |= !arguments || !input;
    json_object_put(arguments);
    return input;
}

void custom_write_input(struct exchange *x, const struct part *part)
{
    json_object *input = input_of(x, part);
    json_write_value(x->out, input);
    json_object_put(input);
}

void custom_stream_input(struct exchange *x, const struct part *part,
                         void (*add)(struct exchange *x, const struct part *part, const char *text,
                                     size_t length))
{
    json_object *input = input_of(x, part);
    const char *text = json_object_get_string(input);
    for (size_t at = 0, length = (size_t)json_object_get_string_len(input); at < length;) {
        size_t width = 0, piece = event_piece(text + at, length - at, &width);
        add(x, part, text + at, piece);
        at += piece;
    }
    json_object_put(input);
}
