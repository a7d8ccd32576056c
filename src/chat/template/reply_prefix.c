#include "chat/template/reply_prefix.h"

#include "base/arith.h"

#include <string.h>

struct opening {
    const struct tool_format *format;
    struct jinja_output *prompt;
    struct parser *parser;
    sl_error *error;
};

/* Where the prompt would end without its last white space and this mark of the template's; or 0 if it does
 * not end with them. */
static size_t before_mark(const struct jinja_output *prompt, const char *mark)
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

/* Reads off the prompt whether it has opened reasoning, or closed it. */
static void start_parser(struct opening *o)
{
    const struct thinking_marks *known[] = {tool_format_hermes.thinking, o->format->thinking};
    o->parser->thinking = o->format->thinking;
    for (size_t i = o->format->header_close != NULL; i < COUNT_OF(known); i++) {
        bool opened = before_mark(o->prompt, known[i]->open),
             closed = before_mark(o->prompt, known[i]->close);
        if (!opened && !closed)
            continue;
        o->parser->thinking = known[i];
        o->parser->state = opened ? PARSE_REASONING : PARSE_START;
        o->parser->reasoned = closed;
        o->parser->after_markup = true;
    }
}

static bool write_mark(struct opening *o, const char *mark)
{
    return !mark || string_append(&o->prompt->text, mark, strlen(mark), o->error);
}

static bool write_literal(struct opening *o, struct text_span words)
{
    size_t start = o->prompt->text.count;
    return words.start == words.end ||
           (ARRAY_PUSH(&o->prompt->literal, ((struct text_range){start, start + span_length(words)}),
                       o->error) &&
            string_append(&o->prompt->text, words.start, span_length(words), o->error));
}

/* The parser reads the prompt from `start` on as if the model had written it. */
static bool dictate(struct opening *o, size_t start)
{
    const struct string *text = &o->prompt->text;
    o->parser->dictated = text->count - start;
    return string_append(&o->parser->input, text->items + start, text->count - start, o->error);
}

/* A template that switches thinking off has written an empty thought, or only its close. That goes. */
static bool open_reasoning(struct opening *o)
{
    const struct thinking_marks *thinking = o->parser->thinking;
    if (o->parser->state == PARSE_REASONING)
        return true;
    const char *const marks[] = {thinking->close, thinking->open};
    for (size_t i = 0, end; i < COUNT_OF(marks) && (end = before_mark(o->prompt, marks[i])); i++)
        o->prompt->text.count = end;
    o->parser->state = PARSE_REASONING;
    o->parser->after_markup = true;
    return write_mark(o, thinking->before);
}

static bool close_reasoning(struct opening *o)
{
    if (o->parser->state != PARSE_REASONING)
        return true;
    o->parser->state = PARSE_START;
    o->parser->reasoned = true;
    return write_mark(o, o->parser->thinking->after);
}

static bool force_call(struct opening *o, const struct conversation *conversation)
{
    const struct tool_format *format = o->format;
    struct parser *parser = o->parser;
    const char *name = conversation->chosen_tool.count ? conversation->chosen_tool.items : NULL;
    if (!parser->tools || (name && !tools_find(parser->tools, name)))
        return FAIL(o->error, SL_ERROR_ARGUMENT,
                    "tool_choice asks for a tool that is not in tools; offer it there");
    parser->one_call |= name != NULL;
    if (json_length(parser->tools) == 1)
        name = json_string(tool_at(parser->tools, 0), "name");
    size_t start = o->prompt->text.count;
    bool ok = name ? write_mark(o, format->before_name) &&
                         write_literal(o, (struct text_span){name, name + strlen(name)}) &&
                         write_mark(o, format->after_name)
                   : write_mark(o, format->before_choice ? format->before_choice : format->before_name);
    return ok && dictate(o, start);
}

/* Words that spell marks of reasoning say for themselves where it is open. */
static bool continue_words(struct opening *o, struct text_span words)
{
    const struct thinking_marks *thinking = o->parser->thinking;
    bool reasons = o->parser->state == PARSE_REASONING;
    struct scanner s = {words.start, words.end, .whole = true};
    bool headed = scan_sees(&s, "<|") || scan_sees(&s, " to=");
    scan_space(&s);
    if (reasons && scan_accept(&s, thinking->open)) {
        o->prompt->text.count = before_mark(o->prompt, thinking->open);
        o->parser->state = PARSE_START;
        words.start = s.at - strlen(thinking->open);
    } else if (!memmem(words.start, span_length(words), thinking->close, strlen(thinking->close)) &&
               !close_reasoning(o)) {
        return false;
    }
    size_t start = o->prompt->text.count;
    o->parser->continues = true;
    return (headed || o->parser->state == PARSE_REASONING || write_mark(o, o->format->answer_header)) &&
           write_literal(o, words) && dictate(o, start);
}

static bool continue_reasoning(struct opening *o, struct text_span reasoning)
{
    if (!open_reasoning(o) || !write_literal(o, reasoning))
        return false;
    o->parser->continues = true;
    return dictate(o, o->prompt->text.count - span_length(reasoning));
}

/* Words that a forced call follows. */
static bool write_message(struct opening *o, struct text_span words)
{
    return write_mark(o, o->format->answer_header) && write_literal(o, words) &&
           write_mark(o, o->format->header_close ? o->format->thinking->after : "\n");
}

bool reply_prefix_apply(const struct tool_format *format, const struct conversation *conversation,
                        struct jinja_output *prompt, struct parser *parser, sl_error *error)
{
    struct opening o = {format, prompt, parser, error};
    const struct string *reasoning = &conversation->opening_reasoning, *words = &conversation->opening;
    bool forced = conversation->tool_choice == TOOLS_REQUIRED;
    parser->format = format;
    parser->tools = conversation_tools(conversation);
    start_parser(&o);
    if (!forced && !words->count)
        return !reasoning->count || continue_reasoning(&o, string_span(reasoning));
    if (reasoning->count &&
        !(open_reasoning(&o) && write_literal(&o, string_span(reasoning)) && close_reasoning(&o)))
        return false;
    if (!forced)
        return continue_words(&o, string_span(words));
    return close_reasoning(&o) && (!words->count || write_message(&o, string_span(words))) &&
           force_call(&o, conversation);
}
