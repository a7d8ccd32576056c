#include "api/prompt.h"
#include "api/session.h"

#include "api/sized.h"
#include "base/observer.h"

#include <stdlib.h>
#include <string.h>

struct task *task_create(sl_session *session, const sl_turn *turn, sl_error *error)
{
    struct task *task = allocate(1, sizeof *task, error);
    if (!task)
        return NULL;
    *task = (struct task){.session = session, .turn = SL_TURN_INIT, .request = SL_REQUEST_INIT};
    struct conversation *conversation = &task->conversation;
    if (api_adopt(&task->turn, turn, "sl_turn", error) &&
        api_adopt(&task->request, task->turn.request, "sl_request", error) &&
        (!task->turn.reasoning_effort ||
         effort_parse(task->turn.reasoning_effort, &conversation->effort, error))) {
        conversation->thinking = task->request.no_thinking ? THINKING_OFF : THINKING_DEFAULT;
        return task;
    }
    free(task);
    return NULL;
}

void task_free(struct task *task)
{
    if (!task)
        return;
    for (size_t i = 0; i < task->stops.count; i++)
        free(task->stops.items[i]);
    free(task->stops.items);
    free(task->generation.prompt.items);
    free(task->generation.tokens.items);
    free(task->text.items);
    free(task->reasoning.items);
    free(task->calls.text.items);
    parser_free(&task->parser);
    conversation_free(&task->conversation);
    free(task);
}

/* The conversation */

/* The caller's messages may be shorter than ours, so their own size is the stride. */
static bool recall(struct task *task, size_t index, sl_error *error)
{
    static const enum role roles[] = {
        [SL_ROLE_SYSTEM] = ROLE_SYSTEM, [SL_ROLE_USER] = ROLE_USER, [SL_ROLE_ASSISTANT] = ROLE_ASSISTANT};
    const sl_message *history = task->turn.history;
    sl_message given = SL_MESSAGE_INIT;
    if (!api_adopt(&given, (const char *)history + index * history->size, "sl_message", error))
        return false;
    if ((size_t)given.role >= COUNT_OF(roles) || !given.text)
        return FAIL(error, SL_ERROR_ARGUMENT, "message %zu lacks a role or a text; give it both", index);
    struct message *message =
        prompt_say(&task->conversation, roles[given.role], given.text, strlen(given.text), error);
    return message && (!given.reasoning ||
                       string_append(&message->reasoning, given.reasoning, strlen(given.reasoning), error));
}

bool task_read_turn(struct task *task, sl_error *error)
{
    const sl_request *request = &task->request;
    size_t past = task->turn.history ? task->turn.history_count : 0;
    if (request->raw) {
        task->raw = request->prompt ? request->prompt : "";
        task->raw_length = request->prompt ? request->prompt_length : 0;
        return (!request->system && !past) ||
               FAIL(error, SL_ERROR_ARGUMENT, "a raw prompt has no turns; put their text in the prompt");
    }
    bool ok = !request->system ||
              prompt_say(&task->conversation, ROLE_SYSTEM, request->system, strlen(request->system), error);
    for (size_t i = 0; ok && i < past; i++)
        ok = recall(task, i, error);
    return ok && (!request->prompt ||
                  prompt_say(&task->conversation, ROLE_USER, request->prompt, request->prompt_length, error));
}

/* The reply */

static bool pass_on(struct task *task, enum part_kind kind, const char *text, size_t length)
{
    bool reasons = kind == PART_REASONING;
    bool (*callback)(void *, const char *, size_t) =
        reasons ? task->turn.on_reasoning : task->request.on_text;
    return string_append(reasons ? &task->reasoning : &task->text, text, length, &task->trouble) &&
           (!callback || task->session->closing || callback(task->request.context, text, length));
}

static void keep_call(struct task *task, const struct part *part)
{
    json_print(&task->calls, task->calls.text.count ? "," : "[");
    json_print(&task->calls, "{'name':%.*s,'arguments':", JSON_TEXT(part->name));
    json_raw(&task->calls, part->text.items, part->text.count);
    json_print(&task->calls, "}");
}

/* Hands on what is new in the parser, and says whether the caller wants more. */
static bool pass_on_news(struct task *task)
{
    bool wanted = true;
    for (; task->part < task->parser.parts.count; task->part++, task->part_seen = 0) {
        const struct part *part = &task->parser.parts.items[task->part];
        size_t seen = task->part_seen;
        task->part_seen = part->text.count;
        if (part->kind != PART_CALL && part->text.count > seen)
            wanted &= pass_on(task, part->kind, part->text.items + seen, part->text.count - seen);
        if (part->kind == PART_CALL && part->state == PART_DONE)
            keep_call(task, part);
        if (part->state == PART_OPEN)
            break;
    }
    return wanted;
}

static bool on_text(void *context, const char *text, size_t length)
{
    struct task *task = context;
    return parser_add(&task->parser, text, length, &task->trouble) && pass_on_news(task) &&
           !task->parser.satisfied;
}

static bool on_logits(void *context, const float *logits, size_t count)
{
    const struct task *task = context;
    return task->request.on_logits(task->request.context, logits, count);
}

static bool on_pass(void *context, const sl_pass *pass)
{
    const struct task *task = context;
    return task->request.on_pass(task->request.context, pass);
}

static bool on_progress(void *context, const sl_progress *progress)
{
    const struct task *task = context;
    if (task->session->closing)
        return false;
    return task->turn.on_progress
               ? task->turn.on_progress(task->request.context, progress)
               : observer_progress(&task->session->handle->observer, *progress, &(sl_error){0});
}

static void on_done(void *context)
{
    struct task *task = context;
    struct generation *g = &task->generation;
    if (task->parser.satisfied)
        g->result.finish = SL_FINISH_END_OF_TEXT;
    if (parser_finish(&task->parser, g->result.finish != SL_FINISH_END_OF_TEXT, &task->trouble))
        pass_on_news(task);
    if (task->calls.text.count)
        json_print(&task->calls, "]");
    if (task->calls.failed)
        error_set(&task->trouble, SL_ERROR_MEMORY, OUT_OF_MEMORY);
    task->reply = (sl_reply){.context = task->request.context,
                             .error = task->trouble.status ? &task->trouble
                                      : g->failed          ? &g->error
                                                           : NULL,
                             .result = &g->result,
                             .text = task->text.count ? task->text.items : "",
                             .reasoning = task->reasoning.count ? task->reasoning.items : "",
                             .text_length = task->text.count,
                             .reasoning_length = task->reasoning.count,
                             .tool_calls = task->calls.text.items,
                             .seed = task->request.seed};
    task->done = true;
}

/* The prompt */

static bool relay(struct task *task, sl_error *error)
{
    const sl_request *request = &task->request;
    if (!ARRAY_RESERVE(&task->stops, request->stop_count, error))
        return false;
    for (size_t i = 0; i < request->stop_count; i++)
        if (!(task->stops.items[task->stops.count++] = strdup(request->stop[i] ? request->stop[i] : "")))
            return FAIL_MEMORY(error);
    task->relayed = *request;
    task->relayed.stop = (const char *const *)task->stops.items;
    task->relayed.context = task;
    task->relayed.on_text = on_text;
    task->relayed.on_logits = request->on_logits ? on_logits : NULL;
    task->relayed.on_pass = request->on_pass ? on_pass : NULL;
    task->observer = (sl_observer){sizeof task->observer, task, .progress = on_progress};
    task->generation =
        (struct generation){&task->relayed, &task->observer, .terminator = NO_TOKEN, .on_done = on_done};
    return true;
}

bool task_prepare(struct task *task, sl_error *error)
{
    const sl_model *model = task->session->handle->model;
    struct generation *g = &task->generation;
    bool ok = relay(task, error) &&
              (task->raw ? api_raw_prompt(model, task->raw, task->raw_length, &g->prompt, error)
                         : prompt_render(model, &task->conversation, &task->parser, g, error));
    conversation_drop_messages(&task->conversation);
    return ok;
}
