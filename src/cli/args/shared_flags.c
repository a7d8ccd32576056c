#include "cli/args/command.h"

#include <string.h>

/* help_flags is the same from the second on. */
static const struct flag common[] = {
    {"--model", "MODEL", FLAG_PATH, ARGUMENT(model), .help = "Another way to name the model."},
    {"--help", NULL, FLAG_SWITCH, ARGUMENT(help), .help = "Show this help.", .alias = "-h"},
    {0},
};

static const char *const kv_widths[] = {"16", "8", "4", NULL};
static const char *const kernels[] = {"reference", "avx2", "avx512", "neon", NULL};
static const char *const devices[] = {"auto", "cpu", "cuda", NULL};
static const char *const readers[] = {"uring", "threads", "uring-buffered", "threads-buffered", NULL};

static const struct flag engine[] = {
    {"--budget", "SIZE", FLAG_SIZE, ARGUMENT(engine.budget),
     .help = "Memory for the whole process, such as 512M or 1.5G. Default: what is free."},
    {"--device", "NAME", FLAG_CHOICE, ARGUMENT(engine.device), .choices = devices,
     .help = "What computes. Default: auto, which takes an NVIDIA GPU where that is faster."},
    {"--gpu-budget", "SIZE", FLAG_SIZE, ARGUMENT(engine.gpu_budget),
     .help = "The GPU's memory for the whole process. Default: most of what is free."},
    {"--threads", "N", FLAG_INTEGER, ARGUMENT(engine.threads), .min = 1, .max = MAX_THREADS,
     .help = "Threads that compute. Default: the cores that the CPU quota allows."},
    {"--context-window", "N", FLAG_INTEGER, ARGUMENT(engine.context_window), .min = 1, .max = INT32_MAX,
     .help = "Most tokens in the prompt and the answer together. Default: the model's limit."},
    {"--kv-bits", "N", FLAG_INTEGER, ARGUMENT(engine.kv_bits), .max = 16, .choices = kv_widths,
     .help = "Bits for each cached key and value. Fewer than 16 are lossy. Default: 16."},
    {"--kv-budget", "SIZE", FLAG_SIZE, ARGUMENT(engine.kv_budget),
     .help = "Most memory for keys and values; older ones go to disk. Default: within the budget."},
    {"--read-limit", "SIZE", FLAG_SIZE, ARGUMENT(engine.read_limit),
     .help = "Most bytes a second to read from the disk. Default: no limit."},
    {"--prefill-chunk", "N", FLAG_INTEGER, ARGUMENT(engine.prefill_chunk), .min = 1, .max = INT32_MAX,
     .help = "Most prompt tokens in one pass. Default: by the budget."},
    {"--kernels", "NAME", FLAG_CHOICE, ARGUMENT(engine.kernels), .choices = kernels,
     .help = "The instruction set. Default: the best that the CPU runs."},
    {"--io", "NAME", FLAG_CHOICE, ARGUMENT(engine.io), .choices = readers,
     .help = "How weights are read. Default: the first that works."},
    {0},
};

static const char *const modes[] = {"auto",   "baseline", "lookup", "draft", "dspark",
                                    "dflash", "eagle",    "mtp",    NULL};

static const struct flag speculation[] = {
    {"--mode", "NAME", FLAG_CHOICE, ARGUMENT(engine.mode), .choices = modes,
     .help = "Where drafts come from; the text is the same. Default: auto, which uses whatever pays."},
    {"--drafter", "MODEL", FLAG_PATH, ARGUMENT(drafter), .alias = "--draft-model",
     .help = "A head trained for the model, or a small model with its tokenizer, to guess ahead."},
    {"--drafter-window", "N", FLAG_INTEGER, ARGUMENT(engine.drafter_window), .min = 1, .max = INT32_MAX,
     .help = "The latest tokens that a trained head reads. Default: 4096."},
    {"--confidence-threshold", "P", FLAG_REAL, ARGUMENT(engine.confidence_threshold), .max = 1,
     .help = "A DSpark head guesses no further where its confidence is below P. Default: 0."},
    {"--max-draft", "N", FLAG_AMOUNT, ARGUMENT(engine.max_draft), .max = 64, .alias = "--num-draft-tokens",
     .help = "Draft N tokens a pass, or none for 0. With --tree N it limits the depth. Default: auto."},
    {"--tree", "N", FLAG_AMOUNT, ARGUMENT(engine.tree), .max = 128,
     .help = "Draft a tree of N tokens a pass, or only chains for off. Default: auto."},
    {"--no-lookup-drafts", NULL, FLAG_SWITCH, ARGUMENT(engine.no_lookup_drafts),
     .help = "Draft nothing by copying from the context."},
    {"--accept-top-k", "K", FLAG_INTEGER, ARGUMENT(engine.accept_top_k), .min = 1, .max = 64,
     .help = "Lossy above 1: accept a draft that is among the model's best K tokens. Default: 1."},
    {0},
};

bool speculation_check(const struct arguments *arguments, sl_error *error)
{
    const char *mode = arguments->engine.mode ? arguments->engine.mode : "auto";
    if (strcmp(mode, "draft") == 0 && !arguments->drafter)
        return FAIL_USAGE(error, "--mode draft needs a drafter; name a smaller model with --drafter");
    if (strcmp(mode, "lookup") == 0 && arguments->engine.no_lookup_drafts)
        return FAIL_USAGE(error, "--no-lookup-drafts leaves --mode lookup nothing to do; keep one");
    return true;
}

const struct flag_group speculation_flags = {"Speculation", speculation};
const struct flag_group common_flags = {"General", common}, help_flags = {"General", common + 1};
const struct flag_group engine_flags = {"Memory and speed", engine};
