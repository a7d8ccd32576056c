/* The groups of flags that several commands share, and their checks. */
#include "cli/args/command.h"
#include "sluice_text.h"

#include <string.h>

/* help_flags is this table without --model. */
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
    {"--link-limit", "SIZE", FLAG_SIZE, ARGUMENT(engine.link_limit),
     .help = "Most bytes of weights a second to copy to or from the GPU. Default: no limit."},
    {"--cpu-share", "PERCENT", FLAG_AMOUNT, ARGUMENT(engine.cpu_share), .max = 100,
     .help = "Have the CPU run this share of the experts that the GPU lacks. Default: auto."},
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
    if (text_equals(arguments->engine.mode, "draft") && !arguments->drafter)
        return FAIL_USAGE(error, "--mode draft needs a drafter; name a smaller model with --drafter");
    if (text_equals(arguments->engine.mode, "lookup") && arguments->engine.no_lookup_drafts)
        return FAIL_USAGE(error, "--no-lookup-drafts leaves --mode lookup nothing to do; keep one");
    return true;
}

const struct flag_group speculation_flags = {"Speculation", speculation};
const struct flag_group common_flags = {"General", common}, help_flags = {"General", common + 1};
const struct flag_group engine_flags = {"Memory and speed", engine};

const char *const reasoning_efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max", NULL};

static const struct flag input[] = {
    {"--encoding", "NAME", FLAG_ENCODING, ARGUMENT(encoding),
     .help = "The encoding of text that has no byte order mark, such as windows-1252. Default: UTF-8."},
    {0},
};

static const struct flag conversation[] = {
    {"--system", "TEXT", FLAG_TEXT, ARGUMENT(request.system), .help = "A system message before the rest."},
    {"--no-thinking", NULL, FLAG_SWITCH, ARGUMENT(request.no_thinking),
     .help = "Ask the chat template to switch reasoning off."},
    {"--reasoning-effort", "E", FLAG_CHOICE, ARGUMENT(reasoning_effort), .choices = reasoning_efforts,
     .help = "How long to reason, if the template lets one choose. Default: the template's."},
    {0},
};

static const struct flag sampling[] = {
    {"--max-tokens", "N", FLAG_INTEGER, ARGUMENT(request.max_tokens), .min = 1, .max = INT32_MAX,
     .help = "Most tokens to generate. Default: until the model stops.", .alias = "--max-new-tokens"},
    {"--temperature", "T", FLAG_REAL, ARGUMENT(request.temperature), .max = 100,
     .help = "0 always picks the likeliest token. Default: the model's, or else 0.8."},
    {"--top-k", "N", FLAG_INTEGER, ARGUMENT(request.top_k), .max = INT32_MAX,
     .help = "Keep the N likeliest tokens; 0 keeps all. Default: the model's, or else 40."},
    {"--top-p", "P", FLAG_REAL, ARGUMENT(request.top_p), .max = 1,
     .help =
         "Keep the likeliest tokens whose probabilities add up to P. Default: the model's, or else 0.95."},
    {"--min-p", "P", FLAG_REAL, ARGUMENT(request.min_p), .max = 1,
     .help = "Drop tokens less than P times as likely as the best. Default: the model's, or else 0.05."},
    {"--repetition-penalty", "X", FLAG_REAL, ARGUMENT(request.repetition_penalty), .min = 0.1, .max = 10,
     .help = "Above 1, discourage tokens of the prompt and the answer. Default: the model's, or else 1."},
    {"--presence-penalty", "X", FLAG_REAL, ARGUMENT(request.presence_penalty), .min = -2, .max = 2,
     .help = "Take X off the logit of each token that the answer has. Default: the model's, or else 0."},
    {"--frequency-penalty", "X", FLAG_REAL, ARGUMENT(request.frequency_penalty), .min = -2, .max = 2,
     .help = "Take X off for each time that the answer has it. Default: the model's, or else 0."},
    {"--seed", "N", FLAG_SEED, ARGUMENT(request.seed),
     .help = "The same seed gives the same text. Default: a random one, or 0 in a batch."},
    {"--stop", "TEXT", FLAG_LIST, ARGUMENT(stop), .help = "End just before this text. May be repeated."},
    {0},
};

const struct flag_group input_flags = {"Input", input};
const struct flag_group sampling_flags = {"Sampling", sampling};
const struct flag_group conversation_flags = {"Conversation", conversation};

static bool check_utf8(const char *flag, const char *text, sl_error *error)
{
    char *decoded = sl_text_decode_as(text, text ? strlen(text) : 0, NULL, flag, &(size_t){0}, error);
    bool ok = decoded != NULL;
    sl_free(decoded);
    return ok ||
           FAIL_USAGE(error, "%s is not UTF-8; use a UTF-8 locale, or give a file with --encoding", flag);
}

bool generation_check(const struct arguments *arguments, sl_error *error)
{
    if (!check_utf8("--prompt", arguments->request.prompt, error) ||
        !check_utf8("--system", arguments->request.system, error))
        return false;
    if (arguments->request.raw && arguments->request.system)
        return FAIL_USAGE(error, "--system needs the chat template, which --raw turns off; keep one");
    return speculation_check(arguments, error);
}
