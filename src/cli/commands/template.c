#include "base/file.h"
#include "cli/args/command.h"
#include "cli/input.h"
#include "sluice_discovery.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

/* A file that is named like weights but is not, such as a Git LFS pointer, is for the library to explain. */
static bool is_source(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && !S_ISDIR(status.st_mode) && !input_holds_weights(path) &&
           !path_ends_with(path, ".gguf") && !path_ends_with(path, ".safetensors");
}

static bool render(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct input source = {0}, variables = {0};
    sl_model *model = NULL;
    bool ok;
    if (is_source(arguments->model)) {
        ok = input_read_text(arguments->model, arguments->encoding, &source, error);
    } else {
        model = sl_model_peek(arguments->model, &console->observer, error);
        ok = model;
    }
    console_clear_bar(console);

    char *text = NULL;
    size_t length = 0;
    if (ok && input_read_text(NULL, arguments->encoding, &variables, error))
        text = model ? sl_model_render(model, variables.bytes, &length, error)
                     : sl_template_render(source.bytes, variables.bytes, &length, error);
    if (text)
        fwrite(text, 1, length, stdout);
    ok = text && console_flush(error);

    sl_free(text);
    free(variables.bytes);
    free(source.bytes);
    sl_model_close(model);
    return ok;
}

static const struct example examples[] = {
    {"sluice template model.gguf < conversation.json", "See the prompt that a model gets."},
    {"sluice template chat_template.jinja < conversation.json", "Try a template of your own."},
    {0},
};

const struct command template_command = {
    .name = "template",
    .operand = "FILE|MODEL",
    .summary = "Render a chat template",
    .description =
        "Renders a Jinja file, or a model's chat template, and prints the result exactly. Standard "
        "input is a JSON object of variables, such as {\"messages\": [{\"role\": \"user\", "
        "\"content\": \"Hi\"}], \"add_generation_prompt\": true}.",
    .groups = FLAG_GROUPS(&input_flags, &common_flags),
    .examples = examples,
    .run = render,
};
