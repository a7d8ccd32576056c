/* The person at the terminal: notices and progress bars on stderr, text on stdout, and Ctrl-C. */
#pragma once

#include "sluice.h"

struct console {
    sl_observer observer; /* for the library; draws the bars, and cancels after Ctrl-C */
    bool draws_bars, bar_visible;
    double drawn_at;
};

/* Call it once, first. From then on one Ctrl-C asks the work to stop, and a second one kills. */
void console_open(struct console *console);

/* After Ctrl-C this does not return: dying of the signal is what tells a shell loop to stop too. */
void console_close(struct console *console);

bool console_interrupted(void);

/* One line on stderr, after the program's name. */
__attribute__((format(printf, 2, 3))) void console_notice(struct console *console, const char *format, ...);

void console_clear_bar(struct console *console);

/* Sends what was printed to stdout. A reader that has gone, as `head` does, is SL_ERROR_CANCELLED. */
bool console_flush(sl_error *error);

/* A monotonic clock. */
double console_seconds(void);
