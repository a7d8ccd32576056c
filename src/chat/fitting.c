#include "chat/fitting.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct fitting {
    const struct conversation *given;
    const struct habits *habits;
    enum bending bending;
    struct conversation *out;
    sl_error *error;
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

/* The message that the next words of this role go in. */
static struct message *turn_of(struct fitting *f, enum role role, bool joins)
{
    struct message *last = conversation_last(f->out);
    if (last && last->role == role && !last->calls.count && (joins || f->bending >= BEND_MERGE))
        return last;
    return conversation_add(f->out, role, f->error);
}

static bool say(struct fitting *f, enum role role, const struct string *text, bool joins)
{
    struct message *message = turn_of(f, role, joins);
    return message && append_paragraph(f, &message->text, text);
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
    if (ok && conversation_tools(f->given) && !f->habits->shows_tools)
        ok = append_words(f, &text, text.count ? "\n\n" : "") && describe_tools(f, &text);
    if (ok && (count || text.count))
        ok = say(f, f->bending >= BEND_ALL_SYSTEM ? ROLE_USER : ROLE_SYSTEM, &text, false);
    free(text.items);
    return ok;
}

static bool copy_id(struct fitting *f, struct string *to, const struct string *id)
{
    static const char digits[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    size_t length = f->habits->syntax->id_length;
    if (!length || (id->count == length && strspn(id->items, digits) == length))
        return append(f, to, id);
    bool ok = true;
    for (uint64_t hash = XXH3_64bits(id->items, id->count); ok && to->count < length; hash /= strlen(digits))
        ok = string_append(to, &digits[hash % strlen(digits)], 1, f->error);
    return ok;
}

static bool copy_call(struct fitting *f, struct message *to, const struct call *call,
                      const struct string *arguments)
{
    struct call *copy = message_add_call(to, f->error);
    return copy && copy_id(f, &copy->id, &call->id) && append(f, &copy->name, &call->name) &&
           append(f, &copy->arguments, arguments);
}

static bool answers(const struct message *result, const struct call *call)
{
    const struct string *id = result->calls.count ? &result->calls.items->id : NULL;
    return id && id->count == call->id.count && (!id->count || !memcmp(id->items, call->id.items, id->count));
}

/* `call` is NULL if the history has lost it. */
static bool fit_result(struct fitting *f, const struct message *result, const struct call *call, bool joins)
{
    if (f->habits->shows_results && (call || f->bending < BEND_MERGE)) {
        struct message *message = conversation_add(f->out, ROLE_TOOL, f->error);
        call = call ? call : result->calls.items;
        return message && append(f, &message->text, &result->text) &&
               (!call || copy_call(f, message, call, &(struct string){0}));
    }
    struct message *message = turn_of(f, ROLE_USER, joins);
    return message && append_words(f, &message->text, message->text.count ? "\n" : "") &&
           append_words(f, &message->text, "<tool_response>\n") && append(f, &message->text, &result->text) &&
           append_words(f, &message->text, "\n</tool_response>");
}

static bool write_calls(struct fitting *f, struct string *text, const struct call *calls, size_t count)
{
    struct json_writer writer = {.text = *text};
    const struct syntax *syntax = f->habits->syntax;
    (syntax->write ? syntax : &syntax_hermes)->write(&writer, calls, count);
    *text = writer.text;
    return !writer.failed || FAIL_MEMORY(f->error);
}

/* The assistant's message with some of its calls. Its words go with the first. */
static bool fit_calls(struct fitting *f, const struct message *given, size_t first, size_t count)
{
    enum preamble preamble = count && given->text.count && !first ? f->habits->preamble : PREAMBLE_WITH_CALLS;
    if (preamble == PREAMBLE_APART && !say(f, ROLE_ASSISTANT, &given->text, false))
        return false;
    struct message *message = preamble == PREAMBLE_APART ? conversation_add(f->out, ROLE_ASSISTANT, f->error)
                                                         : turn_of(f, ROLE_ASSISTANT, false);
    bool ok = message && (first || append_paragraph(f, &message->reasoning, &given->reasoning));
    if (ok && !first && preamble != PREAMBLE_APART)
        ok = append_paragraph(f, preamble == PREAMBLE_AS_REASONING ? &message->reasoning : &message->text,
                              &given->text);
    if (ok && count && !f->habits->shows_calls)
        return write_calls(f, &message->text, given->calls.items + first, count);
    for (size_t i = first; ok && i < first + count; i++)
        ok = copy_call(f, message, &given->calls.items[i], &given->calls.items[i].arguments);
    return ok;
}

/* Most templates show no ids, so results must come in the order of their calls. */
static bool fit_assistant(struct fitting *f, const struct message *given, size_t result_count)
{
    const struct message *results = given + 1;
    bool singly = f->habits->shows_calls && f->habits->one_call && given->calls.count;
    bool *placed = allocate(result_count, sizeof *placed, f->error);
    bool ok = placed && (singly || fit_calls(f, given, 0, given->calls.count));
    for (size_t c = 0; ok && c < given->calls.count; c++) {
        const struct call *call = &given->calls.items[c];
        size_t r = 0;
        while (r < result_count && (placed[r] || !answers(&results[r], call)))
            r++;
        ok = !singly || fit_calls(f, given, c, 1);
        if (ok && r < result_count)
            ok = placed[r] = fit_result(f, &results[r], call, true);
    }
    for (size_t r = 0; ok && r < result_count; r++)
        ok = placed[r] || fit_result(f, &results[r], NULL, true);
    free(placed);
    return ok;
}

static size_t run_of(const struct conversation *conversation, size_t first, enum role role)
{
    size_t end = first;
    while (end < conversation->messages.count && conversation->messages.items[end].role == role)
        end++;
    return end - first;
}

static bool fit_messages(struct fitting *f)
{
    bool late_system = f->habits->keeps_late_system && f->bending < BEND_LATE_SYSTEM;
    size_t opening = run_of(f->given, 0, ROLE_SYSTEM);
    bool ok = fit_opening(f, opening);
    for (size_t i = opening; ok && i < f->given->messages.count; i++) {
        const struct message *message = &f->given->messages.items[i];
        if (message->role == ROLE_ASSISTANT) {
            size_t results = run_of(f->given, i + 1, ROLE_TOOL);
            ok = fit_assistant(f, message, results);
            i += results;
        } else if (message->role == ROLE_TOOL) {
            ok = fit_result(f, message, NULL, false);
        } else if (message->role == ROLE_USER || message->text.count) {
            ok = say(f, late_system ? message->role : ROLE_USER, &message->text, false);
        }
    }
    return ok;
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

bool chat_fit(const struct conversation *given, const struct habits *habits, enum bending bending,
              struct conversation *out, sl_error *error)
{
    out->tools = habits->shows_tools ? json_object_get(conversation_tools(given)) : NULL;
    out->thinking = given->thinking;
    if (given->effort && !given->thinking)
        out->thinking = given->effort == EFFORT_NONE ? THINKING_OFF : THINKING_ON;
    /* A model that cannot stop thinking can think least. */
    out->effort =
        nearest_effort(habits->efforts, out->thinking == THINKING_OFF ? EFFORT_NONE : given->effort);
    return fit_messages(&(struct fitting){given, habits, bending, out, error});
}
