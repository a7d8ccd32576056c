/* The input is a template and, after a form feed, optional variables as JSON. */
#include "fuzz.h"

#include "text/jinja.h"

#include <string.h>

enum { STEP_LIMIT = 50 * 1000 };

static const char usual_variables[] =
    "{'s': '  Héllo, wörld 😀\\n', 'odd': 'a\\u0000\\\"\\u2028<&>\xff\xe2', 'n': [3, 1, 2], 'd': {'b': 1, "
    "'A': "
    "[1.0, null, true], 'items': {}}, 'people': [{'name': 'bo', 'age': 30, 'at': {'city': 'Oslo'}}, {'name': "
    "'Al', 'age': 25, 'at': {'city': 'Rome'}, 'pet': 'cat'}], 'tree': [{'v': 1, 'kids': [{'v': 2}]}], "
    "'bounds': [18446744073709551615, -9223372036854775808, 1e300]}";

bool fuzz_jinja(struct text_span input)
{
    static json_object *usual;
    if (!usual) {
        usual = json_tokener_parse(usual_variables);
        REQUIRE(jinja_literal(json_member(usual, "s")) && jinja_literal(json_member(usual, "people")));
    }
    struct text_span source = take_until(&input, '\f');
    struct jinja_input job = {.source = source.start,
                              .length = span_length(source),
                              .variables = object_of(input),
                              .defaults = usual,
                              .step_limit = STEP_LIMIT};
    struct jinja_output output;
    sl_error error = {0};
    bool ok = explained(jinja_render(&job, &output, &error), &error);
    for (size_t i = 0, end = 0; ok && i < output.literal.count; end = output.literal.items[i++].end) {
        struct text_range range = output.literal.items[i];
        REQUIRE(end <= range.start && range.start < range.end && range.end <= output.text.count);
    }
    jinja_output_free(&output);
    json_object_put(job.variables);
    return ok;
}
