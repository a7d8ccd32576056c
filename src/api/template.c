#include "api/model.h"
#include "text/jinja.h"

#include <stdlib.h>
#include <string.h>

static json_object *parse_variables(const char *json, sl_error *error)
{
    json_object *variables = json_parse_object(json, strlen(json), "the text of the variables", error);
    if (!variables && error->status == SL_ERROR_FORMAT)
        error->status = SL_ERROR_ARGUMENT;
    return variables;
}

char *sl_model_render(const sl_model *model, const char *variables_json, size_t *length, sl_error *error)
{
    if (!api_check_whole(model, error))
        return NULL;
    json_object *variables = parse_variables(variables_json, error);
    struct string text = {0};
    if (variables && chat_template_render(model->chat, variables, &text, error))
        *length = text.count;
    json_object_put(variables);
    return text.items;
}

char *sl_template_render(const char *source, const char *variables_json, size_t *length, sl_error *error)
{
    struct jinja_job job = {source, strlen(source), .variables = parse_variables(variables_json, error)};
    struct jinja_output output = {0};
    char *text = NULL;
    if (job.variables && jinja_render(&job, &output, error)) {
        text = output.text.items;
        *length = output.text.count;
        output.text.items = NULL;
    }
    jinja_output_free(&output);
    json_object_put(job.variables);
    return text;
}
