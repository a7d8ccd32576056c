#include "chat/template/reply_prefix.h"

#include "base/arith.h"
#include "chat/span.h"

struct prefix_writer {
    const struct tool_format *format;
    const struct mark_set *allowed; /* the control tokens that the client's text may spell */
    struct jinja_output *prompt;
    struct parser *parser;
    sl_error *error;
};

/* The offset of this mark, if the template ended the prompt with it and any white space; or else 0. */
static size_t find_last_mark(const struct jinja_output *prompt, const char *mark)
{
    size_t end = prompt->text.count;
    while (end && (prompt->text.items[end - 1] == '\n' || prompt->text.items[end - 1] == ' '))
        end--;
    if (!text_ends_with(prompt->text.items, end, mark))
        return 0;
    end -= strlen(mark);
    bool literal = prompt->literal.count && prompt->literal.items[prompt->literal.count - 1].end > end;
    return literal ? 0 : end;
}

/* Tells the parser if the template ended the prompt by opening or closing reasoning with these marks. */
static void detect_reasoning(struct prefix_writer *w, const struct thinking_marks *thinking)
{
    bool opened = find_last_mark(w->prompt, thinking->open), closed = find_last_mark(w->prompt, thinking->close);
    if (!opened && !closed)
        return;
    w->parser->thinking = thinking;
    w->parser->state = opened ? PARSE_REASONING : PARSE_START;
    w->parser->reasoning_closed = closed;
    w->parser->after_mark = true;
}

static bool write_mark(struct prefix_writer *w, const char *mark)
{
    return !mark || string_append(&w->prompt->text, mark, strlen(mark), w->error);
}

static bool write_text(struct prefix_writer *w, struct text_span text)
{
    struct string *prompt = &w->prompt->text;
    struct text_range range = {prompt->count, prompt->count + span_length(text)};
    return string_append(prompt, text.start, span_length(text), w->error) &&
           mark_set_find_literal(w->allowed, prompt->items, range, &w->prompt->literal, w->error);
}

/* Gives the parser the prompt from `start` on, to read as if the model had written it. */
static bool feed_parser(struct prefix_writer *w, size_t start)
{
    const struct string *text = &w->prompt->text;
    w->parser->prefix_length = text->count - start;
    return string_append(&w->parser->input, text->items + start, text->count - start, w->error);
}

/* A template that switches thinking off writes an empty thought, or only its close. This removes that. */
static bool open_reasoning(struct prefix_writer *w)
{
    const struct thinking_marks *thinking = w->parser->thinking;
    if (w->parser->state == PARSE_REASONING)
        return true;
    const char *const marks[] = {thinking->close, thinking->open};
    for (size_t i = 0; i < COUNT_OF(marks) && find_last_mark(w->prompt, marks[i]); i++)
        w->prompt->text.count = find_last_mark(w->prompt, marks[i]);
    w->parser->state = PARSE_REASONING;
    w->parser->after_mark = true;
    return write_mark(w, thinking->before);
}

static bool close_reasoning(struct prefix_writer *w)
{
    if (w->parser->state != PARSE_REASONING)
        return true;
    w->parser->state = PARSE_START;
    w->parser->reasoning_closed = true;
    return write_mark(w, w->parser->thinking->after);
}

/* Writes any text of the client's as a finished message, and then the start of a call. */
static bool force_call(struct prefix_writer *w, const struct string *text, const struct string *chosen_tool)
{
    const struct tool_format *format = w->format;
    struct parser *parser = w->parser;
    const char *name = chosen_tool->count ? chosen_tool->items : NULL;
    if (!parser->tools || (name && !tools_find(parser->tools, name)))
        return FAIL(w->error, SL_ERROR_ARGUMENT,
                    "tool_choice asks for a tool that is not in tools; offer it there");
    parser->one_call |= name != NULL;
    if (json_length(parser->tools) == 1)
        name = json_string(tools_at(parser->tools, 0), "name");

    if (text->count && !(write_mark(w, format->answer_header) && write_text(w, string_span(text)) &&
                         write_mark(w, format->header_close ? format->thinking->after : "\n")))
        return false;
    size_t start = w->prompt->text.count;
    bool ok = write_mark(w, !name && format->before_any_name ? format->before_any_name : format->before_name);
    if (ok && name)
        ok = write_text(w, span_of(name)) && write_mark(w, format->after_name);
    return ok && feed_parser(w, start);
}

/* Reasoning that the template opened is closed before the text, unless the text opens or closes it itself. */
static bool continue_text(struct prefix_writer *w, struct text_span text)
{
    const struct thinking_marks *thinking = w->parser->thinking;
    bool has_header = span_starts_with(text, "<|") || span_starts_with(text, " to=");
    struct text_span trimmed = {text.start + strspn(text.start, " \t\r\n"), text.end};
    if (w->parser->state == PARSE_REASONING && span_starts_with(trimmed, thinking->open)) {
        w->prompt->text.count = find_last_mark(w->prompt, thinking->open);
        w->parser->state = PARSE_START;
        text = trimmed;
    } else if (!span_find(text, thinking->close) && !close_reasoning(w)) {
        return false;
    }
    size_t start = w->prompt->text.count;
    return (has_header || w->parser->state == PARSE_REASONING || write_mark(w, w->format->answer_header)) &&
           write_text(w, text) && feed_parser(w, start);
}

/* A prefix is the assistant's text, so it may spell the marks that earlier turns may. If it starts with a
 * mark, the client is writing the model's own format, and may spell the hidden marks too. */
static const struct mark_set *allowed_marks(const struct template_caps *caps, const struct string *text)
{
    return mark_set_match(&caps->all_marks, text->items, text->count) ? &caps->all_marks : &caps->visible_marks;
}

bool reply_prefix_apply(const struct template_caps *caps, const struct conversation *conversation,
                        struct jinja_output *prompt, struct parser *parser, sl_error *error)
{
    static const struct mark_set no_marks;
    const struct string *reasoning = &conversation->opening_reasoning, *text = &conversation->opening;
    bool forced = conversation->tool_choice == TOOLS_REQUIRED;
    struct prefix_writer w = {.format = caps->format, .prompt = prompt, .parser = parser, .error = error};
    w.allowed = forced ? &no_marks : allowed_marks(caps, text);
    parser->format = caps->format;
    parser->tools = conversation_tools(conversation);
    parser->thinking = caps->format->thinking;
    parser->hides_prefix = !forced && (text->count || reasoning->count);
    if (!caps->format->header_close)
        detect_reasoning(&w, tool_format_hermes.thinking);
    detect_reasoning(&w, caps->format->thinking);

    if (reasoning->count) {
        if (!open_reasoning(&w) || !write_text(&w, string_span(reasoning)))
            return false;
        if (!forced && !text->count)
            return feed_parser(&w, prompt->text.count - reasoning->count);
        if (!close_reasoning(&w))
            return false;
    }
    if (forced)
        return close_reasoning(&w) && force_call(&w, text, &conversation->chosen_tool);
    return !text->count || continue_text(&w, string_span(text));
}
