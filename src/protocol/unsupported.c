#include "protocol/unsupported.h"

#include "base/arith.h"

#include <math.h>
#include <string.h>

#define LEAVE_OUT "leave it out"
#define USE_PROMPT "ask for the form in the prompt, or force a tool"
#define USE_EFFORT "set reasoning_effort or enable_thinking"

/* The values at which a number does nothing. Those that only tune another, such as mirostat_tau and dry_base,
 * are not listed. */
static const struct {
    const char *key;
    double least, most;
} numbers[] = {
    /* llama.cpp and Ollama */
    {"typical_p", 1, INFINITY},
    {"tfs_z", 1, INFINITY},
    {"top_n_sigma", -INFINITY, 0},
    {"xtc_probability", -INFINITY, 0},
    {"dynatemp_range", -INFINITY, 0},
    {"dry_multiplier", 0, 0},
    {"mirostat", 0, 0},
    {"adaptive_target", -INFINITY, -1e-9},
    {"min_keep", 0, 1},
    {"n_indent", 0, 0},
    {"n_probs", 0, 0},
    {"t_max_predict_ms", -INFINITY, 0},
    /* vLLM, SGLang, transformers and OpenRouter */
    {"min_tokens", 0, 0},
    {"min_new_tokens", 0, 0},
    {"num_beams", 1, 1},
    {"no_repeat_ngram_size", 0, 0},
    {"epsilon_cutoff", 0, 0},
    {"eta_cutoff", 0, 0},
    {"top_a", 0, 0},
};

static const struct {
    const char *key;
    bool neutral;
} flags[] = {
    {"echo", false},
    {"ignore_eos", false},
    {"post_sampling_probs", false},
    {"use_beam_search", false},
    {"include_stop_str_in_output", false},
    {"no_stop_trim", false},
    {"skip_special_tokens", true},
    {"raw", false},
};

/* These do nothing if they are empty. */
static const struct {
    const char *key, *remedy;
} contents[] = {
    {"grammar", USE_PROMPT},
    {"guided_json", USE_PROMPT},
    {"guided_regex", USE_PROMPT},
    {"guided_choice", USE_PROMPT},
    {"guided_grammar", USE_PROMPT},
    {"structured_outputs", USE_PROMPT},
    {"structural_tag", USE_PROMPT},
    {"regex", USE_PROMPT},
    {"ebnf", USE_PROMPT},
    {"format", USE_PROMPT},
    {"output_format", USE_PROMPT},
    {"logit_bias", LEAVE_OUT},
    {"bad_words", LEAVE_OUT},
    {"allowed_token_ids", LEAVE_OUT},
    {"logits_processors", LEAVE_OUT},
    {"stop_token_ids", "give stop strings"},
    {"truncate_prompt_tokens", "shorten the prompt yourself"},
    {"prompt_logprobs", LEAVE_OUT},
    {"prompt_embeds", LEAVE_OUT},
    {"suffix", LEAVE_OUT},
    {"lora", "merge the adapter into the model"},
    {"lora_path", "merge the adapter into the model"},
    {"chat_template", "render the prompt yourself, and send it to /v1/completions"},
    {"functions", "give tools, which replaced it"},
    {"audio", LEAVE_OUT},
    {"mcp_servers", "offer their tools in tools"},
    {"extra_body", "put its members in the request itself"},
};

static void refuse(struct fields *f, const char *key, const char *remedy)
{
    fields_refuse(f, "%s is not supported; %s", key, remedy);
}

static bool is_outside(struct fields *f, const json_object *settings, const char *key, double least,
                       double most)
{
    double number = field_number(f, settings, key, BETWEEN(-INFINITY, INFINITY), NAN);
    return number < least || number > most;
}

static void refuse_format(struct fields *f, const json_object *owner, const char *key)
{
    const char *type = field_text(f, field(f, owner, key, json_type_object), "type", "text");
    if (strcmp(type, "text") != 0)
        fields_refuse(f, "a %s of '%.40s' is not supported; " USE_PROMPT, key, type);
}

/* llama.cpp's clients send its default order, by name or by letter. Any other is a choice. */
static bool is_default_order(json_object *samplers)
{
    static const char *const names[] = {"top_k", "top_p", "min_p", "temperature"};
    const char *rest = json_object_get_string(samplers);
    if (rest && strcmp(rest, "edskypmxt") == 0)
        return true;
    for (size_t i = 0; rest && i < COUNT_OF(names); i++)
        rest = strstr(rest, names[i]);
    return rest != NULL;
}

static void refuse_listed(struct fields *f, const json_object *settings)
{
    static const char *const counts[] = {"n", "n_cmpl", "best_of"};
    static const char *const budgets[] = {"reasoning_budget_tokens", "thinking_budget_tokens",
                                          "thinking_token_budget", "thinking_budget"};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (field_integer(f, settings, counts[i], BETWEEN(1, INT32_MAX), 1) != 1)
            fields_refuse(f, "%s above 1 is not supported; send a request for each reply", counts[i]);
    for (size_t i = 0; i < COUNT_OF(budgets); i++)
        if (is_outside(f, settings, budgets[i], -1, -1))
            refuse(f, budgets[i], USE_EFFORT);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (is_outside(f, settings, numbers[i].key, numbers[i].least, numbers[i].most))
            refuse(f, numbers[i].key, LEAVE_OUT);
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (field_flag(f, settings, flags[i].key, flags[i].neutral) != flags[i].neutral)
            refuse(f, flags[i].key, LEAVE_OUT);
    for (size_t i = 0; i < COUNT_OF(contents); i++)
        if (field_is_filled(settings, contents[i].key))
            refuse(f, contents[i].key, contents[i].remedy);
}

void unsupported_refuse(struct fields *f, const json_object *settings)
{
    refuse_listed(f, settings);
    refuse_format(f, settings, "response_format");
    refuse_format(f, json_member(settings, "text"), "format");
    if (json_member(json_member(settings, "output_config"), "format"))
        refuse(f, "an output format", USE_PROMPT);
    /* Empty, the first asks for any JSON object and the second for a search. */
    if (json_member(settings, "json_schema"))
        refuse(f, "json_schema", USE_PROMPT);
    if (json_member(settings, "web_search_options"))
        refuse(f, "web_search_options", "offer a search in tools");
    if (field_is_filled(settings, "samplers") && !is_default_order(json_member(settings, "samplers")))
        refuse(f, "samplers in another order than llama.cpp's default", LEAVE_OUT);
}
