#include "chat/reply/markdown.h"

#include <ctype.h>

enum { FENCE_LENGTH = 3, BLOCK_INDENT = 4 };

static bool is_fence(struct markdown_delimiter delimiter)
{
    return delimiter.length >= FENCE_LENGTH;
}

/* Markdown wants a closing fence on a line of its own. Models also put one at the end of a line, and a mark
 * right after one. A fence that names a language opens an inner block. */
static bool run_closes(const struct markdown_state *md, char next)
{
    if (md->run.character != md->open.character)
        return false;
    if (!is_fence(md->open))
        return md->run.length == md->open.length;
    return md->run.length >= md->open.length &&
           (!md->past_first_line || next == '\n' || (md->run.starts_line && !isalnum((unsigned char)next)));
}

static void end_run(struct markdown_state *md, char next)
{
    if (!md->run.length || next == md->run.character)
        return;
    bool opens = !md->open.length && (md->run.character == '`' || (is_fence(md->run) && md->run.starts_line));
    if (opens || run_closes(md, next)) {
        md->open = opens ? md->run : (struct markdown_delimiter){0};
        md->past_first_line = md->holds_mark = false;
    }
    md->run.length = 0;
}

/* A code span ends with its line, so that one lone backtick does not invert all that follow. */
static void end_line(struct markdown_state *md)
{
    if (!is_fence(md->open) && !md->holds_mark && !md->open.starts_line)
        md->open = (struct markdown_delimiter){0};
    md->past_first_line = true;
    md->line_has_text = false;
    md->indent = 0;
}

void markdown_add(struct markdown_state *md, char character)
{
    end_run(md, character);
    if (md->run.length) /* the character continues the run */
        md->run.length++;
    else if (character == '`' || character == '~')
        md->run = (struct markdown_delimiter){character, 1, !md->line_has_text};
    if (character == '\n')
        end_line(md);
    else if (character == ' ' || character == '\t' || character == '>')
        md->indent += character == ' ' ? 1 : BLOCK_INDENT;
    else
        md->line_has_text = true;
}

enum in_code markdown_in_code(const struct markdown_state *md, char next)
{
    struct markdown_state after = *md;
    end_run(&after, next);
    if (!after.open.length)
        return after.run.length ? IN_CODE_YES : IN_CODE_NO;
    /* A model that quotes a call often ends its turn there, as after a real call, with the code unclosed. */
    bool just_opened = !md->open.length, fenced = is_fence(after.open) && after.open.starts_line;
    return just_opened || fenced || after.holds_mark ? IN_CODE_YES : IN_CODE_IF_CLOSED;
}

bool markdown_in_indent(const struct markdown_state *md)
{
    return !md->line_has_text && md->indent >= BLOCK_INDENT;
}
