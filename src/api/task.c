#include "api/task.h"

#include "api/model.h"
#include "api/session.h"
#include "base/json/json.h"
#include "engine/engine.h"

#include <stdlib.h>

enum {
    TEXT_COPIES = 40,  /* bytes that rendering and tokenizing hold at most, for each byte of text */
    MARKUP_BYTES = 40, /* of text, that a template puts around a message or a call */
    /* What each takes among the template's variables, apart from its text. */
    MESSAGE_BYTES = 1600,
    CALL_BYTES = 3000,
};

void task_take_request(struct task *task, struct api_request *api, enum thinking thinking,
                       enum reasoning_effort effort)
{
    struct conversation *conversation = &task->conversation;
    *conversation = api->conversation;
    api->conversation = (struct conversation){0};
    if (!conversation->thinking && !conversation->effort)
        conversation->thinking = thinking;
    if (!conversation->effort)
        conversation->effort = effort;
    task->params = api->params;
    task->generation.no_drafts = api->no_drafts;
    task->generation.parser.one_call = api->one_call;
    if (json_object_is_type(api->raw_prompt, json_type_array)) {
        task->token_ids = api->raw_prompt;
    } else {
        task->raw = json_object_get_string(api->raw_prompt);
        task->raw_length = (size_t)json_object_get_string_len(api->raw_prompt);
    }
}

static void count_plain_message(struct task_memory *memory, size_t text_bytes)
{
    memory->objects += MESSAGE_BYTES;
    memory->text += TEXT_COPIES * (MARKUP_BYTES + text_bytes);
}

/* The most that add_preface adds. */
static void count_preface(struct task_memory *memory, const sl_model *model)
{
    json_object *system = json_member(model->catalog->modelfile, "system");
    json_object *messages = json_member(model->catalog->modelfile, "messages");
    if (system)
        count_plain_message(memory, json_object_get_string_len(system));
    for (size_t i = 0; i < json_length(messages); i++) {
        json_object *text = json_member(json_object_array_get_idx(messages, i), "content");
        count_plain_message(memory, json_object_get_string_len(text));
    }
}

static void count_message(struct task_memory *memory, const struct chat_message *message)
{
    count_plain_message(memory, message->name.count + message->text.count + message->reasoning.count);
    for (size_t i = 0; i < message->calls.count; i++) {
        const struct tool_call *call = &message->calls.items[i];
        memory->objects += CALL_BYTES + json_tree_bytes(&call->arguments);
        memory->text +=
            TEXT_COPIES * (MARKUP_BYTES + call->id.count + call->name.count + call->arguments.count);
    }
}

struct task_memory task_estimate(const struct task *task, const sl_model *model)
{
    const struct conversation *conversation = &task->conversation;
    struct json_writer json = {0};
    if (conversation->tools)
        json_write_value(&json, conversation->tools);
    if (conversation->variables)
        json_write_value(&json, conversation->variables);
    size_t prefix = conversation->reply_prefix.count + conversation->reasoning_prefix.count;
    struct task_memory memory = {.text = TEXT_COPIES * (json.text.count + prefix + task->raw_length)};
    free(json.text.items);
    for (size_t i = 0; i < conversation->messages.count; i++)
        count_message(&memory, &conversation->messages.items[i]);
    if (conversation->messages.count)
        count_preface(&memory, model);
    return memory;
}

static bool insert_message(struct conversation *conversation, size_t place, enum role role, json_object *text,
                           sl_error *error)
{
    struct chat_message *added = conversation_add(conversation, role, error);
    if (!added ||
        !string_append(&added->text, json_object_get_string(text), json_object_get_string_len(text), error))
        return false;
    struct chat_message message = *added, *at = conversation->messages.items + place;
    memmove(at + 1, at, (size_t)(added - at) * sizeof *at);
    *at = message;
    return true;
}

static enum role role_of(const json_object *message)
{
    const char *role = json_string(message, "role");
    if (text_equals(role, "system"))
        return ROLE_SYSTEM;
    return text_equals(role, "user") ? ROLE_USER : ROLE_ASSISTANT;
}

/* Puts a Modelfile's messages after the conversation's opening system messages, and its system text first if
 * there are none. Most models have neither. */
static bool add_preface(const sl_model *model, struct conversation *conversation, sl_error *error)
{
    json_object *system = json_member(model->catalog->modelfile, "system");
    json_object *messages = json_member(model->catalog->modelfile, "messages");
    size_t place = 0;
    while (place < conversation->messages.count && conversation->messages.items[place].role == ROLE_SYSTEM)
        place++;
    bool ok = place || !json_object_get_string_len(system) ||
              insert_message(conversation, place++, ROLE_SYSTEM, system, error);
    for (size_t i = 0; ok && i < json_length(messages); i++) {
        const json_object *message = json_object_array_get_idx(messages, i);
        ok = insert_message(conversation, place++, role_of(message), json_member(message, "content"), error);
    }
    return ok;
}

static bool render(struct task *task, const sl_model *model, sl_error *error)
{
    struct conversation *conversation = &task->conversation;
    struct generation *g = &task->generation;
    if (!conversation->messages.count)
        return FAIL(error, SL_ERROR_ARGUMENT, "there are no messages; give at least one");
    if (!task->is_prefaced && !add_preface(model, conversation, error))
        return false;
    task->is_prefaced = true;
    if (!chat_prompt(model->chat, conversation, &g->prompt, &g->parser, error))
        return false;
    bool continues = conversation->reply_prefix.count || conversation->reasoning_prefix.count;
    g->fresh_text = !continues && conversation->tool_choice != TOOLS_REQUIRED;
    g->terminator = chat_template_terminator(model->chat);
    return true;
}

static bool copy_token_ids(const json_object *ids, size_t vocab_size, struct tokens *out, sl_error *error)
{
    for (size_t i = 0; i < json_length(ids); i++) {
        const json_object *id = json_object_array_get_idx(ids, i);
        if (!json_object_is_type(id, json_type_int) || (uint64_t)json_object_get_int64(id) >= vocab_size)
            return FAIL(error, SL_ERROR_ARGUMENT,
                        "item %zu of prompt is no token of this model; give one string, or ids below %zu", i,
                        vocab_size);
        if (!ARRAY_PUSH(out, json_object_get_int(id), error))
            return false;
    }
    return true;
}

static bool make_prompt(struct task *task, const sl_session *session, sl_error *error)
{
    struct tokens *prompt = &task->generation.prompt;
    if (task->token_ids)
        return copy_token_ids(task->token_ids, session->engine->planner.layout->vocab_size, prompt, error);
    if (!task->raw)
        return render(task, session->model, error);
    unsigned bos = tokenizer_adds_bos(session->model->tokenizer) ? SL_TOKENIZE_BOS : 0;
    return api_tokenize(session->model, task->raw, task->raw_length, SL_TOKENIZE_CONTROL | bos, prompt,
                        error);
}

static bool keep_stop(struct task *task, const char *stop, sl_error *error)
{
    char *copy = string_format(error, "%s", stop ? stop : "");
    if (copy && ARRAY_PUSH(&task->stops, copy, error))
        return true;
    free(copy);
    return false;
}

/* A Modelfile's stops end every reply, and may spell control tokens. Its limit is for a request that has
 * none. */
static bool set_limits(struct task *task, const sl_model *model, sl_error *error)
{
    sl_request *params = &task->params;
    const json_object *shipped = json_member(model->catalog->modelfile, "params"),
                      *stops = json_member(shipped, "stop");
    bool ok = true;
    for (size_t i = 0; ok && i < params->stop_count; i++)
        ok = keep_stop(task, params->stop[i], error);
    for (size_t i = 0; ok && i < json_length(stops); i++) {
        json_object *stop = json_object_array_get_idx(stops, i);
        ok = !json_object_get_string_len(stop) || keep_stop(task, json_object_get_string(stop), error);
    }
    params->stop = (const char *const *)task->stops.items;
    params->stop_count = task->stops.count;
    int limit = json_object_get_int(json_member(shipped, "num_predict"));
    if (!params->max_tokens && limit > 0)
        params->max_tokens = (uint32_t)limit;
    return ok;
}

bool task_prepare(struct task *task, const sl_session *session, sl_error *error)
{
    task->generation.params = &task->params;
    task->generation.terminator = NO_TOKEN;
    if (!make_prompt(task, session, error))
        return false;
    conversation_drop_messages(&task->conversation);
    return set_limits(task, session->model, error);
}

uint64_t task_prepared_bytes(const struct task *task)
{
    return 2 * sizeof(sl_token) * task->generation.prompt.capacity;
}

void task_clear(struct task *task)
{
    for (size_t i = 0; i < task->stops.count; i++)
        free(task->stops.items[i]);
    free(task->stops.items);
    free(task->generation.prompt.items);
    free(task->generation.tokens.items);
    parser_free(&task->generation.parser);
    conversation_free(&task->conversation);
}
