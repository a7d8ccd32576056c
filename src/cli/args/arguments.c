#include "cli/args/command.h"

#include "cli/args/help.h"
#include "cli/args/suggestion.h"
#include "sluice_text.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

static bool parse_whole(const struct flag *flag, const char *value, uint64_t least, uint64_t most,
                        uint64_t *out, sl_error *error)
{
    errno = 0;
    *out = strtoull(value, NULL, 10);
    if (!*value || value[strspn(value, "0123456789")] || errno || *out < least || *out > most)
        return FAIL_USAGE(error, "%s cannot be '%s'; give a whole number from %" PRIu64 " to %" PRIu64,
                          flag->name, value, least, most);
    return true;
}

static bool parse_integer(const struct flag *flag, const char *value, uint32_t *out, sl_error *error)
{
    uint64_t whole;
    if (!parse_whole(flag, value, (uint64_t)flag->min, (uint64_t)flag->max, &whole, error))
        return false;
    *out = (uint32_t)whole;
    return true;
}

static bool parse_amount(const struct flag *flag, const char *value, int32_t *out, sl_error *error)
{
    uint32_t count = 0;
    bool automatic = strcasecmp(value, "auto") == 0;
    if (!automatic && strcasecmp(value, "off") != 0 && !parse_integer(flag, value, &count, error))
        return FAIL_USAGE(error, "%s cannot be '%s'; give auto, off or a whole number up to %.0f", flag->name,
                          value, flag->max);
    *out = automatic ? 0 : count ? (int32_t)count : SL_OFF;
    return true;
}

static bool parse_real(const struct flag *flag, const char *value, float *out, sl_error *error)
{
    char *end;
    *out = strtof(value, &end);
    if (end != value && !*end && *out >= (float)flag->min && *out <= (float)flag->max)
        return true;
    return FAIL_USAGE(error, "%s cannot be '%s'; give a number from %g to %g, such as 0.5", flag->name, value,
                      flag->min, flag->max);
}

static bool parse_choice(const char *name, const char *const *choices, const char *value, const char **out,
                         sl_error *error)
{
    struct suggestion suggestion = {value, .length = strlen(value)};
    for (const char *const *choice = choices; *choice; choice++) {
        if (strcasecmp(*choice, value) == 0) {
            *out = *choice;
            return true;
        }
        suggestion_consider(&suggestion, *choice);
    }
    return FAIL_USAGE(error, "%s cannot be '%s'; %sgive %s", name, value, suggestion_text(&suggestion).text,
                      help_choices(choices).text);
}

/* Slurm's arrays often count from 0 and GNU parallel from 1. Both cover every shard if 0 is the same as N. */
static bool parse_shard(const struct flag *flag, const char *value, struct shard *out, sl_error *error)
{
    char index[10], count[10], more;
    if (sscanf(value, "%9[0-9]/%9[0-9]%c", index, count, &more) == 2) {
        unsigned long i = strtoul(index, NULL, 10), n = strtoul(count, NULL, 10);
        if (n && i <= n) {
            *out = (struct shard){(uint32_t)((i + n - 1) % n), (uint32_t)n};
            return true;
        }
    }
    return FAIL_USAGE(error, "%s cannot be '%s'; give I/N with I up to N, such as 2/8", flag->name, value);
}

static bool parse_encoding(const char *value, const char **out, sl_error *error)
{
    char *nothing = sl_text_decode_as("", 0, value, "", &(size_t){0}, error);
    bool known = nothing != NULL;
    sl_free(nothing);
    *out = value;
    return known;
}

static bool append(struct text_list *list, const char *item, sl_error *error)
{
    const char **items = realloc(list->items, (list->count + 1) * sizeof *items);
    if (!items)
        return FAIL_MEMORY(error);
    items[list->count++] = item;
    list->items = items;
    return true;
}

static bool set_flag(const struct flag *flag, const char *value, struct arguments *out, sl_error *error)
{
    if (!*value && (flag->kind == FLAG_PATH || flag->kind == FLAG_LIST))
        return FAIL_USAGE(error, "%s cannot be empty; give it a value or leave it out", flag->name);

    void *member = (char *)out + flag->member;
    switch (flag->kind) {
    case FLAG_SWITCH: *(bool *)member = true; break;
    case FLAG_TEXT:
    case FLAG_PATH: *(const char **)member = value; break;
    case FLAG_ENCODING: return parse_encoding(value, member, error);
    case FLAG_CHOICE: return parse_choice(flag->name, flag->choices, value, member, error);
    case FLAG_LIST: return append(member, value, error);
    case FLAG_INTEGER:
        return (!flag->choices || parse_choice(flag->name, flag->choices, value, &value, error)) &&
               parse_integer(flag, value, member, error);
    case FLAG_AMOUNT: return parse_amount(flag, value, member, error);
    case FLAG_SEED: return parse_whole(flag, value, 0, UINT64_MAX, member, error);
    case FLAG_REAL: return parse_real(flag, value, member, error);
    case FLAG_SHARD: return parse_shard(flag, value, member, error);
    case FLAG_SIZE:
        return sl_parse_size(value, member) ||
               FAIL_USAGE(error, "%s cannot be '%s'; give a size with its unit, such as 512M or 1.5G",
                          flag->name, value);
    }
    return true;
}

static bool spells(const char *name, const char *word, size_t length)
{
    return name && strlen(name) == length && memcmp(name, word, length) == 0;
}

static const struct flag *find_flag(const struct command *command, const char *word, size_t length,
                                    sl_error *error)
{
    struct suggestion suggestion = {word, .length = length};
    EACH_FLAG(command) {
        if (spells(flag->name, word, length) || spells(flag->alias, word, length))
            return flag;
        suggestion_consider(&suggestion, flag->name);
        suggestion_consider(&suggestion, flag->alias);
    }
    error_set(error, SL_ERROR_ARGUMENT, "%s has no flag %.*s; %ssee 'sluice %s --help'", command->name,
              (int)length, word, suggestion_text(&suggestion).text, command->name);
    return NULL;
}

/* `*rest` is the words after this one. It advances when the flag's value is the first of them. */
static bool parse_flag(const struct command *command, const char *word, char *const **rest,
                       struct arguments *out, sl_error *error)
{
    size_t length = strcspn(word, "=");
    const struct flag *flag = find_flag(command, word, length, error);
    if (!flag)
        return false;

    const char *value = word[length] ? word + length + 1 : NULL;
    if (flag->kind == FLAG_SWITCH)
        return value ? FAIL_USAGE(error, "%s takes no value; give it alone", flag->name)
                     : set_flag(flag, "", out, error);
    if (!value && !**rest)
        return FAIL_USAGE(error, "%s needs a value; write %s %s", flag->name, flag->name, flag->placeholder);
    return set_flag(flag, value ? value : *(*rest)++, out, error);
}

static bool parse_operand(const struct command *command, const char *word, struct arguments *out,
                          sl_error *error)
{
    if (command->passes_on)
        return FAIL_USAGE(error, "'%s' is not a flag of sluice %s; put what is for the client after --", word,
                          command->name);
    return append(&out->files, word, error);
}

/* NULL if there is none. */
static const char *take_first(struct text_list *list)
{
    if (!list->count)
        return NULL;
    const char *first = *list->items;
    memmove(list->items, list->items + 1, --list->count * sizeof *list->items);
    return first;
}

/* After the flags, since only then is it known whether --model names the model. */
static bool place_operands(const struct command *command, struct arguments *out, sl_error *error)
{
    if (command->operand && !out->model)
        out->model = take_first(&out->files);
    if (command->takes_output)
        out->output = take_first(&out->files);
    if (command->takes_files || !out->files.count)
        return true;
    return FAIL_USAGE(error, "'%s' is one argument too many; %s, and see 'sluice %s --help'",
                      *out->files.items,
                      command->takes_prompt && !out->request.prompt ? "give the prompt with --prompt"
                                                                    : "quote text that has spaces",
                      command->name);
}

static bool check_operand(const struct command *command, struct arguments *out, sl_error *error)
{
    if (command->choices)
        return out->model ? parse_choice(command->operand, command->choices, out->model, &out->model, error)
                          : FAIL_USAGE(error, "%s needs a %s; give %s", command->name, command->operand,
                                       help_choices(command->choices).text);
    if (out->model ? !*out->model : command->operand && command->operand[0] != '[')
        return FAIL_USAGE(error,
                          "%s needs a model; name a GGUF file, a checkpoint folder or org/repo[:QUANT]",
                          command->name);
    return true;
}

static void hand_on_lists(struct arguments *out)
{
    out->request.stop = out->stop.items;
    out->request.stop_count = out->stop.count;
    out->server.allowed_hosts = out->allowed_hosts.items;
    out->server.allowed_host_count = out->allowed_hosts.count;
    out->server.allowed_origins = out->allowed_origins.items;
    out->server.allowed_origin_count = out->allowed_origins.count;
}

/* 32 bits, so that it is short to retype and exact in every JSON reader. */
static uint32_t random_seed(void)
{
    uint32_t seed;
    return getentropy(&seed, sizeof seed) == 0 ? seed : (uint32_t)time(NULL) ^ (uint32_t)getpid() << 16;
}

static struct arguments default_arguments(bool repeatable)
{
    struct arguments defaults = {.engine = SL_ENGINE_OPTIONS_INIT,
                                 .request = SL_REQUEST_INIT,
                                 .server = SL_SERVER_OPTIONS_INIT,
                                 .pack = SL_PACK_OPTIONS_INIT};
    defaults.request.seed = repeatable ? 0 : random_seed();
    return defaults;
}

bool arguments_set(struct arguments *arguments, const struct flag *flag, const char *value, sl_error *error)
{
    if (value)
        return set_flag(flag, value, arguments, error);
    struct arguments defaults = default_arguments(false);
    size_t size = flag->kind == FLAG_CHOICE ? sizeof(const char *)
                  : flag->kind == FLAG_SEED ? sizeof(uint64_t)
                                            : sizeof(uint32_t);
    memcpy((char *)arguments + flag->member, (char *)&defaults + flag->member, size);
    return true;
}

bool arguments_parse(const struct command *command, char *const *words, struct arguments *out,
                     sl_error *error)
{
    *out = default_arguments(command->repeatable);
    bool flags_ended = false;
    while (*words && !out->help && !(flags_ended && command->passes_on)) {
        const char *word = *words++;
        bool is_flag = !flags_ended && word[0] == '-' && word[1];
        if (is_flag && strcmp(word, "--") == 0)
            flags_ended = true;
        else if (is_flag ? !parse_flag(command, word, &words, out, error)
                         : !parse_operand(command, word, out, error))
            return false;
    }
    out->rest = (const char *const *)words;
    hand_on_lists(out);
    return out->help || (place_operands(command, out, error) && check_operand(command, out, error) &&
                         (!command->check || command->check(out, error)));
}

void arguments_free(struct arguments *arguments)
{
    free(arguments->files.items);
    free(arguments->stop.items);
    free(arguments->allowed_hosts.items);
    free(arguments->allowed_origins.items);
}

const char *arguments_api_key(const struct arguments *arguments)
{
    const char *key = arguments->server.api_key ? arguments->server.api_key : getenv("SLUICE_API_KEY");
    return key && *key ? key : NULL;
}
