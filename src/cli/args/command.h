/* Commands and their flags, as tables. Parsing, help, the man page and completion are all driven by them, so
 * a flag is declared in one place and cannot go undocumented. */
#pragma once

#include "base/arith.h"
#include "base/array.h"
#include "base/os/thread.h"
#include "cli/term/console.h"

struct text_list ARRAY_OF(const char *);

/* Part `index` of `count`, from --shard. Both are zero for the whole. */
struct job_shard {
    uint32_t index, count; /* the index counts from 0 */
};

/* Everything that a command line can say. Strings point into argv. */
struct arguments {
    const char *model;  /* the operand, or --model */
    const char *output; /* a second operand, or --out */
    const char *drafter;
    bool help, man;
    struct text_list files; /* the operands after the model */
    struct job_shard shard;
    uint32_t max_batch;
    bool force, no_history;
    const char *reasoning_effort, *encoding;
    sl_engine_options engine;
    sl_request request;
    const char *prompt_file, *metrics_json, *logits_out, *passes_out;
    struct text_list stop; /* request.stop points to it */
    bool metrics, no_ceilings;
    bool bos, control;
    uint32_t tokens;
    bool json;
    bool quick, warm_up;
    float decode_seconds;
    sl_server_options server;
    struct text_list allowed_hosts, allowed_origins; /* `server` points to them */
    bool no_model, no_open;
    const char *url;
    bool print_env, print_settings;
    sl_pack_options pack;
    bool families;
    const char *const *rest; /* what follows --, if the command forwards it; ends with NULL */
};

/* What a flag's value is, and the type of the member that it sets. */
enum flag_kind {
    FLAG_SWITCH,   /* bool; takes no value */
    FLAG_TEXT,     /* const char * */
    FLAG_PATH,     /* const char *, not empty */
    FLAG_ENCODING, /* const char *, a name that iconv knows */
    FLAG_CHOICE,   /* const char *, one of `choices` */
    FLAG_LIST,     /* struct text_list; each use adds an item that is not empty */
    FLAG_INTEGER,  /* uint32_t or int32_t, from `min` to `max`, and among any `choices` */
    FLAG_AMOUNT,   /* int32_t: up to `max`, 0 for "auto", and SL_OFF for "off" or 0 */
    FLAG_SEED,     /* uint64_t */
    FLAG_REAL,     /* float, from `min` to `max` */
    FLAG_SIZE,     /* uint64_t, in bytes */
    FLAG_SHARD,    /* struct job_shard, from I/N */
};

struct flag {
    const char *name; /* NULL ends a table */
    const char *placeholder;
    enum flag_kind kind;
    size_t member; /* ARGUMENT(...) */
    const char *help;
    const char *alias;
    double min, max;
    const char *const *choices; /* ends with NULL */
};

#define ARGUMENT(member) offsetof(struct arguments, member)

/* The library's limits, so that a flag beyond them is refused before a model is downloaded. */
enum { MAX_THREADS = POOL_THREAD_LIMIT, MAX_BATCH = 64 };

struct flag_group {
    const char *title;
    const struct flag *flags;
};

/* For a command's `groups`: a group of its own flags, and the list of all its groups. */
#define FLAG_GROUP(title, flags) (&(const struct flag_group){title, flags})
#define FLAG_GROUPS(...) ((const struct flag_group *const[]){__VA_ARGS__, NULL})

#define FAIL_USAGE(error, ...) FAIL(error, SL_ERROR_ARGUMENT, __VA_ARGS__)

enum { MAX_EXAMPLES = 3 };

struct example {
    /* As typed in a shell, in lines of at most 78 columns. It is NULL in an unused entry. */
    const char *line;
    const char *purpose;
};

struct command {
    const char *name, *operand; /* an operand in brackets may be left out; NULL for none */
    const char *summary, *description;
    const struct flag_group *const *groups; /* ends with NULL */
    struct example examples[MAX_EXAMPLES];
    const char *const *choices; /* for an operand that is not a model; ends with NULL */
    bool takes_files;           /* as further operands */
    bool takes_prompt;          /* with --prompt, where other programs take an operand */
    bool fixed_seed;            /* the seed is 0 unless one is given */
    bool forwards_rest;         /* it has no operand, and what follows -- is another program's */
    bool takes_output;          /* as a second operand */
    /* Refuses flags that make no sense together, as wrong usage. May be NULL. */
    bool (*check)(const struct arguments *arguments, sl_error *error);
    bool (*run)(const struct arguments *arguments, struct console *console, sl_error *error);
};

extern const struct command batch_command, bench_command, chat_command, claude_command, codex_command,
    completion_command, doctor_command, generate_command, help_command, models_command, pack_command,
    plan_command, pull_command, serve_command, template_command, tokenize_command, web_command;

/* All commands, in the order of the help. The list ends with NULL. */
extern const struct command *const commands[];

const struct command *command_find(const char *name, sl_error *error);

/* `EACH_FLAG(command) statement` runs the statement with `flag` pointing to each flag in turn. */
#define EACH_FLAG(command)                                                                                   \
    for (const struct flag_group *const *group = (command)->groups; *group; group++)                         \
        for (const struct flag *flag = (*group)->flags; flag->name; flag++)

/* For commands that read text files. */
extern const struct flag_group input_flags;

/* For commands that generate text. */
extern const struct flag_group conversation_flags, sampling_flags;
extern const char *const reasoning_efforts[];
bool generation_check(const struct arguments *arguments, sl_error *error); /* includes speculation_check */

/* A command's last group: common_flags if it takes a model, and help_flags if not. */
extern const struct flag_group common_flags, help_flags;

/* For commands that run or plan a model. */
extern const struct flag_group engine_flags, speculation_flags;
bool speculation_check(const struct arguments *arguments, sl_error *error);

/* `words` follow the command's name and end with NULL. Call arguments_free even after a failure. */
bool arguments_parse(const struct command *command, char *const *words, struct arguments *out,
                     sl_error *error);
void arguments_free(struct arguments *arguments);

/* Sets a flag that takes a number or a choice. A NULL value restores its default. */
bool arguments_set(struct arguments *arguments, const struct flag *flag, const char *value, sl_error *error);

/* The key from --api-key or SLUICE_API_KEY, or NULL. */
const char *arguments_api_key(const struct arguments *arguments);

void help_describe(const struct command *command);

/* Such as "a, b or c". `choices` ends with NULL. */
struct phrase help_choices(const char *const *choices);

/* "Did you mean": finds the name that is nearest to a mistyped word. Set `word` and `length`, and then pass
 * each name, which may be NULL, to suggestion_consider. On a tie, the earlier name wins. */
struct suggestion {
    const char *word;
    size_t length;
    const char *best; /* NULL while no name is near */
    size_t distance;
};
void suggestion_consider(struct suggestion *suggestion, const char *name);

/* Goes before a remedy: "did you mean 'NAME'? If not, ", or nothing. */
struct phrase suggestion_text(const struct suggestion *suggestion);
