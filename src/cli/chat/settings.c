#include "cli/chat/settings.h"

#include "cli/args/suggestion.h"
#include "cli/term/console.h"
#include "sluice_discovery.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define SPACES " \t\n"

void settings_free(struct settings *settings)
{
    free(settings->stop);
}

static bool is(const char *text, const char *word)
{
    return text && strcmp(text, word) == 0;
}

bool settings_think(struct settings *settings, const char *word, sl_error *error)
{
    struct arguments *values = &settings->values;
    if (!is(word, "on") && !is(word, "off"))
        return FAIL_USAGE(error, "thinking cannot be '%s'; give on or off", word);
    values->request.no_thinking = is(word, "off");
    if (is(word, "on") && is(values->reasoning_effort, "none"))
        values->reasoning_effort = NULL;
    return true;
}

/* NULL removes them all. */
static bool set_stop(struct settings *settings, const char *text, sl_error *error)
{
    char *copy = NULL;
    if (text && !(copy = strdup(text)))
        return FAIL_MEMORY(error);
    free(settings->stop);
    settings->stop = copy;
    settings->values.request.stop = (const char *const *)&settings->stop;
    settings->values.request.stop_count = copy != NULL;
    return true;
}

static const struct flag *find_flag(const char *name, struct suggestion *suggestion)
{
    const struct flag_group *const groups[] = {&sampling_flags, &conversation_flags};
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        for (const struct flag *flag = groups[i]->flags; flag->name; flag++) {
            if (flag->kind == FLAG_SWITCH)
                continue;
            if (is(flag->name + strlen("--"), name))
                return flag;
            suggestion_consider(suggestion, flag->name + strlen("--"));
        }
    return NULL;
}

static bool set_flag(struct settings *settings, const char *name, const char *value, sl_error *error)
{
    struct suggestion suggestion = {name, .length = strlen(name)};
    suggestion_consider(&suggestion, "thinking");
    const struct flag *found = find_flag(name, &suggestion);
    if (!found)
        return FAIL_USAGE(error, "there is no setting '%s'; %ssee /set", name,
                          suggestion_text(&suggestion).text);
    if (!*value)
        return FAIL_USAGE(error, "%s needs a value; write /set %s %s, or /set %s default", name, name,
                          found->placeholder, name);
    value = is(value, "default") ? NULL : value;
    if (is(name, "stop"))
        return set_stop(settings, value, error);
    struct flag flag = *found;
    flag.name = name;
    /* A value that is refused may have been stored. */
    struct arguments changed = settings->values;
    if (!arguments_set(&changed, &flag, value, error))
        return false;
    settings->values = changed;
    return true;
}

bool settings_set(struct settings *settings, struct dialogue *dialogue, const char *words, sl_error *error)
{
    size_t length = strcspn(words, SPACES);
    const char *value = words + length + strspn(words + length, SPACES);
    char name[32];
    snprintf(name, sizeof name, "%.*s", (int)length, words);
    /* Ollama and the APIs write top_k. */
    for (char *c = name; (c = strchr(c, '_'));)
        *c = '-';
    return is(name, "system")
               ? dialogue_set_system(dialogue, *value && !is(value, "default") ? value : NULL, error)
           : is(name, "thinking") ? settings_think(settings, value, error)
                                  : set_flag(settings, name, value, error);
}

static void print_text(FILE *stream, const char *name, const char *text)
{
    fprintf(stream, "  %-19s ", name);
    console_write(stream, text, strlen(text));
    fputc('\n', stream);
}

bool settings_print(const struct settings *settings, const struct dialogue *dialogue, const sl_model *model,
                    FILE *stream, sl_error *error)
{
    sl_request request = settings->values.request;
    const char *effort = settings->values.reasoning_effort;
    if (!sl_model_sampling(model, &request, error))
        return false;
    fprintf(stream,
            "  temperature         %g\n"
            "  top-k               %" PRId32 "\n"
            "  top-p               %g\n"
            "  min-p               %g\n"
            "  repetition-penalty  %g\n"
            "  presence-penalty    %g\n"
            "  frequency-penalty   %g\n"
            "  seed                %" PRIu64 "\n",
            request.temperature, request.top_k, request.top_p, request.min_p, request.repetition_penalty,
            request.presence_penalty, request.frequency_penalty, request.seed);
    char limit[16];
    snprintf(limit, sizeof limit, "%" PRIu32, request.max_tokens);
    print_text(stream, "max-tokens", request.max_tokens ? limit : "(no limit)");
    print_text(stream, "stop", request.stop_count ? request.stop[0] : "(none)");
    for (size_t i = 1; i < request.stop_count; i++)
        print_text(stream, "stop", request.stop[i]);
    print_text(stream, "thinking", request.no_thinking || is(effort, "none") ? "off" : "on");
    print_text(stream, "reasoning-effort", effort ? effort : "(the template's)");
    print_text(stream, "system", dialogue->system ? dialogue->system : "(none)");
    return true;
}
