/* sluice template: renders a chat template with the variables on standard input. */
#include "base/file.h"
#include "cli/input.h"
#include "sluice_discovery.h"

#include <stdlib.h>

/* Whether the path is a Jinja file and not a model. A file that is only named like weights, such as a Git LFS
 * pointer, counts as a model, so that the library explains what is wrong with it. */
static bool is_template_file(const char *path)
{
    return file_exists(path) && !file_is_folder(path) && !input_holds_weights(path) &&
           !path_ends_with(path, ".gguf") && !path_ends_with(path, ".safetensors");
}

static bool render(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct string source = {0}, variables = {0};
    sl_model *model = NULL;
    bool ok;
    if (is_template_file(arguments->model)) {
        ok = input_read_text(arguments->model, arguments->encoding, &source, error);
    } else {
        model = sl_model_peek(arguments->model, &console->observer, error);
        ok = model != NULL;
    }
    console_clear_bar(console);

    char *text = NULL;
    size_t length = 0;
    if (ok && input_read_text(NULL, arguments->encoding, &variables, error))
        text = model ? sl_model_render(model, variables.items, &length, error)
                     : sl_template_render(source.items, variables.items, &length, error);
    if (text)
        fwrite(text, 1, length, stdout);
    ok = text && console_flush(error);

    sl_free(text);
    free(variables.items);
    free(source.items);
    sl_model_close(model);
    return ok;
}

const struct command template_command = {
    .name = "template",
    .operand = "FILE|MODEL",
    .summary = "Render a chat template",
    .description =
        "Renders a Jinja file, or a model's chat template, and prints the result exactly. Standard "
        "input is a JSON object of variables, such as {\"messages\": [{\"role\": \"user\", "
        "\"content\": \"Hi\"}], \"add_generation_prompt\": true}.",
    .groups = FLAG_GROUPS(&input_flags, &common_flags),
    .examples = {{"sluice template model.gguf < conversation.json", "See the prompt that a model gets."},
                 {"sluice template chat_template.jinja < conversation.json", "Try a template of your own."}},
    .run = render,
};
