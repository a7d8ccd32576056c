/* The input is an Ollama template, which is translated and then rendered. */
#include "fuzz.h"

#include "chat/template/go_template.h"
#include "text/jinja.h"

#include <stdlib.h>

enum { STEP_LIMIT = 50 * 1000 };

bool fuzz_go_template(struct text_span input)
{
    static json_object *variables;
    if (!variables)
        variables = json_tokener_parse(
            "{'add_generation_prompt': true, 'tools': [{'function': {'name': 'f'}}], 'messages': [{'role': "
            "'system', 'content': 's'}, {'role': 'user', 'content': 'u'}, {'role': 'assistant', 'content': "
            "'a'}, "
            "{'role': 'user', 'content': 'v'}]}");
    sl_error error = {0};
    struct string jinja = {0};
    struct jinja_output output = {0};
    bool ok = explained(go_template_translate(input.start, span_length(input), &jinja, &error), &error);
    struct jinja_input job = {
        .source = jinja.items, .length = jinja.count, .variables = variables, .step_limit = STEP_LIMIT};
    ok = ok && explained(jinja_render(&job, &output, &error), &error);
    jinja_output_free(&output);
    free(jinja.items);
    return ok;
}
