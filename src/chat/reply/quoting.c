#include "chat/reply/quoting.h"

#include <ctype.h>

enum { FENCE_LENGTH = 3, BLOCK_INDENT = 4 };

static bool is_fence(struct delimiter delimiter)
{
    return delimiter.length >= FENCE_LENGTH;
}

/* Markdown wants a closing fence on a line of its own. Models also put one at the end of a line, and markup
 * right after one. A fence that names a language opens an inner block. */
static bool run_closes(const struct quoting *q, char next)
{
    if (q->run.character != q->open.character)
        return false;
    if (!is_fence(q->open))
        return q->run.length == q->open.length;
    return q->run.length >= q->open.length &&
           (!q->past_first_line || next == '\n' || (q->run.starts_line && !isalnum((unsigned char)next)));
}

static void end_run(struct quoting *q, char next)
{
    if (!q->run.length || next == q->run.character)
        return;
    bool opens = !q->open.length && (q->run.character == '`' || (is_fence(q->run) && q->run.starts_line));
    if (opens || run_closes(q, next)) {
        q->open = opens ? q->run : (struct delimiter){0};
        q->past_first_line = q->holds_markup = false;
    }
    q->run.length = 0;
}

/* A code span ends with its line, so that one stray backtick does not invert all that follow. */
static void end_line(struct quoting *q)
{
    if (!is_fence(q->open) && !q->holds_markup && !q->open.starts_line)
        q->open = (struct delimiter){0};
    q->past_first_line = true;
    q->line_has_words = false;
    q->indent = 0;
}

void quoting_add(struct quoting *q, char character)
{
    end_run(q, character);
    if ((character == '`' || character == '~') && !q->run.length++)
        q->run = (struct delimiter){character, 1, !q->line_has_words};
    if (character == '\n')
        end_line(q);
    else if (character == ' ' || character == '\t' || character == '>')
        q->indent += character == ' ' ? 1 : BLOCK_INDENT;
    else
        q->line_has_words = true;
}

enum quoted quoting_in_code(const struct quoting *quoting, char next)
{
    struct quoting q = *quoting;
    end_run(&q, next);
    if (!q.open.length)
        return q.run.length ? QUOTED_YES : QUOTED_NO;
    /* A model that shows a call often ends its turn there, as after a real one, and never closes the code. */
    bool just_opened = !quoting->open.length;
    return just_opened || q.holds_markup || (is_fence(q.open) && q.open.starts_line) ? QUOTED_YES
                                                                                     : QUOTED_IF_CLOSED;
}

bool quoting_in_indent(const struct quoting *quoting)
{
    return !quoting->line_has_words && quoting->indent >= BLOCK_INDENT;
}
