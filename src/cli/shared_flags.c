#include "command.h"

static const struct flag common[] = {
    {"--model", "MODEL", FLAG_PATH, ARGUMENT(model), .help = "Another way to name the model."},
    {"--help", NULL, FLAG_SWITCH, ARGUMENT(help), .help = "Show this help.", .alias = "-h"},
    {0},
};

static const char *const kernels[] = {"reference", "avx2", "avx512", "neon", NULL};
static const char *const readers[] = {"uring", "threads", "uring-buffered", "threads-buffered", NULL};

static const struct flag engine[] = {
    {"--budget", "SIZE", FLAG_SIZE, ARGUMENT(engine.budget),
     .help = "Memory for the whole process, such as 512M or 1.5G. Default: what is free."},
    {"--threads", "N", FLAG_INTEGER, ARGUMENT(engine.threads), .least = 1, .most = 1024,
     .help = "Threads that compute. Default: the cores that the CPU quota allows."},
    {"--context-window", "N", FLAG_INTEGER, ARGUMENT(engine.context_window), .least = 1, .most = INT32_MAX,
     .help = "Most tokens in the prompt and the answer together. Default: the model's limit."},
    {"--kv-bits", "N", FLAG_INTEGER, ARGUMENT(engine.kv_bits), .least = 4, .most = 16,
     .help = "Bits for each cached key and value: 16, or 8 or 4, which are lossy. Default: 16."},
    {"--kv-budget", "SIZE", FLAG_SIZE, ARGUMENT(engine.kv_budget),
     .help = "Most memory for keys and values; older ones go to disk. Default: within the budget."},
    {"--read-limit", "SIZE", FLAG_SIZE, ARGUMENT(engine.read_limit),
     .help = "Most bytes a second to read from the disk. Default: no limit."},
    {"--prefill-chunk", "N", FLAG_INTEGER, ARGUMENT(engine.prefill_chunk), .least = 1, .most = INT32_MAX,
     .help = "Most prompt tokens in one pass. Default: by the budget."},
    {"--kernels", "NAME", FLAG_CHOICE, ARGUMENT(engine.kernels), .choices = kernels,
     .help = "The instruction set. Default: the best that the CPU runs."},
    {"--io", "NAME", FLAG_CHOICE, ARGUMENT(engine.io), .choices = readers,
     .help = "How weights are read. Default: the first that works."},
    {0},
};

const struct flag_group common_flags = {"General", common};
const struct flag_group engine_flags = {"Memory and speed", engine};
