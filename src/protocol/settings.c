#include "protocol/settings.h"

#include "base/arith.h"
#include "base/os/os.h"
#include "protocol/unsupported.h"

enum { STOP_BYTES = 1024, NO_LIMIT = -1 };

/* Sampling */

static void read_sampling(struct ask *ask, const json_object *object)
{
    struct fields *f = &ask->fields;
    sl_request *r = &ask->request;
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
    ask->sets_seed |= seed != -1;
    r->seed = seed == -1 ? r->seed : (uint64_t)seed;
}

static bool is_penalty(float penalty)
{
    return penalty != SL_MODEL_PENALTY && penalty != 0;
}

/* llama.cpp's window covers all three penalties, and ours only the repetition penalty. */
static void read_penalty_window(struct ask *ask, const json_object *object)
{
    sl_request *r = &ask->request;
    if (!json_member(object, "repeat_last_n"))
        return;
    int64_t window = field_integer(&ask->fields, object, "repeat_last_n", BETWEEN(-1, INT32_MAX), -1);
    r->repetition_window = MAX(window, 0);
    if (window > 0 && (is_penalty(r->presence_penalty) || is_penalty(r->frequency_penalty)))
        fields_refuse(&ask->fields, "repeat_last_n is not supported with a presence or frequency penalty, "
                                    "since those cover the whole reply; give -1");
    if (window == 0) {
        r->repetition_penalty = 1;
        r->presence_penalty = r->frequency_penalty = 0;
    }
}

/* Where the reply ends */

/* A later name wins, but any limit wins over none. */
static void read_limit(struct ask *ask, const json_object *object)
{
    /* llama.cpp and Ollama take -2 for a reply that fills the context. */
    static const struct {
        const char *key;
        int least;
    } names[] = {
        {"max_new_tokens", NO_LIMIT},        {"max_tokens", NO_LIMIT}, {"max_output_tokens", NO_LIMIT},
        {"max_completion_tokens", NO_LIMIT}, {"num_predict", -2},      {"n_predict", -2}};
    for (size_t i = 0; i < COUNT_OF(names) && !ask->wants_no_reply; i++) {
        if (!json_member(object, names[i].key))
            continue;
        int64_t limit = field_integer(&ask->fields, object, names[i].key, BETWEEN(names[i].least, 0x1p53), 1);
        if (!limit)
            fields_refuse(&ask->fields, "%s is 0; give a number of tokens, or -1 for no limit", names[i].key);
        if (limit > 0 || !ask->sets_limit)
            ask->request.max_tokens = (uint32_t)MIN(MAX(limit, 0), UINT32_MAX);
        ask->sets_limit = true;
    }
}

static void read_stops(struct ask *ask, const json_object *object, const char *key)
{
    json_object *given = json_member(object, key);
    bool many = json_object_is_type(given, json_type_array);
    ask->request.stop = ask->stops;
    for (size_t i = 0; i < (many ? json_length(given) : given != NULL); i++) {
        json_object *stop = many ? json_object_array_get_idx(given, i) : given;
        if (!json_object_is_type(stop, json_type_string) || ask->request.stop_count == STOP_LIMIT ||
            json_object_get_string_len(stop) > STOP_BYTES) {
            fields_refuse(&ask->fields, "%s is malformed; give up to %d strings of up to %d bytes", key,
                          STOP_LIMIT, STOP_BYTES);
            return;
        }
        if (*json_object_get_string(stop))
            ask->stops[ask->request.stop_count++] = json_object_get_string(stop);
    }
}

static void read_decoding(struct ask *ask, const json_object *object)
{
    read_sampling(ask, object);
    read_penalty_window(ask, object);
    read_limit(ask, object);
    read_stops(ask, object, "stop");
    read_stops(ask, object, "stop_sequences");
    unsupported_refuse(&ask->fields, object);
}

/* Thinking */

/* Agents send a budget by default, and Anthropic calls it a target, so it is not refused. It chooses an
 * effort, unless the reply's own limit holds the reasoning to it anyway. */
static void read_thinking_budget(struct ask *ask, const json_object *object, const char *key)
{
    enum { MEDIUM_BUDGET = 4096, HIGH_BUDGET = 16384 };
    int64_t budget = field_integer(&ask->fields, object, key, BETWEEN(NO_LIMIT, 0x1p53), NO_LIMIT);
    if (budget == NO_LIMIT || (budget && ask->request.max_tokens && budget + 1 >= ask->request.max_tokens))
        return;
    if (!budget) {
        ask->conversation.thinking = THINKING_OFF;
        return;
    }
    ask->conversation.effort = budget >= HIGH_BUDGET     ? EFFORT_HIGH
                               : budget >= MEDIUM_BUDGET ? EFFORT_MEDIUM
                                                         : EFFORT_LOW;
    ask_warn(ask, "a hard limit from", key);
}

static void read_thinking(struct ask *ask)
{
    struct fields *f = &ask->fields;
    const json_object *body = ask->body;
    struct conversation *c = &ask->conversation;
    json_object *thinking = json_member(body, "thinking"),
                *reasoning = field(f, body, "reasoning", json_type_object);
    if (!json_object_is_type(thinking, json_type_object))
        ask_read_switch(f, body, "thinking", &c->thinking);
    else if (field_text(f, thinking, "type", NULL))
        c->thinking = is(json_string(thinking, "type"), "disabled") ? THINKING_OFF : THINKING_ON;
    ask_read_switch(f, reasoning, "enabled", &c->thinking);
    read_thinking_budget(ask, thinking, "budget_tokens");
    read_thinking_budget(ask, reasoning, "max_tokens");
    if (json_string(body, "think"))
        ask_read_effort(f, body, "think", &c->effort);
    else
        ask_read_switch(f, body, "think", &c->thinking);
    ask_read_thinking(f, body, &c->thinking, &c->effort);
    ask_read_effort(f, reasoning, "effort", &c->effort);
    ask_read_effort(f, field(f, body, "output_config", json_type_object), "effort", &c->effort);
}

/* The template */

static void add_variable(struct ask *ask, const char *name, json_object *member)
{
    json_object **variables = &ask->conversation.variables;
    *variables = *variables ? *variables : json_object_new_object();
    bool added = *variables && json_object_object_add(*variables, name, member) == 0;
    if (fields_check(&ask->fields, added || FAIL_MEMORY(ask->fields.error)))
        json_object_get(member);
}

/* The thinking switch and the usual efforts mean what they do outside, and the rest are passed as they are.
 */
static void read_variables(struct ask *ask, json_object *given)
{
    struct conversation *c = &ask->conversation;
    json_object_object_foreach(given, name, member)
    {
        const char *word = json_string(given, name);
        enum effort effort;
        if (is(name, "enable_thinking") && member)
            ask_read_switch(&ask->fields, given, name, &c->thinking);
        else if (is(name, "reasoning_effort") && word && effort_parse(word, &effort, &(sl_error){0}))
            c->effort = effort;
        else if (!is(name, "add_generation_prompt") && !is(name, "continue_final_message"))
            add_variable(ask, name, member);
    }
}

/* A flag of the template's may be in the request itself or among the variables. */
static bool template_flag(struct ask *ask, const json_object *variables, const char *key, bool fallback)
{
    return field_flag(&ask->fields, ask->body, key, field_flag(&ask->fields, variables, key, fallback));
}

static void read_continuation(struct ask *ask, const json_object *variables)
{
    struct conversation *c = &ask->conversation;
    const struct message *last = conversation_last(c);
    bool can_continue = c->messages.count > 1 && last->role == ROLE_ASSISTANT && !last->calls.count;
    bool asks_for_turn = template_flag(ask, variables, "add_generation_prompt", false);
    if (!template_flag(ask, variables, "continue_final_message",
                       ask->continues && can_continue && !asks_for_turn))
        c->no_generation_prompt = !template_flag(ask, variables, "add_generation_prompt", true);
    else if (asks_for_turn)
        fields_refuse(&ask->fields,
                      "continue_final_message and add_generation_prompt are both true; set only one");
    else if (!can_continue)
        fields_refuse(&ask->fields, "continue_final_message has nothing to continue; end the conversation "
                                    "with an assistant's answer that calls no tool");
    else
        conversation_continue_last(c);
}

static void read_template_settings(struct ask *ask)
{
    struct fields *f = &ask->fields;
    json_object *variables = field(f, ask->body, "chat_template_kwargs", json_type_object),
                *documents = field(f, ask->body, "documents", json_type_array);
    if (json_length(documents))
        add_variable(ask, "documents", documents);
    if (variables)
        read_variables(ask, variables);
    read_thinking(ask);
    read_continuation(ask, variables);
}

void settings_read(struct ask *ask)
{
    struct fields *f = &ask->fields;
    const json_object *body = ask->body, *own = field(f, body, "x_sluice", json_type_object);
    ask->request.seed = (uint32_t)os_random();
    read_decoding(ask, field(f, body, "options", json_type_object));
    read_decoding(ask, body);
    if (!ask->raw_prompt)
        read_template_settings(ask);

    /* vLLM's switch for BOS. Plain text gets what the model expects, and a template writes its own. */
    bool adds_bos = json_object_is_type(ask->raw_prompt, json_type_string);
    ask_refuse_if(
        ask, !json_length(ask->raw_prompt) && field_flag(f, body, "add_special_tokens", adds_bos) != adds_bos,
        "add_special_tokens");
    ask->streams = field_flag(f, body, "stream", false);
    ask->streams_usage =
        field_flag(f, field(f, body, "stream_options", json_type_object), "include_usage", false);
    ask->one_call |= !field_flag(f, body, "parallel_tool_calls", true);
    ask->plain = !field_flag(f, own, "speculation", true);
    ask->hashes_logits = field_flag(f, own, "logits_hash", false);
    ask->streams_progress = field_flag(f, own, "progress", false);
}
