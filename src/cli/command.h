/* Commands and their flags, as tables. Parsing and help are both driven by them, so a flag is declared in one
 * place and cannot go undocumented. */
#pragma once

#include "sluice.h"

struct text_list {
    const char **items;
    size_t count;
};

/* Everything that a command line can say. Strings point into argv. */
struct arguments {
    const char *model;  /* the operand, or --model */
    const char *output; /* a second operand */
    const char *drafter;
    bool help;
    sl_engine_options engine;
    sl_request request;
    const char *prompt_file, *metrics_json, *logits_out, *passes_out;
    struct text_list stop;
    bool metrics;
    bool bos, control;
    uint32_t tokens;
    bool json;
    bool quick, warm_up;
    float decode_seconds;
    sl_server_options server;
    struct text_list allowed_hosts, allowed_origins;
    bool no_model;
    const char *url;
    bool print_env, print_settings;
    sl_pack_options pack;
    bool families;
    const char *const *rest; /* what follows --, for a command that passes it on; ends with NULL */
};

/* What a flag's value is, and the type of the member that it sets. */
enum flag_kind {
    FLAG_SWITCH,  /* bool; takes no value */
    FLAG_TEXT,    /* const char * */
    FLAG_PATH,    /* const char *, not empty */
    FLAG_CHOICE,  /* const char *, one of `choices` */
    FLAG_LIST,    /* struct text_list; each use adds an item that is not empty */
    FLAG_INTEGER, /* uint32_t or int32_t, from `least` to `most` */
    FLAG_AMOUNT,  /* int32_t: up to `most`, 0 for "auto", and SL_OFF for "off" or 0 */
    FLAG_SEED,    /* uint64_t */
    FLAG_REAL,    /* float, from `least` to `most` */
    FLAG_SIZE,    /* uint64_t, in bytes */
};

struct flag {
    const char *name; /* NULL ends a table */
    const char *placeholder;
    enum flag_kind kind;
    size_t member; /* ARGUMENT(...) */
    const char *help;
    const char *alias;
    int32_t least, most;
    const char *const *choices; /* ends with NULL */
};

#define ARGUMENT(member) offsetof(struct arguments, member)

struct flag_group {
    const char *title;
    const struct flag *flags;
};

struct console;

struct command {
    const char *name, *operand; /* an operand in brackets may be left out; NULL for none */
    const char *summary, *description;
    const struct flag_group *const *groups; /* ends with NULL */
    bool passes_on;                         /* it has no operand, and what follows -- is another program's */
    bool takes_output;                      /* as a second operand */
    /* Refuses flags that make no sense together, as wrong usage. May be NULL. */
    bool (*check)(const struct arguments *arguments, sl_error *error);
    bool (*run)(const struct arguments *arguments, struct console *console, sl_error *error);
};

extern const struct command bench_command, claude_command, codex_command, generate_command, models_command,
    pack_command, plan_command, pull_command, serve_command, template_command, tokenize_command;

/* Every command takes the first; those that load a model take the others. */
extern const struct flag_group common_flags, engine_flags, speculation_flags;

/* The `check` of a command that takes the last. */
bool speculation_check(const struct arguments *arguments, sl_error *error);

/* `words` follow the command's name and end with NULL. Call arguments_free even after a failure. */
bool arguments_parse(const struct command *command, char *const *words, struct arguments *out,
                     sl_error *error);
void arguments_free(struct arguments *arguments);

/* From --api-key or the environment, or NULL. */
const char *arguments_api_key(const struct arguments *arguments);

/* `commands` ends with NULL. */
void help_program(const struct command *const *commands);
void help_command(const struct command *command);

struct choices_text {
    char text[128];
};

/* A flag's choices as a phrase, such as "a, b or c". */
struct choices_text help_choices(const struct flag *flag);
