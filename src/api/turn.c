/* The public calls on a session: opening it, queueing turns, and waiting for their replies. */
#include "api/turn.h"

#include "engine/engine.h"

#include <stdlib.h>

/* The reply */

static bool deliver(struct turn *turn, enum part_kind kind, const char *text, size_t length)
{
    const sl_request *params = &turn->task.params;
    bool is_reasoning = kind == PART_REASONING;
    bool (*callback)(void *, const char *, size_t) =
        is_reasoning ? turn->given.on_reasoning : params->on_text;
    return string_append(is_reasoning ? &turn->reasoning : &turn->text, text, length, &turn->output_error) &&
           (!callback || turn->session->closing || callback(params->context, text, length));
}

static void keep_call(struct turn *turn, const struct reply_part *part)
{
    json_print(&turn->calls, turn->calls.text.count ? "," : "[");
    json_print(&turn->calls, "{'name':%.*s,'arguments':", JSON_TEXT(part->name));
    json_raw(&turn->calls, part->text.items, part->text.count);
    json_print(&turn->calls, "}");
}

/* Hands the caller what is new in the parser, and returns whether it wants more. */
static bool on_output(void *context)
{
    struct turn *turn = context;
    const struct reply_parser *parser = &turn->task.generation.parser;
    bool wanted = true;
    for (; turn->part < parser->parts.count; turn->part++, turn->part_seen = 0) {
        const struct reply_part *part = &parser->parts.items[turn->part];
        size_t seen = turn->part_seen;
        turn->part_seen = part->text.count;
        if (part->kind != PART_CALL && part->text.count > seen)
            wanted &= deliver(turn, part->kind, part->text.items + seen, part->text.count - seen);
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
    const sl_error *error = g->failed ? &g->error : NULL;
    on_output(turn);
    if (turn->calls.text.count)
        json_print(&turn->calls, "]");
    if (turn->calls.failed)
        error_set(&turn->output_error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
    turn->reply = (sl_reply){.context = turn->task.params.context,
                             .error = turn->output_error.status ? &turn->output_error : error,
                             .result = &g->result,
                             .text = turn->text.count ? turn->text.items : "",
                             .reasoning = turn->reasoning.count ? turn->reasoning.items : "",
                             .text_length = turn->text.count,
                             .reasoning_length = turn->reasoning.count,
                             .tool_calls = turn->calls.text.items,
                             .seed = turn->task.params.seed};
    turn->done = true;
}

/* Queueing */

struct turn *turn_create(sl_session *session, const sl_turn *given, sl_error *error)
{
    struct turn *turn = allocate(1, sizeof *turn, error);
    if (!turn)
        return NULL;
    *turn = (struct turn){.session = session, .given = given ? *given : (sl_turn){0}};
    struct task *task = &turn->task;
    task->params = turn->given.request ? *turn->given.request : (sl_request)SL_REQUEST_INIT;
    task->generation = (struct generation){
        .context = turn, .on_progress = on_progress, .on_output = on_output, .on_done = on_done};
    task->conversation.thinking = task->params.no_thinking ? THINKING_OFF : THINKING_DEFAULT;
    const char *effort = turn->given.reasoning_effort;
    if (!effort || effort_parse(effort, &task->conversation.effort, error))
        return turn;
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
    session_release(session, held);
}

static bool prepare(struct turn *turn, sl_error *error)
{
    sl_session *session = turn->session;
    struct task_memory estimate = task_estimate(&turn->task, session->model);
    uint64_t bytes = sizeof *turn + estimate.objects + estimate.text;
    if (!session_hold(session, bytes, error))
        return FAIL(error, SL_ERROR_BUDGET,
                    "the prompt takes %s to tokenize, and the budget of %s has no room for that; shorten the "
                    "prompt or raise the budget",
                    size_text(bytes).text, size_text(sl_session_budget(session)).text);
    bool ok = task_prepare(&turn->task, session, error);
    if (ok)
        turn->held = MIN(bytes, sizeof *turn + task_prepared_bytes(&turn->task));
    session_release(session, bytes - turn->held);
    return ok;
}

bool turn_queue(struct turn *turn, sl_error *error)
{
    sl_session *session = turn->session;
    if (!prepare(turn, error) || !session_admit(session, &turn->task)) {
        if (turn->task.generation.failed)
            *error = turn->task.generation.error;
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

static struct chat_message *add_message(struct turn *turn, enum role role, const char *text, size_t length,
                                        sl_error *error)
{
    struct chat_message *message = conversation_add(&turn->task.conversation, role, error);
    return message && string_append(&message->text, text, length, error) ? message : NULL;
}

static bool add_history_message(struct turn *turn, size_t index, sl_error *error)
{
    static const enum role roles[] = {
        [SL_ROLE_SYSTEM] = ROLE_SYSTEM, [SL_ROLE_USER] = ROLE_USER, [SL_ROLE_ASSISTANT] = ROLE_ASSISTANT};
    sl_message given = turn->given.history[index];
    if ((size_t)given.role >= COUNT_OF(roles) || !given.text)
        return FAIL(error, SL_ERROR_ARGUMENT, "message %zu lacks a role or a text; give it both", index);
    struct chat_message *message =
        add_message(turn, roles[given.role], given.text, strlen(given.text), error);
    return message && (!given.reasoning || string_append_text(&message->reasoning, given.reasoning, error));
}

static bool read_conversation(struct turn *turn, sl_error *error)
{
    struct task *task = &turn->task;
    const sl_request *params = &task->params;
    size_t past = turn->given.history ? turn->given.history_count : 0;
    if (params->raw) {
        task->raw = params->prompt ? params->prompt : "";
        task->raw_length = params->prompt ? params->prompt_length : 0;
        return (!params->system && !past) ||
               FAIL(error, SL_ERROR_ARGUMENT,
                    "a raw prompt has no system turn, nor any other; put their text in the prompt");
    }
    bool ok =
        !params->system || add_message(turn, ROLE_SYSTEM, params->system, strlen(params->system), error);
    for (size_t i = 0; ok && i < past; i++)
        ok = add_history_message(turn, i, error);
    return ok &&
           (!params->prompt || add_message(turn, ROLE_USER, params->prompt, params->prompt_length, error));
}

/* The public calls */

enum {
    DEFAULT_BATCH = 32,
    /* Set aside from the start, so that a short turn which the plan admits is sure to fit. */
    ALLOWANCE = 2 * MIB,
    CACHE_BYTES = PREFIX_CACHE_BYTES - PREFIX_DISK_BYTES, /* a library's session keeps no prefixes on disk */
};

/* Starts the watcher of a session, which may be NULL, or else frees it. */
static sl_session *with_watcher(sl_session *session, sl_error *error)
{
    if (!session)
        return NULL;
    session->allowance = ALLOWANCE;
    if (session_watch(session, error))
        return session;
    session_free(session);
    return NULL;
}

/* With one turn at a time, what the budget allows for the program covers the allowance. */
sl_engine *sl_engine_open(const sl_model *model, const sl_engine_options *options, sl_error *error)
{
    return with_watcher(session_create(model, options, 0, error), error);
}

sl_session *sl_session_open(const sl_model *model, const sl_engine_options *engine,
                            const sl_session_options *options, sl_error *error)
{
    sl_session_options given = options ? *options : (sl_session_options){0};
    struct session_settings settings = {.max_batch = given.max_batch ? given.max_batch : DEFAULT_BATCH,
                                        .prefix_cache = !given.no_prefix_cache};
    if (settings.max_batch > SESSION_BATCH_LIMIT) {
        error_set(error, SL_ERROR_ARGUMENT, "a batch of %u is too large; give at most %d", settings.max_batch,
                  SESSION_BATCH_LIMIT);
        return NULL;
    }
    sl_session *session =
        session_create(model, engine, ALLOWANCE + (settings.prefix_cache ? CACHE_BYTES : 0), error);
    if (session && session_start(session, settings, error))
        return with_watcher(session, error);
    session_free(session);
    return NULL;
}

static void free_returned_turn(sl_session *session)
{
    turn_free(session->returned);
    session->returned = NULL;
}

void sl_session_close(sl_session *session)
{
    if (!session)
        return;
    session->closing = true;
    while (sl_session_next(session)) {
    }
    free_returned_turn(session);
    session_free(session);
}

void sl_engine_close(sl_engine *engine)
{
    sl_session_close(engine);
}

uint64_t sl_session_budget(const sl_session *session)
{
    return session->engine->planner.budget;
}

bool sl_session_reserve(sl_session *session, uint64_t bytes, sl_error *error)
{
    if (bytes < session->reserved)
        session_release(session, session->reserved - bytes);
    else if (!session_hold(session, bytes - session->reserved, error))
        return false;
    session->reserved = bytes;
    return true;
}

static struct turn *submit(sl_session *session, const sl_turn *given, sl_error *error)
{
    struct turn *turn = turn_create(session, given, error);
    if (turn && read_conversation(turn, error))
        return turn_queue(turn, error) ? turn : NULL;
    turn_free(turn);
    return NULL;
}

bool sl_session_submit(sl_session *session, const sl_turn *turn, sl_error *error)
{
    return submit(session, turn, error) != NULL;
}

/* Steps until the wanted turn is done, or for NULL any turn. There must be such a turn. */
static const sl_reply *wait_for(sl_session *session, const struct turn *wanted)
{
    free_returned_turn(session);
    for (;; session_step(session, false))
        for (struct turn **link = &session->turns; *link; link = &(*link)->next) {
            struct turn *turn = *link;
            if (turn->done && (!wanted || turn == wanted)) {
                *link = turn->next;
                session->returned = turn;
                return &turn->reply;
            }
        }
}

const sl_reply *sl_session_next(sl_session *session)
{
    return session->turns ? wait_for(session, NULL) : NULL;
}

const sl_reply *sl_chat(sl_session *session, const sl_turn *turn, sl_error *error)
{
    const struct turn *queued = submit(session, turn, error);
    const sl_reply *reply = queued ? wait_for(session, queued) : NULL;
    if (!reply || !reply->error)
        return reply;
    *error = *reply->error;
    return NULL;
}

const sl_result *sl_generate(sl_engine *engine, const sl_request *request, sl_error *error)
{
    sl_request params = request ? *request : (sl_request)SL_REQUEST_INIT;
    if (!params.prompt) {
        params.prompt = "";
        params.prompt_length = 0;
    }
    const sl_reply *reply = sl_chat(engine, &(sl_turn){.request = &params}, error);
    return reply ? reply->result : NULL;
}
