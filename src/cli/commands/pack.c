/* sluice pack: converts a checkpoint to GGUF. */
#include "cli/models.h"

static bool check(const struct arguments *arguments, sl_error *error)
{
    return (arguments->output && *arguments->output) ||
           FAIL_USAGE(error, "pack needs a file to write; give OUT.gguf after the model");
}

static bool pack(const struct arguments *arguments, struct console *console, sl_error *error)
{
    sl_pack_options options = arguments->pack;
    options.observer = &console->observer;
    sl_model *model = sl_model_open(arguments->model, &console->observer, error);
    bool ok = model ? sl_pack(model, arguments->output, &options, error) : models_fail(console, error);
    sl_model_close(model);
    return ok;
}

static const char *const quantizations[] = {"q8_0", "q4_k_m", NULL};

static const struct flag flags[] = {
    {"--quantize", "NAME", FLAG_CHOICE, ARGUMENT(pack.quantize), .choices = quantizations,
     .help = "Lossy: store matrices in fewer bits. Default: the checkpoint's own type."},
    {"--force", NULL, FLAG_SWITCH, ARGUMENT(pack.replace), .help = "Replace a GGUF file that is there."},
    {"--threads", "N", FLAG_INTEGER, ARGUMENT(pack.threads), .min = 1, .max = MAX_THREADS,
     .help = "Threads that convert. Default: the cores that the CPU quota allows."},
    {0},
};

const struct command pack_command = {
    .name = "pack",
    .operand = "MODEL OUT.gguf",
    .summary = "Convert a checkpoint to GGUF, quantized or not",
    .description =
        "Writes a Hugging Face checkpoint, with its tokenizer, chat template and sampling defaults, "
        "as one GGUF file, which appears whole or not at all. It takes under 512M of memory. "
        "Sluice also runs the checkpoint as it is.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Output", flags), &common_flags),
    .takes_output = true,
    .check = check,
    .examples = {{"sluice pack ./checkpoint model.gguf --quantize q4_k_m",
                  "Make a 4-bit GGUF file of a checkpoint folder."}},
    .run = pack,
};
