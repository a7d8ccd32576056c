/* Validating a strict tool's arguments against its JSON Schema. */
#include "support.h"

#include "base/arith.h"
#include "base/array.h"
#include "chat/conversation.h"

#include <stdlib.h>
#include <string.h>

/* Whether a tool whose one parameter has this schema takes this value. */
static bool admits(const char *schema, const char *value, bool strict)
{
    sl_error error;
    char *whole =
        string_format(&error, "{'properties': {'v': %s}, '$defs': {'n': {'type': 'integer'}}}", schema);
    char *text = string_format(&error, "{\"v\": %s}", value);
    json_object *parameters = json_tokener_parse(whole);
    assert_non_null(parameters);
    struct conversation conversation = {0};
    assert_ok(conversation_add_tool(&conversation, "f", NULL, parameters, &error), &error);
    if (strict)
        tool_make_strict(tools_find(conversation.tools, span_of("f")));
    bool admitted = tool_accepts_arguments(tools_find(conversation.tools, span_of("f")),
                                           &(struct string){text, .count = strlen(text)});
    conversation_free(&conversation);
    json_object_put(parameters);
    free(text);
    free(whole);
    return admitted;
}

static void each_keyword_tells_good_values_from_bad(void **state)
{
    (void)state;
    static const struct {
        const char *schema, *good, *bad;
    } cases[] = {
        {"{'type': 'integer'}", "12.0", "12.5"},
        {"{'type': 'integer'}", "12", "'12'"},
        {"{'type': 'number'}", "1", "true"},
        {"{'type': 'boolean'}", "false", "0"},
        {"{'type': ['string', 'null']}", "null", "[]"},
        {"{'type': 'object'}", "{}", "null"},
        {"{'enum': ['a', 1, null]}", "1.0", "'b'"},
        {"{'const': null}", "null", "false"},
        {"{'minimum': 1}", "1", "0.9"},
        {"{'maximum': 1}", "'text'", "2"},
        {"{'exclusiveMinimum': 1}", "1.1", "1"},
        {"{'exclusiveMaximum': 1}", "0", "1"},
        {"{'multipleOf': 0.1}", "0.3", "0.35"},
        {"{'maxLength': 2}", "'é🌊'", "'abc'"},
        {"{'minLength': 1}", "'a'", "''"},
        {"{'pattern': '^a+$'}", "'aa'", "'aa\\n'"},
        {"{'pattern': 'b'}", "'abc'", "'ac'"},
        {"{'type': 'array', 'items': {'type': 'string'}}", "['a']", "['a', 1]"},
        {"{'prefixItems': [{'type': 'string'}], 'items': false}", "['a']", "['a', 'b']"},
        {"{'minItems': 1}", "[0]", "[]"},
        {"{'maxItems': 1}", "[0]", "[0, 0]"},
        {"{'required': ['a']}", "{'a': null}", "{'b': 1}"},
        {"{'properties': {'a': {}}, 'additionalProperties': false}", "{'a': 1}", "{'a': 1, 'b': 1}"},
        {"{'additionalProperties': {'type': 'string'}}", "{'a': ''}", "{'a': 1}"},
        {"{'anyOf': [{'type': 'string'}, {'$ref': '#/$defs/n'}]}", "1", "1.5"},
        {"{'allOf': [{'minimum': 1}, {'maximum': 2}]}", "2", "3"},
        {"{'oneOf': [{'minimum': 1}, {'maximum': 2}]}", "3", "2"},
        {"{'anyOf': [{'type': 'null'}, {'type': 'object', '$ref': '#'}]}", "{'v': {'v': null}}",
         "{'v': {'v': 1}}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (!admits(cases[i].schema, cases[i].good, true) || admits(cases[i].schema, cases[i].bad, true) ||
            !admits(cases[i].schema, cases[i].bad, false))
            fail_msg("%s", cases[i].schema);
}

static void endless_schemas_admit_nothing(void **state)
{
    (void)state;
    assert_false(admits("{'anyOf': [{'$ref': '#/properties/v'}, {'$ref': '#/properties/v'}]}", "1", true));
    assert_false(
        admits("{'pattern': '^(a|aa)+$'}", "'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!'", true));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_keyword_tells_good_values_from_bad),
        cmocka_unit_test(endless_schemas_admit_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
