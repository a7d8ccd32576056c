#include "chat/template/normalize.h"

#include "chat/template/past_calls.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* The words of stand-in turns. Some templates refuse an empty one. */
#define STAND_IN_USER "Begin."
#define STAND_IN_ASSISTANT "OK."

struct fitting {
    const struct conversation *given;
    const struct template_caps *caps;
    enum rewrite_level level;
    struct conversation *out;
    sl_error *error;
    size_t calls; /* in the messages that are done */
};

static bool append(struct fitting *f, struct string *to, const struct string *text)
{
    return string_append(to, text->items, text->count, f->error);
}

static bool append_words(struct fitting *f, struct string *to, const char *words)
{
    return string_append(to, words, strlen(words), f->error);
}

static bool append_paragraph(struct fitting *f, struct string *to, const struct string *text)
{
    return append_words(f, to, to->count && text->count ? "\n\n" : "") && append(f, to, text);
}

/* gpt-oss's template takes a header in a message for the caller's mistake. */
static bool append_unquoted(struct fitting *f, struct string *to, const struct string *text)
{
    const char *header = f->level >= REWRITE_QUOTES ? f->caps->format->header_close : NULL;
    size_t at = 0;
    for (const char *found;
         header && (found = memmem(text->items + at, text->count - at, header, strlen(header)));) {
        size_t end = (size_t)(found - text->items) + 1;
        if (!string_append(to, text->items + at, end - at, f->error) || !append_words(f, to, " "))
            return false;
        at = end;
    }
    return string_append(to, text->items + at, text->count - at, f->error);
}

/* Adds a paragraph to an assistant's text or reasoning. */
static bool append_reply(struct fitting *f, struct string *to, struct text_ranges *literal,
                         const struct string *text)
{
    size_t start = to->count;
    return !text->count || (append_words(f, to, start ? "\n\n" : "") && append_unquoted(f, to, text) &&
                            markup_find_literal(&f->caps->shown_markup, to->items,
                                                (struct text_range){start, to->count}, literal, f->error));
}

static bool add_stand_in(struct fitting *f, enum role role, const char *words)
{
    struct message *message = conversation_add(f->out, role, f->error);
    return message && append_words(f, &message->text, words);
}

/* Templates that want roles to alternate start with the user's. Mistral's do not count calls and results. */
static bool keep_turns(struct fitting *f, enum role next)
{
    const struct message *last = conversation_last(f->out);
    if (!last || last->role == ROLE_SYSTEM)
        return next == ROLE_SYSTEM || next == ROLE_USER || add_stand_in(f, ROLE_USER, STAND_IN_USER);
    bool unanswered = last->role == ROLE_TOOL || last->calls.count;
    return next != ROLE_USER || !unanswered || add_stand_in(f, ROLE_ASSISTANT, STAND_IN_ASSISTANT);
}

static struct message *add_turn(struct fitting *f, enum role role)
{
    return f->level < REWRITE_TURNS || keep_turns(f, role) ? conversation_add(f->out, role, f->error) : NULL;
}

/* The message that the next words of this role go in. */
static struct message *turn_of(struct fitting *f, enum role role, bool joins)
{
    struct message *last = conversation_last(f->out);
    if (last && last->role == role && !last->calls.count && (joins || f->level >= REWRITE_MERGE))
        return last;
    return add_turn(f, role);
}

/* Merged messages have the first name among them. */
static bool say(struct fitting *f, enum role role, const struct string *text, const struct string *name)
{
    struct message *message = turn_of(f, role, false);
    return message && (message->name.count || append(f, &message->name, name)) &&
           (role == ROLE_ASSISTANT ? append_reply(f, &message->text, &message->literal_text, text)
                                   : append_paragraph(f, &message->text, text));
}

/* For a template with no place for tools. Most models have seen this form. */
static bool describe_tools(struct fitting *f, struct string *text)
{
    const json_object *tools = conversation_tools(f->given);
    struct json_writer writer = {.text = *text};
    json_print(&writer, "# Tools\n\nYou can call these functions:\n<tools>\n");
    for (size_t i = 0; i < json_length(tools); i++) {
        json_write_value(&writer, json_object_array_get_idx(tools, i));
        json_print(&writer, "\n");
    }
    json_print(&writer, "</tools>\n\nWrite each call like this, and then wait for its result:\n<tool_call>\n"
                        "{'name': 'function name', 'arguments': {'parameter': 'value'}}\n</tool_call>");
    *text = writer.text;
    return !writer.failed || FAIL_MEMORY(f->error);
}

static bool fit_opening(struct fitting *f, size_t count)
{
    struct string text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = append_paragraph(f, &text, &f->given->messages.items[i].text);
    if (ok && conversation_tools(f->given) && !f->caps->shows_tools)
        ok = append_words(f, &text, text.count ? "\n\n" : "") && describe_tools(f, &text);
    if (ok && (count || text.count))
        ok = say(f, f->level >= REWRITE_ALL_SYSTEM ? ROLE_USER : ROLE_SYSTEM, &text, &(struct string){0});
    free(text.items);
    return ok;
}

static bool copy_id(struct fitting *f, struct string *to, const struct string *id)
{
    static const char digits[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    size_t length = f->caps->format->id_length;
    if (!length || (id->count == length && strspn(id->items, digits) == length))
        return append(f, to, id);
    bool ok = true;
    for (uint64_t hash = XXH3_64bits(id->items, id->count); ok && to->count < length; hash /= strlen(digits))
        ok = string_append(to, &digits[hash % strlen(digits)], 1, f->error);
    return ok;
}

static bool number_id(struct fitting *f, struct string *to, const struct string *name, size_t number)
{
    char suffix[24];
    snprintf(suffix, sizeof suffix, ":%zu", number);
    return append_words(f, to, "functions.") && append(f, to, name) && append_words(f, to, suffix);
}

/* Gives the message one of the calls of `caller`. A result gets it without the arguments. */
static bool copy_call(struct fitting *f, struct message *to, const struct message *caller, size_t index)
{
    const struct call *call = &caller->calls.items[index];
    bool numbered = f->caps->format->numbers_ids && caller->role == ROLE_ASSISTANT;
    struct call *copy = message_add_call(to, f->error);
    return copy &&
           (numbered ? number_id(f, &copy->id, &call->name, f->calls + index)
                     : copy_id(f, &copy->id, &call->id)) &&
           append(f, &copy->name, &call->name) &&
           (to->role == ROLE_TOOL || append(f, &copy->arguments, &call->arguments));
}

static bool answers(const struct message *result, const struct call *call)
{
    const struct string *id = result->calls.count ? &result->calls.items->id : NULL;
    return id && id->count == call->id.count && (!id->count || !memcmp(id->items, call->id.items, id->count));
}

/* It answers the call of `caller` at that index. `caller` is NULL if the history has lost the call. */
static bool fit_result(struct fitting *f, const struct message *result, const struct message *caller,
                       size_t index, bool joins)
{
    if (f->caps->shows_results && (caller || (f->caps->shows_stray_results && f->level < REWRITE_MERGE))) {
        struct message *message = add_turn(f, ROLE_TOOL);
        caller = caller ? caller : result;
        return message && append(f, &message->text, &result->text) &&
               (!caller->calls.count || copy_call(f, message, caller, index));
    }
    struct message *message = turn_of(f, ROLE_USER, joins);
    return message && append_words(f, &message->text, message->text.count ? "\n" : "") &&
           append_words(f, &message->text, "<tool_response>\n") && append(f, &message->text, &result->text) &&
           append_words(f, &message->text, "\n</tool_response>");
}

/* A model that was not trained on results tends to repeat its call, unless it is told what to do. The hint
 * follows the results because, in the system turn, it makes the model answer before it has any. */
static bool hint_at_answer(struct fitting *f)
{
    return f->caps->shows_tools || f->caps->shows_results ||
           append_words(f, &conversation_last(f->out)->text, "\nIf that is enough, answer in plain words.");
}

/* The assistant's reasoning and text. */
static bool fit_words(struct fitting *f, struct message *to, const struct message *given,
                      enum preamble preamble)
{
    if (!append_reply(f, &to->reasoning, &to->literal_reasoning, &given->reasoning) ||
        (!to->name.count && !append(f, &to->name, &given->name)))
        return false;
    if (preamble == PREAMBLE_AS_REASONING)
        return append_reply(f, &to->reasoning, &to->literal_reasoning, &given->text);
    return preamble == PREAMBLE_APART || append_reply(f, &to->text, &to->literal_text, &given->text);
}

/* The assistant's message with some of its calls. Its words go with the first. */
static bool fit_calls(struct fitting *f, const struct message *given, size_t first, size_t count)
{
    enum preamble preamble = count && given->text.count && !first ? f->caps->preamble : PREAMBLE_WITH_CALLS;
    if (preamble == PREAMBLE_APART && !say(f, ROLE_ASSISTANT, &given->text, &given->name))
        return false;
    struct message *message =
        preamble == PREAMBLE_APART ? add_turn(f, ROLE_ASSISTANT) : turn_of(f, ROLE_ASSISTANT, false);
    bool ok = message && (first || fit_words(f, message, given, preamble));
    /* The history must use the form that the prompt describes. */
    const struct tool_format *format = f->caps->shows_tools ? f->caps->format : &tool_format_hermes;
    if (ok && count && !f->caps->shows_calls)
        return past_calls_write(format, given->calls.items + first, count, message, f->error);
    for (size_t i = first; ok && i < first + count; i++)
        ok = copy_call(f, message, given, i);
    return ok;
}

/* Most templates show no ids, so results must come in the order of their calls. */
static bool fit_assistant(struct fitting *f, const struct message *given, size_t result_count)
{
    const struct message *results = given + 1;
    bool singly = f->caps->shows_calls && f->caps->one_call && given->calls.count;
    bool *placed = allocate(result_count, sizeof *placed, f->error);
    bool ok = placed && (singly || fit_calls(f, given, 0, given->calls.count));
    for (size_t c = 0; ok && c < given->calls.count; c++) {
        const struct call *call = &given->calls.items[c];
        size_t r = 0;
        while (r < result_count && (placed[r] || !answers(&results[r], call)))
            r++;
        ok = !singly || fit_calls(f, given, c, 1);
        if (ok && r < result_count)
            ok = placed[r] = fit_result(f, &results[r], given, c, true);
    }
    for (size_t r = 0; ok && r < result_count; r++)
        ok = placed[r] || fit_result(f, &results[r], NULL, 0, true);
    f->calls += given->calls.count;
    free(placed);
    return ok && (!result_count || hint_at_answer(f));
}

static size_t run_of(const struct conversation *conversation, size_t first, enum role role)
{
    size_t end = first;
    while (end < conversation->messages.count && conversation->messages.items[end].role == role)
        end++;
    return end - first;
}

/* Qwen's templates do not take a user's message in the form of a tool's result for a question. */
static bool has_question(const struct conversation *conversation)
{
    static const char result[] = "<tool_response>";
    for (size_t i = 0; i < conversation->messages.count; i++) {
        const struct message *message = &conversation->messages.items[i];
        const char *text = message->text.count ? message->text.items : "";
        if (message->role == ROLE_USER &&
            strncmp(text + strspn(text, " \t\r\n"), result, strlen(result)) != 0)
            return true;
    }
    return false;
}

static bool fill_empty_answers(struct fitting *f)
{
    for (size_t i = 0; i < f->out->messages.count; i++) {
        struct message *message = &f->out->messages.items[i];
        if (message->role == ROLE_ASSISTANT && !message->text.count && !message->calls.count &&
            !append_words(f, &message->text, STAND_IN_ASSISTANT))
            return false;
    }
    return true;
}

static bool fit_messages(struct fitting *f)
{
    bool late_system = f->caps->keeps_late_system && f->level < REWRITE_LATE_SYSTEM;
    size_t opening = run_of(f->given, 0, ROLE_SYSTEM);
    bool ok = fit_opening(f, opening);
    if (ok && f->caps->needs_user && !has_question(f->given) && !has_question(f->out))
        ok = add_stand_in(f, ROLE_USER, STAND_IN_USER);
    for (size_t i = opening; ok && i < f->given->messages.count; i++) {
        const struct message *message = &f->given->messages.items[i];
        if (message->role == ROLE_ASSISTANT) {
            size_t results = run_of(f->given, i + 1, ROLE_TOOL);
            ok = fit_assistant(f, message, results);
            i += results;
        } else if (message->role == ROLE_TOOL) {
            ok = fit_result(f, message, NULL, 0, false);
        } else if (message->role == ROLE_USER || message->text.count) {
            ok = say(f, late_system ? message->role : ROLE_USER, &message->text, &message->name);
        }
    }
    return ok && (f->level < REWRITE_TURNS || fill_empty_answers(f));
}

/* Of two that are as near, the higher. */
static enum effort nearest_effort(unsigned known, enum effort wanted)
{
    for (unsigned distance = 0; wanted && distance < EFFORTS; distance++) {
        if (known >> (wanted + distance) & 1)
            return wanted + distance;
        if (distance < wanted && known >> (wanted - distance) & 1)
            return wanted - distance;
    }
    return EFFORT_DEFAULT;
}

bool normalize_messages(const struct conversation *given, const struct template_caps *caps,
                        enum rewrite_level level, struct conversation *out, sl_error *error)
{
    out->tools = caps->shows_tools ? json_object_get(conversation_tools(given)) : NULL;
    if (!out->tools && caps->needs_tool_list && !(out->tools = json_object_new_array()))
        return FAIL_MEMORY(error);
    out->variables = json_object_get(given->variables);
    out->no_generation_prompt = given->no_generation_prompt;
    out->thinking = given->thinking;
    if (given->effort && !given->thinking)
        out->thinking = given->effort == EFFORT_NONE ? THINKING_OFF : THINKING_ON;
    /* A model that cannot stop thinking can think least. */
    out->effort = nearest_effort(caps->efforts, out->thinking == THINKING_OFF ? EFFORT_NONE : given->effort);
    return fit_messages(&(struct fitting){given, caps, level, out, error, 0});
}
