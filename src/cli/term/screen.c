#include "cli/term/screen.h"

#include "cli/term/sanitize.h"

#include <unistd.h>

static void show(struct screen *screen, FILE *stream, const char *text, size_t length)
{
    foreign_write(stream, text, length);
    screen->line_is_open = length ? text[length - 1] != '\n' : screen->line_is_open;
}

static void close_line(struct screen *screen)
{
    if (screen->line_is_open)
        show(screen, screen->reasons ? stderr : stdout, "\n", 1);
    console_flush(&screen->stopped);
}

static void turn_to(struct screen *screen, bool reasons)
{
    console_clear_bar(screen->console);
    if (screen->reasons == reasons)
        return;
    close_line(screen);
    if (!*console_styles(STDERR_FILENO).dim)
        fputs(reasons ? "[thinking]\n" : "[done thinking]\n", stderr);
    else if (!reasons)
        fputc('\n', stderr);
    screen->reasons = reasons;
}

/* Each piece ends its own style, so that no death leaves the terminal dim. */
bool screen_reasoning(void *context, const char *text, size_t length)
{
    struct styles styles = console_styles(STDERR_FILENO);
    turn_to(context, true);
    fputs(styles.dim, stderr);
    show(context, stderr, text, length);
    fputs(styles.plain, stderr);
    return !console_interrupted();
}

bool screen_text(void *context, const char *text, size_t length)
{
    struct screen *screen = context;
    turn_to(screen, false);
    screen->has_answer |= length > 0;
    if (!screen->hides_answer)
        show(screen, stdout, text, length);
    return console_flush(&screen->stopped) && !console_interrupted();
}

void screen_end(struct screen *screen)
{
    /* The terminal has echoed ^C. */
    screen->line_is_open |= console_interrupted() && !screen->console->bar_visible && isatty(STDOUT_FILENO);
    console_clear_bar(screen->console);
    close_line(screen);
}
