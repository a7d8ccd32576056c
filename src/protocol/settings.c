/* The members of a request beside its conversation. Clients send the names of OpenAI, Anthropic, llama.cpp,
 * vLLM and Ollama to any route, so every route reads them all. A member that would change the reply is either
 * honoured or refused, and never ignored. */
#include "base/arith.h"
#include "base/os/os.h"
#include "protocol/request.h"

#include <math.h>

enum { STOP_BYTES = 1024, NO_LIMIT = -1 };

/* Settings that Sluice lacks. Many clients send all that they know, so each is refused only at a value that
 * does something. */

#define LEAVE_OUT "leave it out"
#define USE_PROMPT "ask for the form in the prompt, or force a tool"
#define USE_EFFORT "set reasoning_effort or enable_thinking"

/* The range in which each number does nothing. Numbers that only tune another, such as mirostat_tau and
 * dry_base, are not listed. */
static const struct {
    const char *key;
    double least, most;
} inert_numbers[] = {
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
} inert_flags[] = {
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
} unsupported_members[] = {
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
    if (!text_equals(type, "text"))
        fields_refuse(f, "a %s of '%.40s' is not supported; " USE_PROMPT, key, type);
}

/* llama.cpp's clients send its default order of samplers, by name or by letter. */
static bool is_default_order(json_object *samplers)
{
    static const char *const names[] = {"top_k", "top_p", "min_p", "temperature"};
    const char *rest = json_object_get_string(samplers);
    if (text_equals(rest, "edskypmxt"))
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
    for (size_t i = 0; i < COUNT_OF(inert_numbers); i++)
        if (is_outside(f, settings, inert_numbers[i].key, inert_numbers[i].least, inert_numbers[i].most))
            refuse(f, inert_numbers[i].key, LEAVE_OUT);
    for (size_t i = 0; i < COUNT_OF(inert_flags); i++)
        if (field_flag(f, settings, inert_flags[i].key, inert_flags[i].neutral) != inert_flags[i].neutral)
            refuse(f, inert_flags[i].key, LEAVE_OUT);
    for (size_t i = 0; i < COUNT_OF(unsupported_members); i++)
        if (field_is_filled(settings, unsupported_members[i].key))
            refuse(f, unsupported_members[i].key, unsupported_members[i].remedy);
}

static void refuse_unsupported(struct fields *f, const json_object *settings)
{
    refuse_listed(f, settings);
    refuse_format(f, settings, "response_format");
    refuse_format(f, json_member(settings, "text"), "format");
    if (json_member(json_member(settings, "output_config"), "format"))
        refuse(f, "an output format", USE_PROMPT);
    /* Even when empty, json_schema asks for a JSON object and web_search_options for a search. */
    if (json_member(settings, "json_schema"))
        refuse(f, "json_schema", USE_PROMPT);
    if (json_member(settings, "web_search_options"))
        refuse(f, "web_search_options", "offer a search in tools");
    if (field_is_filled(settings, "samplers") && !is_default_order(json_member(settings, "samplers")))
        refuse(f, "samplers in another order than llama.cpp's default", LEAVE_OUT);
}

/* Sampling */

static void read_sampling(struct api_request *api, const json_object *object)
{
    struct fields *f = &api->fields;
    sl_request *r = &api->params;
    r->temperature = (float)field_number(f, object, "temperature", BETWEEN(0, 100), r->temperature);
    r->top_p = (float)field_number(f, object, "top_p", BETWEEN(0, 1), r->top_p);
    r->min_p = (float)field_number(f, object, "min_p", BETWEEN(0, 1), r->min_p);
    r->presence_penalty =
        (float)field_number(f, object, "presence_penalty", BETWEEN(-2, 2), r->presence_penalty);
    r->frequency_penalty =
        (float)field_number(f, object, "frequency_penalty", BETWEEN(-2, 2), r->frequency_penalty);
    /* A client that sends both names of this penalty leaves one of them at 1. */
    double penalty = field_number(f, object, "repetition_penalty", BETWEEN(0.1, 10), r->repetition_penalty);
    if (penalty == 1 || !json_member(object, "repetition_penalty"))
        penalty = field_number(f, object, "repeat_penalty", BETWEEN(0.1, 10), penalty);
    r->repetition_penalty = (float)penalty;
    if (!field_flag(f, object, "do_sample", true))
        r->temperature = 0;
    /* Other servers take -1 for no limit, and for any seed. */
    int64_t top_k = field_integer(f, object, "top_k", BETWEEN(-1, INT32_MAX), INT64_MIN);
    r->top_k = top_k == INT64_MIN ? r->top_k : (int32_t)MAX(top_k, 0);
    int64_t seed = field_integer(f, object, "seed", BETWEEN(-0x1p63, 0x1p63), -1);
    api->sets_seed |= seed != -1;
    r->seed = seed == -1 ? r->seed : (uint64_t)seed;
}

static bool is_penalty(float penalty)
{
    return penalty != SL_MODEL_PENALTY && penalty != 0;
}

/* llama.cpp's window covers all three penalties, and ours only the repetition penalty. */
static void read_penalty_window(struct api_request *api, const json_object *object)
{
    sl_request *r = &api->params;
    if (!json_member(object, "repeat_last_n"))
        return;
    int64_t window = field_integer(&api->fields, object, "repeat_last_n", BETWEEN(-1, INT32_MAX), -1);
    r->repetition_window = MAX(window, 0);
    if (window > 0 && (is_penalty(r->presence_penalty) || is_penalty(r->frequency_penalty)))
        fields_refuse(&api->fields, "repeat_last_n is not supported with a presence or frequency penalty, "
                                    "since those cover the whole reply; give -1");
    if (window == 0) {
        r->repetition_penalty = 1;
        r->presence_penalty = r->frequency_penalty = 0;
    }
}

/* Where the reply ends */

/* A later name wins, but any limit wins over none. */
static void read_limit(struct api_request *api, const json_object *object)
{
    /* llama.cpp and Ollama take -2 for a reply that fills the context. */
    static const struct {
        const char *key;
        int least;
    } names[] = {
        {"max_new_tokens", NO_LIMIT},        {"max_tokens", NO_LIMIT}, {"max_output_tokens", NO_LIMIT},
        {"max_completion_tokens", NO_LIMIT}, {"num_predict", -2},      {"n_predict", -2}};
    for (size_t i = 0; i < COUNT_OF(names) && !api->prefill_only; i++) {
        if (!json_member(object, names[i].key))
            continue;
        int64_t limit = field_integer(&api->fields, object, names[i].key, BETWEEN(names[i].least, 0x1p53), 1);
        if (!limit)
            fields_refuse(&api->fields, "%s is 0; give a number of tokens, or -1 for no limit", names[i].key);
        if (limit > 0 || !api->sets_limit)
            api->params.max_tokens = (uint32_t)MIN(MAX(limit, 0), UINT32_MAX);
        api->sets_limit = true;
    }
}

static void read_stops(struct api_request *api, const json_object *object, const char *key)
{
    json_object *given = json_member(object, key);
    if (!given)
        return;
    bool many = json_object_is_type(given, json_type_array);
    for (size_t i = 0; i < (many ? json_length(given) : 1); i++) {
        json_object *stop = many ? json_object_array_get_idx(given, i) : given;
        if (!json_object_is_type(stop, json_type_string) || api->params.stop_count == MAX_STOPS ||
            json_object_get_string_len(stop) > STOP_BYTES) {
            fields_refuse(&api->fields, "%s is malformed; give up to %d strings of up to %d bytes", key,
                          MAX_STOPS, STOP_BYTES);
            return;
        }
        if (*json_object_get_string(stop))
            api->stops[api->params.stop_count++] = json_object_get_string(stop);
    }
}

static void read_decoding(struct api_request *api, const json_object *object)
{
    read_sampling(api, object);
    read_penalty_window(api, object);
    read_limit(api, object);
    read_stops(api, object, "stop");
    read_stops(api, object, "stop_sequences");
    refuse_unsupported(&api->fields, object);
}

/* Thinking */

static void read_switch(struct fields *f, const json_object *object, const char *key, enum thinking *thinking)
{
    if (json_member(object, key))
        *thinking = field_flag(f, object, key, true) ? THINKING_ON : THINKING_OFF;
}

static void read_effort(struct fields *f, const json_object *object, const char *key,
                        enum reasoning_effort *effort)
{
    const char *name = field_text(f, object, key, NULL);
    if (name && !f->failed)
        fields_check(f, effort_parse(name, effort, f->error));
}

void settings_read_thinking(struct fields *f, const json_object *object, enum thinking *thinking,
                            enum reasoning_effort *effort)
{
    read_switch(f, object, "enable_thinking", thinking);
    read_effort(f, object, "reasoning_effort", effort);
}

/* Agents send a thinking budget by default, and Anthropic calls it a target, so it is not refused. It chooses
 * an effort, unless max_tokens holds the reasoning to it anyway. */
static void read_thinking_budget(struct api_request *api, const json_object *object, const char *key)
{
    enum { MEDIUM_BUDGET = 4096, HIGH_BUDGET = 16384 };
    int64_t budget = field_integer(&api->fields, object, key, BETWEEN(NO_LIMIT, 0x1p53), NO_LIMIT);
    if (budget == NO_LIMIT || (budget && api->params.max_tokens && budget + 1 >= api->params.max_tokens))
        return;
    if (!budget) {
        api->conversation.thinking = THINKING_OFF;
        return;
    }
    if (budget >= HIGH_BUDGET)
        api->conversation.effort = EFFORT_HIGH;
    else
        api->conversation.effort = budget >= MEDIUM_BUDGET ? EFFORT_MEDIUM : EFFORT_LOW;
    api_request_warn(api, "a hard limit from", key);
}

static void read_thinking(struct api_request *api)
{
    struct fields *f = &api->fields;
    const json_object *body = api->body;
    struct conversation *c = &api->conversation;
    json_object *thinking = json_member(body, "thinking"),
                *reasoning = field(f, body, "reasoning", json_type_object);
    if (!json_object_is_type(thinking, json_type_object))
        read_switch(f, body, "thinking", &c->thinking);
    else if (field_text(f, thinking, "type", NULL))
        c->thinking = text_equals(json_string(thinking, "type"), "disabled") ? THINKING_OFF : THINKING_ON;
    read_switch(f, reasoning, "enabled", &c->thinking);
    read_thinking_budget(api, thinking, "budget_tokens");
    read_thinking_budget(api, reasoning, "max_tokens");
    if (json_string(body, "think"))
        read_effort(f, body, "think", &c->effort);
    else
        read_switch(f, body, "think", &c->thinking);
    settings_read_thinking(f, body, &c->thinking, &c->effort);
    read_effort(f, reasoning, "effort", &c->effort);
    read_effort(f, field(f, body, "output_config", json_type_object), "effort", &c->effort);
}

/* The template */

static void add_variable(struct api_request *api, const char *name, json_object *member)
{
    json_object **variables = &api->conversation.variables;
    if (!*variables)
        *variables = json_object_new_object();
    bool added = *variables && json_object_object_add(*variables, name, member) == 0;
    if (fields_check(&api->fields, added || FAIL_MEMORY(api->fields.error)))
        json_object_get(member);
}

/* enable_thinking and the usual efforts mean what they do in the body. The rest go to the template unread. */
static void read_variables(struct api_request *api, json_object *given)
{
    struct conversation *c = &api->conversation;
    json_object_object_foreach(given, name, member)
    {
        const char *word = json_string(given, name);
        enum reasoning_effort effort;
        if (text_equals(name, "enable_thinking") && member)
            read_switch(&api->fields, given, name, &c->thinking);
        else if (text_equals(name, "reasoning_effort") && word && effort_parse(word, &effort, &(sl_error){0}))
            c->effort = effort;
        else if (!text_equals(name, "add_generation_prompt") && !text_equals(name, "continue_final_message"))
            add_variable(api, name, member);
    }
}

/* A template's flag may be in the body or in chat_template_kwargs. */
static bool template_flag(struct api_request *api, const json_object *variables, const char *key,
                          bool fallback)
{
    return field_flag(&api->fields, api->body, key, field_flag(&api->fields, variables, key, fallback));
}

static void read_continuation(struct api_request *api, const json_object *variables)
{
    struct conversation *c = &api->conversation;
    const struct chat_message *last = conversation_last(c);
    bool can_continue = c->messages.count > 1 && last->role == ROLE_ASSISTANT && !last->calls.count;
    bool asks_for_turn = template_flag(api, variables, "add_generation_prompt", false);
    if (!template_flag(api, variables, "continue_final_message",
                       api->continues && can_continue && !asks_for_turn))
        c->no_generation_prompt = !template_flag(api, variables, "add_generation_prompt", true);
    else if (asks_for_turn)
        fields_refuse(&api->fields,
                      "continue_final_message and add_generation_prompt are both true; set only one");
    else if (!can_continue)
        fields_refuse(&api->fields, "continue_final_message has nothing to continue; end the conversation "
                                    "with an assistant's answer that calls no tool");
    else
        conversation_continue_last(c);
}

static void read_template_settings(struct api_request *api)
{
    struct fields *f = &api->fields;
    json_object *variables = field(f, api->body, "chat_template_kwargs", json_type_object),
                *documents = field(f, api->body, "documents", json_type_array);
    if (json_length(documents))
        add_variable(api, "documents", documents);
    if (variables)
        read_variables(api, variables);
    read_thinking(api);
    read_continuation(api, variables);
}

void settings_read(struct api_request *api)
{
    struct fields *f = &api->fields;
    const json_object *body = api->body, *own = field(f, body, "x_sluice", json_type_object);
    api->params.seed = (uint32_t)os_random();
    api->params.stop = api->stops;
    read_decoding(api, field(f, body, "options", json_type_object));
    read_decoding(api, body);
    if (!api->raw_prompt)
        read_template_settings(api);

    /* vLLM's switch for BOS. Plain text gets what the model expects, and a template writes its own. */
    bool adds_bos = json_object_is_type(api->raw_prompt, json_type_string);
    api_request_refuse_if(
        api, !json_length(api->raw_prompt) && field_flag(f, body, "add_special_tokens", adds_bos) != adds_bos,
        "add_special_tokens");
    api->streams = field_flag(f, body, "stream", false);
    api->streams_usage =
        field_flag(f, field(f, body, "stream_options", json_type_object), "include_usage", false);
    api->one_call |= !field_flag(f, body, "parallel_tool_calls", true);
    api->no_drafts = !field_flag(f, own, "speculation", true);
    api->hashes_logits = field_flag(f, own, "logits_hash", false);
    api->streams_progress = field_flag(f, own, "progress", false);
}
