/* Commands and their flags, as tables. Parsing, help, the man page and completion are all driven by them, so
 * a flag is declared in one place and cannot go undocumented. */
#pragma once

#include "base/arith.h"
#include "base/array.h"
#include "base/os/thread.h"
#include "cli/term/console.h"

struct text_list {
    const char **items;
    size_t count;
};

/* One part in so many; both zero for the whole. */
struct shard {
    uint32_t index, count; /* the index is from 0 */
};

/* Everything that a command line can say. Strings point into argv. */
struct arguments {
    const char *model;  /* the operand, or --model */
    const char *output; /* a second operand, or --out */
    const char *drafter;
    bool help, man;
    struct text_list files; /* the operands after the model */
    struct shard shard;
    uint32_t max_batch;
    bool force, no_history;
    const char *reasoning_effort, *encoding;
    sl_engine_options engine;
    sl_request request;
    const char *prompt_file, *metrics_json, *logits_out, *passes_out;
    struct text_list stop; /* `request` has it too */
    bool metrics, no_ceilings;
    bool bos, control;
    uint32_t tokens;
    bool json;
    bool quick, warm_up;
    float decode_seconds;
    sl_server_options server;
    struct text_list allowed_hosts, allowed_origins; /* `server` has them too */
    bool no_model, no_open;
    const char *url;
    bool print_env, print_settings;
    sl_pack_options pack;
    bool families;
    const char *const *rest; /* what follows --, for a command that passes it on; ends with NULL */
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
    FLAG_SHARD,    /* struct shard, from I/N */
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

struct example {
    const char
        *line; /* as typed in a shell, in at most 78 columns or with \n between lines; NULL ends a table */
    const char *purpose;
};

struct command {
    const char *name, *operand; /* an operand in brackets may be left out; NULL for none */
    const char *summary, *description;
    const struct flag_group *const *groups; /* ends with NULL */
    const struct example *examples;
    const char *const *choices; /* for an operand that is no model; ends with NULL */
    bool takes_files;           /* as further operands */
    bool takes_prompt;          /* with --prompt, where other programs take an operand */
    bool repeatable;            /* the seed is 0 unless one is given */
    bool passes_on;             /* it has no operand, and what follows -- is another program's */
    bool takes_output;          /* as a second operand */
    /* Refuses flags that make no sense together, as wrong usage. May be NULL. */
    bool (*check)(const struct arguments *arguments, sl_error *error);
    bool (*run)(const struct arguments *arguments, struct console *console, sl_error *error);
};

extern const struct command batch_command, bench_command, chat_command, claude_command, codex_command,
    completion_command, doctor_command, generate_command, help_command, models_command, pack_command,
    plan_command, pull_command, serve_command, template_command, tokenize_command, web_command;

/* In the order of the help. It ends with NULL. */
extern const struct command *const commands[];

const struct command *command_find(const char *name, sl_error *error);

/* For `EACH_FLAG(command) statement`, in which `flag` is each in turn. */
#define EACH_FLAG(command)                                                                                   \
    for (const struct flag_group *const *group = (command)->groups; *group; group++)                         \
        for (const struct flag *flag = (*group)->flags; flag->name; flag++)

/* For those that read text files. */
extern const struct flag_group input_flags;

/* For those that generate text. */
extern const struct flag_group conversation_flags, sampling_flags;
extern const char *const reasoning_efforts[];
bool text_check(const struct arguments *arguments, sl_error *error); /* it includes speculation_check */

/* Every command ends with one of these: the first if it names a model. */
extern const struct flag_group common_flags, help_flags;

/* For those that run or plan a model, with their `check`. */
extern const struct flag_group engine_flags, speculation_flags;
bool speculation_check(const struct arguments *arguments, sl_error *error);

/* `words` follow the command's name and end with NULL. Call arguments_free even after a failure. */
bool arguments_parse(const struct command *command, char *const *words, struct arguments *out,
                     sl_error *error);
void arguments_free(struct arguments *arguments);

/* Gives a flag of a number or a choice another value, or for NULL its default. */
bool arguments_set(struct arguments *arguments, const struct flag *flag, const char *value, sl_error *error);

/* From --api-key or the environment, or NULL. */
const char *arguments_api_key(const struct arguments *arguments);
