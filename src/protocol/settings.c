#include "protocol/settings.h"

#include "base/arith.h"
#include "base/os/os.h"
#include "protocol/unsupported.h"

enum { STOP_BYTES = 1024, NO_LIMIT = -1 };

/* Sampling */

static void read_sampling(struct api_request *req, const json_object *object)
{
    struct fields *f = &req->fields;
    sl_request *r = &req->params;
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
    req->sets_seed |= seed != -1;
    r->seed = seed == -1 ? r->seed : (uint64_t)seed;
}

static bool is_penalty(float penalty)
{
    return penalty != SL_MODEL_PENALTY && penalty != 0;
}

/* llama.cpp's window covers all three penalties, and ours only the repetition penalty. */
static void read_penalty_window(struct api_request *req, const json_object *object)
{
    sl_request *r = &req->params;
    if (!json_member(object, "repeat_last_n"))
        return;
    int64_t window = field_integer(&req->fields, object, "repeat_last_n", BETWEEN(-1, INT32_MAX), -1);
    r->repetition_window = MAX(window, 0);
    if (window > 0 && (is_penalty(r->presence_penalty) || is_penalty(r->frequency_penalty)))
        fields_refuse(&req->fields, "repeat_last_n is not supported with a presence or frequency penalty, "
                                    "since those cover the whole reply; give -1");
    if (window == 0) {
        r->repetition_penalty = 1;
        r->presence_penalty = r->frequency_penalty = 0;
    }
}

/* Where the reply ends */

/* A later name wins, but any limit wins over none. */
static void read_limit(struct api_request *req, const json_object *object)
{
    /* llama.cpp and Ollama take -2 for a reply that fills the context. */
    static const struct {
        const char *key;
        int least;
    } names[] = {
        {"max_new_tokens", NO_LIMIT},        {"max_tokens", NO_LIMIT}, {"max_output_tokens", NO_LIMIT},
        {"max_completion_tokens", NO_LIMIT}, {"num_predict", -2},      {"n_predict", -2}};
    for (size_t i = 0; i < COUNT_OF(names) && !req->wants_no_reply; i++) {
        if (!json_member(object, names[i].key))
            continue;
        int64_t limit = field_integer(&req->fields, object, names[i].key, BETWEEN(names[i].least, 0x1p53), 1);
        if (!limit)
            fields_refuse(&req->fields, "%s is 0; give a number of tokens, or -1 for no limit", names[i].key);
        if (limit > 0 || !req->sets_limit)
            req->params.max_tokens = (uint32_t)MIN(MAX(limit, 0), UINT32_MAX);
        req->sets_limit = true;
    }
}

static void read_stops(struct api_request *req, const json_object *object, const char *key)
{
    json_object *given = json_member(object, key);
    bool many = json_object_is_type(given, json_type_array);
    req->params.stop = req->stops;
    for (size_t i = 0; i < (many ? json_length(given) : given != NULL); i++) {
        json_object *stop = many ? json_object_array_get_idx(given, i) : given;
        if (!json_object_is_type(stop, json_type_string) || req->params.stop_count == STOP_LIMIT ||
            json_object_get_string_len(stop) > STOP_BYTES) {
            fields_refuse(&req->fields, "%s is malformed; give up to %d strings of up to %d bytes", key,
                          STOP_LIMIT, STOP_BYTES);
            return;
        }
        if (*json_object_get_string(stop))
            req->stops[req->params.stop_count++] = json_object_get_string(stop);
    }
}

static void read_decoding(struct api_request *req, const json_object *object)
{
    read_sampling(req, object);
    read_penalty_window(req, object);
    read_limit(req, object);
    read_stops(req, object, "stop");
    read_stops(req, object, "stop_sequences");
    unsupported_refuse(&req->fields, object);
}

/* Thinking */

/* Agents send a budget by default, and Anthropic calls it a target, so it is not refused. It chooses an
 * effort, unless the reply's own limit holds the reasoning to it anyway. */
static void read_thinking_budget(struct api_request *req, const json_object *object, const char *key)
{
    enum { MEDIUM_BUDGET = 4096, HIGH_BUDGET = 16384 };
    int64_t budget = field_integer(&req->fields, object, key, BETWEEN(NO_LIMIT, 0x1p53), NO_LIMIT);
    if (budget == NO_LIMIT || (budget && req->params.max_tokens && budget + 1 >= req->params.max_tokens))
        return;
    if (!budget) {
        req->conversation.thinking = THINKING_OFF;
        return;
    }
    req->conversation.effort = budget >= HIGH_BUDGET     ? EFFORT_HIGH
                               : budget >= MEDIUM_BUDGET ? EFFORT_MEDIUM
                                                         : EFFORT_LOW;
    api_request_warn(req, "a hard limit from", key);
}

static void read_thinking(struct api_request *req)
{
    struct fields *f = &req->fields;
    const json_object *body = req->body;
    struct conversation *c = &req->conversation;
    json_object *thinking = json_member(body, "thinking"),
                *reasoning = field(f, body, "reasoning", json_type_object);
    if (!json_object_is_type(thinking, json_type_object))
        api_request_read_switch(f, body, "thinking", &c->thinking);
    else if (field_text(f, thinking, "type", NULL))
        c->thinking = is(json_string(thinking, "type"), "disabled") ? THINKING_OFF : THINKING_ON;
    api_request_read_switch(f, reasoning, "enabled", &c->thinking);
    read_thinking_budget(req, thinking, "budget_tokens");
    read_thinking_budget(req, reasoning, "max_tokens");
    if (json_string(body, "think"))
        api_request_read_effort(f, body, "think", &c->effort);
    else
        api_request_read_switch(f, body, "think", &c->thinking);
    api_request_read_thinking(f, body, &c->thinking, &c->effort);
    api_request_read_effort(f, reasoning, "effort", &c->effort);
    api_request_read_effort(f, field(f, body, "output_config", json_type_object), "effort", &c->effort);
}

/* The template */

static void add_variable(struct api_request *req, const char *name, json_object *member)
{
    json_object **variables = &req->conversation.variables;
    *variables = *variables ? *variables : json_object_new_object();
    bool added = *variables && json_object_object_add(*variables, name, member) == 0;
    if (fields_check(&req->fields, added || FAIL_MEMORY(req->fields.error)))
        json_object_get(member);
}

/* The thinking switch and the usual efforts mean what they do outside, and the rest are passed as they are.
 */
static void read_variables(struct api_request *req, json_object *given)
{
    struct conversation *c = &req->conversation;
    json_object_object_foreach(given, name, member)
    {
        const char *word = json_string(given, name);
        enum effort effort;
        if (is(name, "enable_thinking") && member)
            api_request_read_switch(&req->fields, given, name, &c->thinking);
        else if (is(name, "reasoning_effort") && word && effort_parse(word, &effort, &(sl_error){0}))
            c->effort = effort;
        else if (!is(name, "add_generation_prompt") && !is(name, "continue_final_message"))
            add_variable(req, name, member);
    }
}

/* A flag of the template's may be in the request itself or among the variables. */
static bool template_flag(struct api_request *req, const json_object *variables, const char *key,
                          bool fallback)
{
    return field_flag(&req->fields, req->body, key, field_flag(&req->fields, variables, key, fallback));
}

static void read_continuation(struct api_request *req, const json_object *variables)
{
    struct conversation *c = &req->conversation;
    const struct message *last = conversation_last(c);
    bool can_continue = c->messages.count > 1 && last->role == ROLE_ASSISTANT && !last->calls.count;
    bool asks_for_turn = template_flag(req, variables, "add_generation_prompt", false);
    if (!template_flag(req, variables, "continue_final_message",
                       req->continues && can_continue && !asks_for_turn))
        c->no_generation_prompt = !template_flag(req, variables, "add_generation_prompt", true);
    else if (asks_for_turn)
        fields_refuse(&req->fields,
                      "continue_final_message and add_generation_prompt are both true; set only one");
    else if (!can_continue)
        fields_refuse(&req->fields, "continue_final_message has nothing to continue; end the conversation "
                                    "with an assistant's answer that calls no tool");
    else
        conversation_continue_last(c);
}

static void read_template_settings(struct api_request *req)
{
    struct fields *f = &req->fields;
    json_object *variables = field(f, req->body, "chat_template_kwargs", json_type_object),
                *documents = field(f, req->body, "documents", json_type_array);
    if (json_length(documents))
        add_variable(req, "documents", documents);
    if (variables)
        read_variables(req, variables);
    read_thinking(req);
    read_continuation(req, variables);
}

void settings_read(struct api_request *req)
{
    struct fields *f = &req->fields;
    const json_object *body = req->body, *own = field(f, body, "x_sluice", json_type_object);
    req->params.seed = (uint32_t)os_random();
    read_decoding(req, field(f, body, "options", json_type_object));
    read_decoding(req, body);
    if (!req->raw_prompt)
        read_template_settings(req);

    /* vLLM's switch for BOS. Plain text gets what the model expects, and a template writes its own. */
    bool adds_bos = json_object_is_type(req->raw_prompt, json_type_string);
    api_request_refuse_if(
        req, !json_length(req->raw_prompt) && field_flag(f, body, "add_special_tokens", adds_bos) != adds_bos,
        "add_special_tokens");
    req->streams = field_flag(f, body, "stream", false);
    req->streams_usage =
        field_flag(f, field(f, body, "stream_options", json_type_object), "include_usage", false);
    req->one_call |= !field_flag(f, body, "parallel_tool_calls", true);
    req->plain = !field_flag(f, own, "speculation", true);
    req->hashes_logits = field_flag(f, own, "logits_hash", false);
    req->streams_progress = field_flag(f, own, "progress", false);
}
