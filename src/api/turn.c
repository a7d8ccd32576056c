#include "api/turn.h"

#include "api/sized.h"
#include "base/observer.h"

#include <stdlib.h>
#include <string.h>

/* The reply */

static bool pass_on(struct turn *turn, enum part_kind kind, const char *text, size_t length)
{
    const sl_request *request = &turn->task.params;
    bool reasons = kind == PART_REASONING;
    bool (*callback)(void *, const char *, size_t) = reasons ? turn->given.on_reasoning : request->on_text;
    return string_append(reasons ? &turn->reasoning : &turn->text, text, length, &turn->trouble) &&
           (!callback || turn->session->closing || callback(request->context, text, length));
}

static void keep_call(struct turn *turn, const struct part *part)
{
    json_print(&turn->calls, turn->calls.text.count ? "," : "[");
    json_print(&turn->calls, "{'name':%.*s,'arguments':", JSON_TEXT(part->name));
    json_raw(&turn->calls, part->text.items, part->text.count);
    json_print(&turn->calls, "}");
}

/* Hands on what is new in the parser, and says whether the caller wants more. */
static bool on_output(void *context)
{
    struct turn *turn = context;
    const struct parser *parser = &turn->task.generation.parser;
    bool wanted = true;
    for (; turn->part < parser->parts.count; turn->part++, turn->part_seen = 0) {
        const struct part *part = &parser->parts.items[turn->part];
        size_t seen = turn->part_seen;
        turn->part_seen = part->text.count;
        if (part->kind != PART_CALL && part->text.count > seen)
            wanted &= pass_on(turn, part->kind, part->text.items + seen, part->text.count - seen);
        if (part->kind == PART_CALL && part->state == PART_DONE)
            keep_call(turn, part);
        if (part->state == PART_OPEN)
            break;
    }
    return wanted;
}

static bool on_progress(void *context, const sl_progress *progress)
{
    const struct turn *turn = context;
    if (turn->session->closing)
        return false;
    return turn->given.on_progress ? turn->given.on_progress(turn->task.params.context, progress)
                                   : observer_progress(&turn->session->observer, *progress, &(sl_error){0});
}

static void on_done(void *context)
{
    struct turn *turn = context;
    const struct generation *g = &turn->task.generation;
    on_output(turn);
    if (turn->calls.text.count)
        json_print(&turn->calls, "]");
    if (turn->calls.failed)
        error_set(&turn->trouble, SL_ERROR_MEMORY, OUT_OF_MEMORY);
    turn->reply = (sl_reply){.context = turn->task.params.context,
                             .error = turn->trouble.status ? &turn->trouble
                                      : g->failed          ? &g->error
                                                           : NULL,
                             .result = &g->result,
                             .text = turn->text.count ? turn->text.items : "",
                             .reasoning = turn->reasoning.count ? turn->reasoning.items : "",
                             .text_length = turn->text.count,
                             .reasoning_length = turn->reasoning.count,
                             .tool_calls = turn->calls.text.items,
                             .seed = turn->task.params.seed};
    turn->done = true;
}

/* Its life */

struct turn *turn_create(sl_session *session, const sl_turn *given, sl_error *error)
{
    struct turn *turn = allocate(1, sizeof *turn, error);
    if (!turn)
        return NULL;
    *turn = (struct turn){
        .session = session,
        .given = SL_TURN_INIT,
        .task = {.params = SL_REQUEST_INIT,
                 .generation = {.observer = &turn->observer,
                                .context = turn,
                                .on_output = on_output,
                                .on_done = on_done}},
        .observer = {sizeof turn->observer, turn, .progress = on_progress},
    };
    struct task *task = &turn->task;
    if (api_adopt(&turn->given, given, "sl_turn", error) &&
        api_adopt(&task->params, turn->given.request, "sl_request", error) &&
        (!turn->given.reasoning_effort ||
         effort_parse(turn->given.reasoning_effort, &task->conversation.effort, error))) {
        task->conversation.thinking = task->params.no_thinking ? THINKING_OFF : THINKING_DEFAULT;
        return turn;
    }
    free(turn);
    return NULL;
}

void turn_free(struct turn *turn)
{
    if (!turn)
        return;
    sl_session *session = turn->session;
    uint64_t held = turn->held;
    task_clear(&turn->task);
    free(turn->text.items);
    free(turn->reasoning.items);
    free(turn->calls.text.items);
    free(turn);
    session_let_go(session, held);
}

static bool prepare(struct turn *turn, sl_error *error)
{
    sl_session *session = turn->session;
    struct task_work estimate = task_estimate(&turn->task, session->model);
    uint64_t work = sizeof *turn + estimate.variables + estimate.text;
    if (!session_hold(session, work, error))
        return FAIL(error, SL_ERROR_BUDGET,
                    "the prompt takes %s to tokenize, and the budget of %s has no room for that; shorten the "
                    "prompt or raise the budget",
                    size_text(work).text, size_text(session->planner.budget).text);
    bool ok = task_prepare(&turn->task, session->model, error);
    turn->held = MIN(work, sizeof *turn + task_prompt_bytes(&turn->task));
    session_let_go(session, work - turn->held);
    return ok;
}

bool turn_queue(struct turn *turn, sl_error *error)
{
    sl_session *session = turn->session;
    if (!prepare(turn, error) || !session_admit(session, &turn->task.generation, error)) {
        turn_free(turn);
        return false;
    }
    struct turn **link = &session->turns;
    while (*link)
        link = &(*link)->next;
    *link = turn;
    return true;
}

/* The conversation */

static struct message *say(struct turn *turn, enum role role, const char *text, size_t length,
                           sl_error *error)
{
    struct message *message = conversation_add(&turn->task.conversation, role, error);
    return message && string_append(&message->text, text, length, error) ? message : NULL;
}

/* The caller's messages may be shorter than ours, so their own size is the stride. */
static bool kv_stream_attend(struct turn *turn, size_t index, sl_error *error)
{
    static const enum role roles[] = {
        [SL_ROLE_SYSTEM] = ROLE_SYSTEM, [SL_ROLE_USER] = ROLE_USER, [SL_ROLE_ASSISTANT] = ROLE_ASSISTANT};
    const sl_message *history = turn->given.history;
    sl_message given = SL_MESSAGE_INIT;
    if (!api_adopt(&given, (const char *)history + index * history->size, "sl_message", error))
        return false;
    if ((size_t)given.role >= COUNT_OF(roles) || !given.text)
        return FAIL(error, SL_ERROR_ARGUMENT, "message %zu lacks a role or a text; give it both", index);
    struct message *message = say(turn, roles[given.role], given.text, strlen(given.text), error);
    return message && (!given.reasoning ||
                       string_append(&message->reasoning, given.reasoning, strlen(given.reasoning), error));
}

bool turn_read_conversation(struct turn *turn, sl_error *error)
{
    struct task *task = &turn->task;
    const sl_request *request = &task->params;
    size_t past = turn->given.history ? turn->given.history_count : 0;
    if (request->raw) {
        task->raw = request->prompt ? request->prompt : "";
        task->raw_length = request->prompt ? request->prompt_length : 0;
        return (!request->system && !past) ||
               FAIL(error, SL_ERROR_ARGUMENT,
                    "a raw prompt has no system turn, nor any other; put their text in the prompt");
    }
    bool ok = !request->system || say(turn, ROLE_SYSTEM, request->system, strlen(request->system), error);
    for (size_t i = 0; ok && i < past; i++)
        ok = kv_stream_attend(turn, i, error);
    return ok && (!request->prompt || say(turn, ROLE_USER, request->prompt, request->prompt_length, error));
}
