#include "chat/template/plain_tools.h"

#include "base/arith.h"
#include "base/json/size.h"
#include "base/json/write.h"

#include <stdlib.h>
#include <string.h>

/* For all the trial renders together. A real template takes a few thousand steps over one tool. */
enum { STEP_LIMIT = 100 * 1000 * 1000 };

/* The name of a type that every template knows, which is any but "null"; or NULL. */
static const char *known_type(json_object *type)
{
    return schema_type_bit(type) & ~TYPES_NULL ? json_object_get_string(type) : NULL;
}

static const char *first_known_type(const json_object *schema)
{
    json_object *types = json_member(schema, "type");
    const char *type = known_type(types);
    for (size_t i = 0; !type && i < json_length(types); i++)
        type = known_type(json_object_array_get_idx(types, i));
    return type;
}

static bool is_list_of_strings(const json_object *list)
{
    for (size_t i = 0; i < json_length(list); i++)
        if (!json_object_is_type(json_object_array_get_idx(list, i), json_type_string))
            return false;
    return json_object_is_type(list, json_type_array);
}

/* Whether every template can render this member of a schema. */
static bool is_plain_member(const char *key, json_object *member)
{
    if (strcmp(key, "type") == 0)
        return known_type(member) != NULL;
    if (strcmp(key, "enum") == 0 || strcmp(key, "required") == 0)
        return is_list_of_strings(member);
    if (strcmp(key, "properties") == 0 || strcmp(key, "items") == 0)
        return json_object_is_type(member, json_type_object);
    return strcmp(key, "description") == 0 && json_object_is_type(member, json_type_string);
}

static json_object *plain_member(const json_object *schema, const char *key)
{
    json_object *member = json_member(schema, key);
    return is_plain_member(key, member) ? member : NULL;
}

/* Writes a description, followed by the schema's members that are not plain. */
static void write_description(struct json_writer *out, const char *description, json_object *schema)
{
    struct json_writer text = {0};
    json_raw(&text, description, strlen(description));
    const char *open = *description ? " {" : "{";
    bool has_rest = false;
    for (const struct lh_entry *entry = json_first_member(schema); entry; entry = entry->next) {
        if (is_plain_member(lh_entry_k(entry), lh_entry_v(entry)))
            continue;
        const char *separator = has_rest ? ", " : open;
        json_raw(&text, separator, strlen(separator));
        json_print(&text, "%s: ", (const char *)lh_entry_k(entry));
        json_write_value(&text, lh_entry_v(entry));
        has_rest = true;
    }
    json_print(&text, has_rest ? "}" : "");
    json_print(out, "'description':%.*s", JSON_TEXT(text.text));
    out->failed |= text.failed;
    free(text.text.items);
}

static void write_schema(struct json_writer *out, json_object *schema);

static void write_properties(struct json_writer *out, const json_object *schema)
{
    json_object *properties = json_member(schema, "properties"), *required = plain_member(schema, "required");
    json_print(out, ",'properties':{");
    for (const struct lh_entry *entry = json_first_member(properties); entry; entry = entry->next) {
        json_next(out);
        json_print(out, "%s:", (const char *)lh_entry_k(entry));
        write_schema(out, lh_entry_v(entry));
    }
    json_print(out, required ? "},'required':" : "},'required':[]");
    if (required)
        json_write_value(out, required);
}

static void write_schema(struct json_writer *out, json_object *schema)
{
    const char *type = first_known_type(schema), *description = json_string(schema, "description");
    json_print(out, "{");
    if (type)
        json_print(out, "'type':%s,", type);
    write_description(out, description ? description : "", schema);
    if (plain_member(schema, "enum")) {
        json_print(out, ",'enum':");
        json_write_value(out, json_member(schema, "enum"));
    }
    if (plain_member(schema, "items")) {
        json_print(out, ",'items':");
        write_schema(out, json_member(schema, "items"));
    }
    if (plain_member(schema, "properties") || (type && strcmp(type, "object") == 0))
        write_properties(out, schema);
    json_print(out, "}");
}

static bool add_plain(const json_object *function, uint64_t room, struct plain_tools *out, sl_error *error)
{
    json_object *schema = json_member(function, "parameters");
    struct json_writer tool = {0};
    json_print(&tool, "{'type':'function','function':{'name':%s,", json_string(function, "name"));
    write_description(&tool, json_string(function, "description"), schema);
    json_print(&tool, ",'parameters':{'type':'object'");
    write_properties(&tool, schema);
    json_print(&tool, "}}}");
    out->bytes += tool.text.count + json_tree_bytes(&tool.text);
    bool ok =
        (!tool.failed || FAIL_MEMORY(error)) &&
        (!room || out->bytes < room ||
         FAIL(error, SL_ERROR_BUDGET, "the tools need more memory than they may have; raise the budget"));
    json_object *parsed = ok ? json_parse_object(tool.text.items, tool.text.count, "a tool", error) : NULL;
    free(tool.text.items);
    return parsed && json_add(out->tools, NULL, parsed, error);
}

/* Renders a greeting with only this tool, and adds the steps that it took to *steps. */
static bool renders_alone(const struct chat_source *source, json_object *tool, uint64_t room, uint64_t *steps,
                          sl_error *error)
{
    if (*steps >= STEP_LIMIT)
        return FAIL(error, SL_ERROR_TEMPLATE, "the template is too slow to try each tool");
    json_object *variables =
        json_tokener_parse("{'messages': [{'role': 'user', 'content': 'Hi'}], 'tools': [], "
                           "'documents': null, 'add_generation_prompt': true}");
    struct jinja_output output = {0};
    bool ok = (variables ? json_add(json_member(variables, "tools"), NULL, json_object_get(tool), error)
                         : FAIL_MEMORY(error)) &&
              chat_source_render(source, variables, STEP_LIMIT - *steps, room, &output, error);
    *steps += output.steps;
    jinja_output_free(&output);
    json_object_put(variables);
    return ok;
}

bool plain_tools_make(const struct chat_source *source, const struct conversation *conversation,
                      struct plain_tools *out, sl_error *error)
{
    *out = (struct plain_tools){.tools = json_object_new_array()};
    bool ok = out->tools || FAIL_MEMORY(error);
    uint64_t steps = 0, room = conversation->room;
    for (size_t i = 0; ok && i < json_length(conversation->tools); i++) {
        json_object *tool = json_object_array_get_idx(conversation->tools, i);
        if (renders_alone(source, tool, saturating_sub(room, out->bytes), &steps, error))
            ok = json_add(out->tools, NULL, json_object_get(tool), error);
        else
            ok = error->status == SL_ERROR_TEMPLATE &&
                 add_plain(json_member(tool, "function"), room, out, error);
    }
    return ok;
}
