/* The person at the terminal: notices and progress bars on stderr, text on stdout, and Ctrl-C. */
#pragma once

#include "sluice.h"

struct console {
    sl_observer observer; /* for the library; draws the bars, and cancels after Ctrl-C */
    bool draws_bars, bar_visible;
    double drawn_at;
    /* For the time left: the latest progress, and where and when it was first seen to move. */
    sl_progress latest;
    uint64_t first_done;
    double first_at;
};

/* Call it once, first. From then on one Ctrl-C asks the work to stop, and a second one kills. */
void console_open(struct console *console);

/* After Ctrl-C this does not return: dying of the signal is what tells a shell loop to stop too. */
void console_close(struct console *console);

bool console_interrupted(void);

/* Forgets a Ctrl-C, for a command that goes on after it. From then on none kills. */
void console_carry_on(void);

/* Escape sequences for a stream, which are empty unless it is a terminal and NO_COLOR is unset or empty. */
struct styles {
    const char *bold, *dim, *plain;
};
struct styles console_styles(int fd);

/* One line on stderr, after the program's name. */
__attribute__((format(printf, 2, 3))) void console_notice(struct console *console, const char *format, ...);

/* Whether a bar that was drawn now would be seen. */
bool console_bar_is_due(const struct console *console);
void console_draw_bar(struct console *console, const char *verb, double fraction, const char *detail);
void console_clear_bar(struct console *console);

/* Sends what was printed to stdout. A reader that has gone, as `head` does, is SL_ERROR_CANCELLED. */
bool console_flush(sl_error *error);

/* Such as ", 12 min left". It is empty unless the number is finite. */
struct time_left {
    char text[48];
};
struct time_left console_time_left(double seconds);

/* A monotonic clock. */
double console_seconds(void);
