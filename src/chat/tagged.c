#include "chat/tagged.h"

#include "base/arith.h"
#include "chat/conversation.h"

#include <stdlib.h>
#include <string.h>

/* Sets of json_type, with all numbers as one kind. */
enum { STRING = 1 << json_type_string, NOTHING = 1 << json_type_null, NUMBER = 1 << json_type_double };

/* References may go round in circles. */
enum { SCHEMA_VISITS = 256 };

/* Of bookmarks. */
enum { LEVEL_ARGUMENTS, LEVEL_SEARCH, LEVEL_TEXT };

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
            return type == json_type_int ? NUMBER : 1U << type;
    return 0;
}

static unsigned type_of(const json_object *value)
{
    return json_object_is_type(value, json_type_int) ? NUMBER : 1U << json_object_get_type(value);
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
    const char *reference = json_string(schema, "$ref");
    json_object *target = NULL;
    if (reference && *reference == '#' &&
        json_pointer_get((json_object *)typing->root, reference + 1, &target) == 0)
        add_types(typing, target);
}

/* Zero if the schema does not say. */
static unsigned declared_types(const struct scanner *s, struct json_span key)
{
    char *tool = strndup(s->name.start, span_length(s->name)),
         *parameter = strndup(key.start, span_length(key));
    struct typing typing = {.root = tool && parameter ? json_member(tools_find(s->tools, tool), "parameters")
                                                      : NULL};
    if (typing.root)
        add_types(&typing, json_member(json_member(typing.root, "properties"), parameter));
    free(parameter);
    free(tool);
    return typing.types;
}

static unsigned type_starting_with(char first)
{
    switch (first) {
    case '"': return STRING;
    case '{': return 1U << json_type_object;
    case '[': return 1U << json_type_array;
    case 't':
    case 'f': return 1U << json_type_boolean;
    case 'n': return NOTHING;
    default: return NUMBER;
    }
}

static void emit_typed(struct scanner *s, struct json_span text, unsigned allowed)
{
    struct json_writer json = {0};
    unsigned type = scan_text(text, &json) ? type_starting_with(*json.text.items) : STRING;
    if (type != STRING && (allowed & type || !(allowed & STRING)))
        scan_emit(s, json.text.items);
    else
        json_print(s->out, "%.*s", (int)span_length(text), text.start);
    free(json.text.items);
}

/* Models sometimes leave out the inner closing tag, or stop before both. */
static bool sees_close(struct scanner *s, const struct tags *tags)
{
    return scan_sees(s, tags->close) || scan_sees(s, "</tool_call>") || scan_ended(s);
}

/* A value may hold its own closing tag, as when an agent edits a parser. What follows tells them apart. */
static bool accept_value_close(struct scanner *s, const struct tags *tags)
{
    struct scanner ahead = *s;
    if (tags->framed)
        scan_accept(&ahead, "\n");
    bool closed = scan_accept(&ahead, tags->value_close);
    if (closed)
        scan_space(&ahead);
    closed = closed && (scan_sees(&ahead, tags->key_open) || sees_close(&ahead, tags));
    s->state = ahead.state;
    s->at = closed ? ahead.at : s->at;
    return closed;
}

/* The text is final as far as it goes, even if the scanner has stopped after it. */
static void emit_text(struct scanner *s, struct json_span text)
{
    struct scanner copier = *s;
    copier.state = SCAN_OK;
    copier.at = text.start;
    scan_emit(&copier, "\"");
    struct scan_loop loop = scan_resume(&copier, LEVEL_TEXT);
    json_escape(s->out, copier.at, (size_t)(text.end - copier.at));
    copier.at = text.end;
    scan_mark(&copier, loop);
    s->skipped = copier.skipped;
    scan_emit(s, "\"");
}

static void scan_bare_value(struct scanner *s, const struct tags *tags, unsigned types)
{
    struct scan_loop loop = scan_resume(s, LEVEL_SEARCH);
    struct json_span text = {loop.start, s->at};
    while (!accept_value_close(s, tags) && !s->state) {
        if (s->at == s->end)
            scan_fail(s);
        else
            text.end = ++s->at;
        scan_mark(s, loop);
    }
    /* A text, such as a file's, streams. Anything else has to be seen whole. */
    if (types == STRING || (types == (STRING | NOTHING) && span_length(text) > strlen("null")))
        emit_text(s, text);
    else if (!s->state)
        emit_typed(s, text, types);
}

void scan_tagged(struct scanner *s, const struct tags *tags)
{
    scan_emit(s, "{");
    struct scan_loop loop = scan_resume(s, LEVEL_ARGUMENTS);
    for (bool first = s->at == loop.start; scan_space(s), !sees_close(s, tags) && !s->state; first = false) {
        scan_expect(s, tags->key_open);
        struct json_span key = scan_word(s, "<>\n");
        scan_expect(s, tags->key_close);
        if (tags->framed) {
            scan_accept(s, "\n");
        } else {
            scan_space(s);
            scan_expect(s, tags->value_open);
        }
        if (s->state)
            return;
        json_print(s->out, first ? "%.*s: " : ", %.*s: ", (int)span_length(key), key.start);
        scan_bare_value(s, tags, declared_types(s, key));
        scan_mark(s, loop);
    }
    scan_accept(s, tags->close);
    scan_emit(s, "}");
}
