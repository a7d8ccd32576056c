/* Parsing a command line by the tables of command.h. */
#include "cli/args/command.h"

#include "sluice_text.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Suggestions */

enum { LONGEST_WORD = 40, SHORTEST_PART = 3 };

struct normal_word {
    char text[LONGEST_WORD + 1];
    size_t length;
};

/* Drops leading dashes, lowers the case, and turns underscores into dashes. */
static struct normal_word normalize_word(const char *word, size_t length)
{
    struct normal_word out = {0};
    for (size_t i = strspn(word, "-"); i < length && out.length < LONGEST_WORD; i++)
        out.text[out.length++] = word[i] == '_' ? '-' : (char)tolower((unsigned char)word[i]);
    return out;
}

/* The Damerau-Levenshtein distance: letters added, dropped, changed, or swapped with a neighbour. */
static size_t edit_distance(const struct normal_word *a, const struct normal_word *b)
{
    size_t cost[LONGEST_WORD + 1][LONGEST_WORD + 1];
    for (size_t i = 0; i <= a->length; i++)
        for (size_t j = 0; j <= b->length; j++) {
            if (!i || !j) {
                cost[i][j] = i + j;
                continue;
            }
            size_t substituted = cost[i - 1][j - 1] + (a->text[i - 1] == b->text[j - 1] ? 0 : 1);
            cost[i][j] = MIN(MIN(cost[i - 1][j], cost[i][j - 1]) + 1, substituted);
            if (i > 1 && j > 1 && a->text[i - 1] == b->text[j - 2] && a->text[i - 2] == b->text[j - 1])
                cost[i][j] = MIN(cost[i][j], cost[i - 2][j - 2] + 1);
        }
    return cost[a->length][b->length];
}

void suggestion_consider(struct suggestion *suggestion, const char *name)
{
    if (!name)
        return;
    struct normal_word typed = normalize_word(suggestion->word, suggestion->length),
                       meant = normalize_word(name, strlen(name));
    size_t cost = edit_distance(&typed, &meant);
    bool mistyped = cost <= MIN(typed.length / 3, 2);
    bool shortened = typed.length >= SHORTEST_PART && strstr(meant.text, typed.text);
    if ((mistyped || shortened) && (!suggestion->best || cost < suggestion->distance)) {
        suggestion->best = name;
        suggestion->distance = cost;
    }
}

struct phrase suggestion_text(const struct suggestion *suggestion)
{
    return suggestion->best ? phrase("did you mean '%s'? If not, ", suggestion->best) : (struct phrase){""};
}

/* Values */

static bool parse_unsigned(const struct flag *flag, const char *value, uint64_t min, uint64_t max,
                           uint64_t *out, sl_error *error)
{
    errno = 0;
    *out = strtoull(value, NULL, 10);
    if (!*value || value[strspn(value, "0123456789")] || errno || *out < min || *out > max)
        return FAIL_USAGE(error, "%s cannot be '%s'; give a whole number from %" PRIu64 " to %" PRIu64,
                          flag->name, value, min, max);
    return true;
}

static bool parse_integer(const struct flag *flag, const char *value, uint32_t *out, sl_error *error)
{
    uint64_t whole;
    if (!parse_unsigned(flag, value, (uint64_t)flag->min, (uint64_t)flag->max, &whole, error))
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
    *out = count || automatic ? (int32_t)count : SL_OFF;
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
    struct suggestion suggestion = {.word = value, .length = strlen(value)};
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
static bool parse_shard(const struct flag *flag, const char *value, struct job_shard *out, sl_error *error)
{
    char index[10], count[10], more;
    if (sscanf(value, "%9[0-9]/%9[0-9]%c", index, count, &more) == 2) {
        unsigned long i = strtoul(index, NULL, 10), n = strtoul(count, NULL, 10);
        if (n && i <= n) {
            *out = (struct job_shard){(uint32_t)((i + n - 1) % n), (uint32_t)n};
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
    case FLAG_LIST: return ARRAY_PUSH((struct text_list *)member, value, error);
    case FLAG_INTEGER:
        return (!flag->choices || parse_choice(flag->name, flag->choices, value, &value, error)) &&
               parse_integer(flag, value, member, error);
    case FLAG_AMOUNT: return parse_amount(flag, value, member, error);
    case FLAG_SEED: return parse_unsigned(flag, value, 0, UINT64_MAX, member, error);
    case FLAG_REAL: return parse_real(flag, value, member, error);
    case FLAG_SHARD: return parse_shard(flag, value, member, error);
    case FLAG_SIZE:
        return sl_parse_size(value, member) ||
               FAIL_USAGE(error, "%s cannot be '%s'; give a size with its unit, such as 512M or 1.5G",
                          flag->name, value);
    }
    return true;
}

/* Command lines */

static bool is_named(const char *name, const char *word, size_t length)
{
    return name && strlen(name) == length && memcmp(name, word, length) == 0;
}

static const struct flag *find_flag(const struct command *command, const char *word, size_t length,
                                    sl_error *error)
{
    struct suggestion suggestion = {.word = word, .length = length};
    EACH_FLAG(command) {
        if (is_named(flag->name, word, length) || is_named(flag->alias, word, length))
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
    if (!value)
        value = *(*rest)++;
    return set_flag(flag, value, out, error);
}

/* Removes and returns the first item, or NULL. */
static const char *take_first(struct text_list *list)
{
    if (!list->count)
        return NULL;
    const char *first = *list->items;
    list->count--;
    memmove(list->items, list->items + 1, list->count * sizeof *list->items);
    return first;
}

/* Operands are placed last, since the first is the model only if no --model was given. */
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
    if (command->choices && !out->model)
        return FAIL_USAGE(error, "%s needs a %s; give %s", command->name, command->operand,
                          help_choices(command->choices).text);
    if (command->choices)
        return parse_choice(command->operand, command->choices, out->model, &out->model, error);
    bool required = command->operand && command->operand[0] != '[';
    if (out->model ? !*out->model : required)
        return FAIL_USAGE(error,
                          "%s needs a model; name a GGUF file, a checkpoint folder or org/repo[:QUANT]",
                          command->name);
    return true;
}

static void link_lists(struct arguments *out)
{
    out->request.stop = out->stop.items;
    out->request.stop_count = out->stop.count;
    out->server.allowed_hosts = out->allowed_hosts.items;
    out->server.allowed_host_count = out->allowed_hosts.count;
    out->server.allowed_origins = out->allowed_origins.items;
    out->server.allowed_origin_count = out->allowed_origins.count;
}

static struct arguments default_arguments(bool fixed_seed)
{
    struct arguments defaults = {.engine = SL_ENGINE_OPTIONS_INIT,
                                 .request = SL_REQUEST_INIT,
                                 .server = SL_SERVER_OPTIONS_INIT,
                                 .pack = SL_PACK_OPTIONS_INIT};
    /* A seed of 32 bits is short to retype, and exact in every JSON reader. */
    defaults.request.seed = fixed_seed ? 0 : (uint32_t)os_random();
    return defaults;
}

bool arguments_set(struct arguments *arguments, const struct flag *flag, const char *value, sl_error *error)
{
    if (value)
        return set_flag(flag, value, arguments, error);
    struct arguments defaults = default_arguments(false);
    size_t size = flag->kind == FLAG_SEED ? sizeof(uint64_t) : sizeof(uint32_t);
    if (flag->kind == FLAG_CHOICE)
        size = sizeof(const char *);
    memcpy((char *)arguments + flag->member, (char *)&defaults + flag->member, size);
    return true;
}

bool arguments_parse(const struct command *command, char *const *words, struct arguments *out,
                     sl_error *error)
{
    *out = default_arguments(command->fixed_seed);
    bool flags_ended = false;
    while (*words && !out->help && !(flags_ended && command->forwards_rest)) {
        const char *word = *words++;
        bool is_flag = !flags_ended && word[0] == '-' && word[1];
        if (is_flag && strcmp(word, "--") == 0)
            flags_ended = true;
        else if (!is_flag && command->forwards_rest)
            return FAIL_USAGE(error, "'%s' is not a flag of sluice %s; put what is for the client after --",
                              word, command->name);
        else if (is_flag ? !parse_flag(command, word, &words, out, error)
                         : !ARRAY_PUSH(&out->files, word, error))
            return false;
    }
    out->rest = (const char *const *)words;
    link_lists(out);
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
