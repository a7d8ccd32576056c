/* sluice pull: downloads a model from the hub. */
#include "cli/models.h"
#include "sluice_discovery.h"

static bool pull(const struct arguments *arguments, struct console *console, sl_error *error)
{
    char *path = arguments->force ? sl_pull_unchecked(arguments->model, &console->observer, error)
                                  : sl_pull(arguments->model, &console->observer, error);
    if (!path)
        return models_fail(console, error);
    console_clear_bar(console);
    puts(path);
    sl_free(path);
    return true;
}

static const struct flag flags[] = {
    {"--force", NULL, FLAG_SWITCH, ARGUMENT(force), .help = "Download even a model that Sluice cannot run."},
    {0},
};

const struct command pull_command = {
    .name = "pull",
    .operand = "MODEL",
    .summary = "Download a model, or bring it up to date",
    .description =
        "Downloads org/repo[:QUANT] into the Hugging Face cache, or brings the cached copy up to "
        "date, and prints its path. A model that cannot run is refused before its weights are fetched. An "
        "interrupted download resumes. HF_TOKEN, HF_ENDPOINT, HF_HOME and HF_HUB_OFFLINE apply.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Download", flags), &common_flags),
    .examples = {{"sluice pull HuggingFaceTB/SmolLM2-135M-Instruct", "Fetch a checkpoint."},
                 {"sluice pull Qwen/Qwen3-8B-GGUF:Q4_K_M", "Fetch one quantization of a GGUF repository."}},
    .run = pull,
};
