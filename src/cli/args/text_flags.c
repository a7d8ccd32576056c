/* The flags of the commands that read or generate text. */
#include "cli/args/command.h"
#include "sluice_text.h"

#include <string.h>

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

bool text_check(const struct arguments *arguments, sl_error *error)
{
    if (!check_utf8("--prompt", arguments->request.prompt, error) ||
        !check_utf8("--system", arguments->request.system, error))
        return false;
    if (arguments->request.raw && arguments->request.system)
        return FAIL_USAGE(error, "--system needs the chat template, which --raw turns off; keep one");
    return speculation_check(arguments, error);
}
