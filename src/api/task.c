#include "api/task.h"

#include "api/modelfile.h"
#include "base/json/size.h"
#include "base/json/write.h"

#include <stdlib.h>
#include <string.h>

enum {
    PROMPT_WORK = 40,  /* for each byte of text, the most that rendering and tokenizing it hold at once */
    MARKUP_BYTES = 40, /* of text, that a template puts around a message or a call */
    /* Among the template's variables, apart from their text. */
    MESSAGE_BYTES = 1600,
    CALL_BYTES = 3000,
};

static void add_message_work(const struct message *message, struct task_work *work)
{
    work->variables += MESSAGE_BYTES;
    work->text +=
        PROMPT_WORK * (MARKUP_BYTES + message->name.count + message->text.count + message->reasoning.count);
    for (size_t i = 0; i < message->calls.count; i++) {
        const struct call *call = &message->calls.items[i];
        work->variables += CALL_BYTES + json_tree_bytes(&call->arguments);
        work->text +=
            PROMPT_WORK * (MARKUP_BYTES + call->id.count + call->name.count + call->arguments.count);
    }
}

struct task_work task_estimate(const struct task *task, const sl_model *model)
{
    const struct conversation *conversation = &task->conversation;
    struct json_writer json = {0};
    if (conversation->tools)
        json_write_value(&json, conversation->tools);
    if (conversation->variables)
        json_write_value(&json, conversation->variables);
    size_t opening = conversation->opening.count + conversation->opening_reasoning.count;
    struct task_work work = {.text = PROMPT_WORK * (json.text.count + opening + task->raw_length)};
    free(json.text.items);
    for (size_t i = 0; i < conversation->messages.count; i++)
        add_message_work(&conversation->messages.items[i], &work);
    if (conversation->messages.count) {
        work.variables += model->preface_messages * MESSAGE_BYTES;
        work.text += PROMPT_WORK * (model->preface_messages * MARKUP_BYTES + model->preface_bytes);
    }
    return work;
}

static bool render(struct task *task, const sl_model *model, sl_error *error)
{
    struct conversation *conversation = &task->conversation;
    struct generation *g = &task->generation;
    if (!conversation->messages.count)
        return FAIL(error, SL_ERROR_ARGUMENT, "there are no messages; give at least one");
    if (!task->is_prefaced && !modelfile_preface(model, conversation, error))
        return false;
    task->is_prefaced = true;
    if (!chat_prompt(model->chat, conversation, &g->prompt, &g->parser, error))
        return false;
    bool continues = conversation->opening.count || conversation->opening_reasoning.count;
    g->fresh_text = !continues && conversation->tool_choice != TOOLS_REQUIRED;
    g->terminator = chat_template_terminator(model->chat);
    return true;
}

static bool make_prompt(struct task *task, const sl_model *model, sl_error *error)
{
    task->generation.terminator = NO_TOKEN;
    if (task->is_tokenized)
        return true;
    if (task->raw)
        return api_raw_prompt(model, task->raw, task->raw_length, &task->generation.prompt, error);
    return render(task, model, error);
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
    sl_request *request = &task->params;
    if (!keep_stops(task, request->stop, request->stop_count, error) ||
        !keep_stops(task, model->stops, model->stop_count, error))
        return false;
    request->stop = (const char *const *)task->stops.items;
    request->stop_count = task->stops.count;
    request->max_tokens = request->max_tokens ? request->max_tokens : model->max_tokens;
    return true;
}

bool task_prepare(struct task *task, const sl_model *model, sl_error *error)
{
    task->generation.params = &task->params;
    if (!make_prompt(task, model, error))
        return false;
    conversation_drop_messages(&task->conversation);
    return set_limits(task, model, error);
}

uint64_t task_prompt_bytes(const struct task *task)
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
