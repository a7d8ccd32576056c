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

static void add_message(const struct chat_message *message, struct task_memory *memory)
{
    memory->objects += MESSAGE_BYTES;
    memory->text +=
        TEXT_COPIES * (MARKUP_BYTES + message->name.count + message->text.count + message->reasoning.count);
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
        add_message(&conversation->messages.items[i], &memory);
    if (conversation->messages.count) {
        memory.objects += model->preface_messages * MESSAGE_BYTES;
        memory.text += TEXT_COPIES * (model->preface_messages * MARKUP_BYTES + model->preface_bytes);
    }
    return memory;
}

static bool render(struct task *task, const sl_model *model, sl_error *error)
{
    struct conversation *conversation = &task->conversation;
    struct generation *g = &task->generation;
    if (!conversation->messages.count)
        return FAIL(error, SL_ERROR_ARGUMENT, "there are no messages; give at least one");
    if (!task->is_prefaced && !api_add_preface(model, conversation, error))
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
    if (task->raw)
        return api_raw_prompt(session->model, task->raw, task->raw_length, prompt, error);
    return render(task, session->model, error);
}

static bool keep_stops(struct task *task, const char *const *stops, size_t count, sl_error *error)
{
    if (!ARRAY_RESERVE(&task->stops, count, error))
        return false;
    for (size_t i = 0; i < count; i++) {
        char *stop = strdup(stops[i] ? stops[i] : "");
        if (!stop)
            return FAIL_MEMORY(error);
        task->stops.items[task->stops.count++] = stop;
    }
    return true;
}

static bool set_limits(struct task *task, const sl_model *model, sl_error *error)
{
    sl_request *params = &task->params;
    if (!keep_stops(task, params->stop, params->stop_count, error) ||
        !keep_stops(task, model->stops, model->stop_count, error))
        return false;
    params->stop = (const char *const *)task->stops.items;
    params->stop_count = task->stops.count;
    if (!params->max_tokens)
        params->max_tokens = model->max_tokens;
    return true;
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
