#include "chat/opening.h"

#include <string.h>

static bool opens_reasoning(const struct jinja_output *prompt, const char *marker)
{
    size_t end = prompt->text.count;
    while (end && prompt->text.items[end - 1] == '\n')
        end--;
    bool literal = prompt->literal.count && prompt->literal.items[prompt->literal.count - 1].end >= end;
    return marker && !literal && text_ends_with(prompt->text.items, end, marker);
}

/* Words that are put in the model's mouth are part of both the prompt and the reply. */
static bool dictate(struct jinja_output *prompt, struct parser *parser, const char *words, sl_error *error)
{
    parser->dictated += strlen(words);
    return string_append(&prompt->text, words, strlen(words), error) &&
           parser_add(parser, words, strlen(words), error);
}

static bool force_call(const struct conversation *conversation, struct jinja_output *prompt,
                       struct parser *parser, sl_error *error)
{
    const struct syntax *syntax = parser->syntax;
    const char *name = conversation->chosen_tool.count ? conversation->chosen_tool.items : NULL;
    if (!parser->tools || (name && !tools_find(parser->tools, name)))
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "tool_choice asks for a tool that is not in tools; offer it there");
    parser->one_call |= name != NULL;
    if (json_length(parser->tools) == 1)
        name = json_string(json_member(json_object_array_get_idx(parser->tools, 0), "function"), "name");
    if (!dictate(prompt, parser, syntax->before_name, error))
        return false;
    size_t start = prompt->text.count;
    return !name ||
           (ARRAY_PUSH(&prompt->literal, ((struct text_range){start, start + strlen(name)}), error) &&
            dictate(prompt, parser, name, error) && dictate(prompt, parser, syntax->after_name, error));
}

bool opening_apply(const struct syntax *syntax, const struct conversation *conversation,
                   struct jinja_output *prompt, struct parser *parser, sl_error *error)
{
    parser->syntax = syntax;
    parser->tools = conversation_tools(conversation);
    parser->state = opens_reasoning(prompt, syntax->think_open) ? PARSE_REASONING : PARSE_START;
    const struct string *opening = &conversation->opening;
    bool forced = conversation->tool_choice == TOOLS_REQUIRED;
    if ((forced || opening->count) && parser->state == PARSE_REASONING &&
        !(dictate(prompt, parser, syntax->think_close, error) && dictate(prompt, parser, "\n\n", error)))
        return false;
    if (forced || !opening->count)
        return !forced || force_call(conversation, prompt, parser, error);
    parser->state = PARSE_TEXT;
    parser->at = parser->input.count;
    parser->after_markup = false;
    const char *header = syntax->header_close ? "<|channel|>final<|message|>" : "";
    return string_append(&prompt->text, header, strlen(header), error) &&
           string_append(&prompt->text, opening->items, opening->count, error);
}
