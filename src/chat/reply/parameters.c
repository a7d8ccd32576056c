#include "chat/reply/parameters.h"

#include "base/arith.h"
#include "chat/reply/schema.h"

#include <string.h>

/* References may go round in circles. */
enum { SCHEMA_VISITS = 256 };

struct typing {
    const json_object *root;
    unsigned types, visits;
};

static unsigned type_named(json_object *name)
{
    static const char *const names[] = {
        [json_type_null] = "null",    [json_type_boolean] = "boolean", [json_type_double] = "number",
        [json_type_int] = "integer",  [json_type_object] = "object",   [json_type_array] = "array",
        [json_type_string] = "string"};
    for (unsigned type = 0; json_object_is_type(name, json_type_string) && type < COUNT_OF(names); type++)
        if (strcmp(json_object_get_string(name), names[type]) == 0)
            return type == json_type_int ? TYPES_NUMBER : 1U << type;
    return 0;
}

static unsigned type_of(const json_object *value)
{
    return json_object_is_type(value, json_type_int) ? TYPES_NUMBER : 1U << json_object_get_type(value);
}

static void add_types(struct typing *typing, const json_object *schema)
{
    static const char *const unions[] = {"anyOf", "oneOf", "allOf"};
    if (!schema || ++typing->visits > SCHEMA_VISITS)
        return;
    json_object *type = json_member(schema, "type"), *values = json_member(schema, "enum");
    typing->types |= type_named(type);
    for (size_t i = 0; i < json_length(type); i++)
        typing->types |= type_named(json_object_array_get_idx(type, i));
    for (size_t i = 0; i < json_length(values); i++)
        typing->types |= type_of(json_object_array_get_idx(values, i));
    if (json_member(schema, "const"))
        typing->types |= type_of(json_member(schema, "const"));
    for (size_t u = 0; u < COUNT_OF(unions); u++)
        for (size_t i = 0; i < json_length(json_member(schema, unions[u])); i++)
            add_types(typing, json_object_array_get_idx(json_member(schema, unions[u]), i));
    add_types(typing, schema_referent(typing->root, schema));
}

bool tools_start_with(const json_object *tools, struct text_span start)
{
    size_t length = span_length(start);
    for (size_t i = 0; i < json_length(tools); i++) {
        const char *name = json_string(tool_at(tools, i), "name");
        if (strnlen(name, length) == length && memcmp(name, start.start, length) == 0)
            return true;
    }
    return false;
}

static const struct lh_entry *first_parameter(const json_object *tool)
{
    json_object *properties = json_member(json_member(tool, "parameters"), "properties");
    return json_object_is_type(properties, json_type_object) ? json_object_get_object(properties)->head
                                                             : NULL;
}

static const struct lh_entry *find_parameter(const json_object *tool, struct text_span key)
{
    const struct lh_entry *entry = first_parameter(tool);
    while (entry && !span_is(key, lh_entry_k(entry)))
        entry = entry->next;
    return entry;
}

bool tool_lists_parameters(const json_object *tool)
{
    return first_parameter(tool) != NULL;
}

bool tool_has_parameter(const json_object *tool, struct text_span key)
{
    return find_parameter(tool, key) != NULL;
}

unsigned tool_parameter_types(const json_object *tool, struct text_span key)
{
    const struct lh_entry *entry = find_parameter(tool, key);
    struct typing typing = {.root = json_member(tool, "parameters")};
    add_types(&typing, entry ? lh_entry_v(entry) : NULL);
    return typing.types;
}
