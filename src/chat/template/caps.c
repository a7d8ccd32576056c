#include "chat/template/caps.h"

#include "base/arith.h"
#include "chat/conversation.h"

#include <stdlib.h>
#include <string.h>

/* A real template takes a few thousand steps over a sample. */
enum { STEP_LIMIT = 1000 * 1000 };

#define SAYS(role, text) "{'role': '" role "', 'content': '" text "'}"
#define HI SAYS("user", "Hi")
#define CALL(name)                                                                                           \
    "{'id': 'abcdefghi', 'type': 'function', 'function': {'name': '" name "', 'arguments': {'a': 1}}}"
#define CALLS(more, calls) HI ", {'role': 'assistant', " more ", 'tool_calls': [" calls "]}"
#define RESULT ", {'role': 'tool', 'content': 'Probe2', 'tool_call_id': 'abcdefghi', 'name': 'f'}"
#define TOOLS                                                                                                \
    "[{'type': 'function', 'function': {'name': 'Probe3', 'description': 'd', 'parameters': "                \
    "{'type': 'object', 'properties': {}}}}]"

struct sample {
    const char *messages, *tools, *effort;
};

struct probe {
    const struct chat_source *source;
    const struct tokenizer *tokenizer;
    const char *no_tools; /* as JSON */
    bool starved;         /* a sample failed for lack of memory, which says nothing of the template */
};

/* NULL if the template fails. The caller frees it. */
static char *render(struct probe *probe, struct sample sample)
{
    sl_error cause = {.status = SL_ERROR_MEMORY};
    char *text = string_format(
        &cause,
        "{'messages': [%s], 'tools': %s, 'documents': null, 'add_generation_prompt': false, "
        "'reasoning_effort': '%s'}",
        sample.messages, sample.tools ? sample.tools : probe->no_tools, sample.effort ? sample.effort : "");
    json_object *variables = text ? json_tokener_parse(text) : NULL;
    if (variables && !sample.effort)
        json_object_object_del(variables, "reasoning_effort");
    struct jinja_output output = {0};
    char *rendered = variables && chat_source_render(probe->source, variables, STEP_LIMIT, 0, &output, &cause)
                         ? string_format(&cause, "%s", output.text.items)
                         : NULL;
    probe->starved |= !rendered && cause.status == SL_ERROR_MEMORY;
    jinja_output_free(&output);
    json_object_put(variables);
    free(text);
    return rendered;
}

/* Whether the sample renders, with these two in this order. */
static bool shows(struct probe *probe, struct sample sample, const char *first, const char *second)
{
    char *text = render(probe, sample);
    const char *found = text ? strstr(text, first) : NULL;
    bool shown = found && strstr(found, second);
    free(text);
    return shown;
}

static bool renders(struct probe *probe, struct sample sample)
{
    return shows(probe, sample, "", "");
}

static sl_token leading_control_token(struct probe *probe, const char *text)
{
    sl_error cause = {0};
    struct tokens tokens = {0};
    struct marked_text marked = {.bytes = text, .length = strnlen(text, 256)};
    bool found = tokenizer_encode(probe->tokenizer, marked, &tokens, &cause) && tokens.count &&
                 tokenizer_is_hidden(probe->tokenizer, tokens.items[0]);
    sl_token token = found ? tokens.items[0] : NO_TOKEN;
    probe->starved |= cause.status == SL_ERROR_MEMORY;
    free(tokens.items);
    return token;
}

/* What follows an assistant's last words. Where nothing does, as with GLM, the next turn's opener ends it. */
static sl_token find_terminator(struct probe *probe)
{
    static const char *const samples[] = {HI "," SAYS("assistant", "Probe1"),
                                          HI "," SAYS("assistant", "Probe1") "," HI};
    sl_token token = NO_TOKEN;
    bool open = true;
    for (size_t i = 0; open && i < COUNT_OF(samples); i++) {
        char *text = render(probe, (struct sample){.messages = samples[i]});
        const char *after = text ? strstr(text, "Probe1") : NULL;
        after = after ? after + strlen("Probe1") : "";
        after += strspn(after, " \n");
        open = !*after;
        token = leading_control_token(probe, after);
        free(text);
    }
    return token;
}

/* A template may pass any word on to a model that knows only the usual three. */
static unsigned find_efforts(struct probe *probe)
{
    const char *source = probe->source->usual.items;
    bool has_levels = strstr(source, "reasoning_effort") || strstr(source, "reasoning_strength");
    unsigned efforts = 0;
    for (enum effort effort = EFFORT_MINIMAL; has_levels && effort < EFFORTS; effort++) {
        const char *name = effort_names[effort];
        bool usual = effort >= EFFORT_LOW && effort <= EFFORT_HIGH;
        if ((usual || strstr(source, name)) && renders(probe, (struct sample){HI, .effort = name}))
            efforts |= 1U << effort;
    }
    return efforts;
}

static struct sample with_tools(const char *messages)
{
    return (struct sample){messages, .tools = TOOLS};
}

static void learn_tools(struct template_caps *caps, struct probe *probe)
{
    const struct tool_format *format = tool_format_find(
        (probe->source->with_tools.items ? probe->source->with_tools : probe->source->usual).items);
    caps->format = format ? format : &tool_format_hermes;
    if (!format || !shows(probe, with_tools(HI), "Probe3", ""))
        return;
    struct sample one = with_tools(CALLS("'content': 'Probe4'", CALL("Probe1")) RESULT);
    caps->shows_tools = true;
    caps->shows_calls = shows(probe, one, "Probe1", "");
    caps->shows_results = shows(probe, one, "Probe2", "");
    caps->shows_stray_results = shows(probe, with_tools(HI RESULT), "Probe2", "");
    caps->needs_user |= !shows(probe, with_tools(SAYS("system", "Probe1")), "Probe3", "");
    caps->one_call =
        !shows(probe, with_tools(CALLS("'content': ''", CALL("f") "," CALL("Probe1"))), "Probe1", "");
    if (shows(probe, one, "Probe2", "Probe4"))
        caps->preamble = PREAMBLE_APART;
    if (!renders(probe, with_tools(CALLS("'content': 'a', 'thinking': 'b'", CALL("f")))))
        caps->preamble = PREAMBLE_AS_REASONING;
}

bool template_caps_probe(const struct chat_source *source, const struct tokenizer *tokenizer,
                         struct template_caps *caps, sl_error *error)
{
    struct probe probe = {source, tokenizer, "null", false};
    bool needs_tool_list = !renders(&probe, (struct sample){.messages = HI});
    probe.no_tools = needs_tool_list ? "[]" : "null";
    struct sample opening = {.messages = SAYS("system", "Probe1") "," HI};
    struct sample late = {.messages = HI "," SAYS("assistant", "Probe1") "," SAYS("system", "Probe2") "," HI};
    *caps = (struct template_caps){
        .terminator = find_terminator(&probe),
        .ignores_system = renders(&probe, opening) && !shows(&probe, opening, "Probe1", ""),
        .keeps_late_system = shows(&probe, late, "Probe1", "Probe2"),
        .needs_user = !shows(&probe, (struct sample){.messages = SAYS("system", "Probe1")}, "Probe1", ""),
        .needs_tool_list = needs_tool_list,
        .efforts = find_efforts(&probe)};
    learn_tools(caps, &probe);
    return probe.starved ? FAIL_MEMORY(error)
                         : markup_learn(caps->format, tokenizer, &caps->markup, &caps->shown_markup, error);
}
