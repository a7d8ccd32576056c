/* The terminal: notices and progress bars on stderr, replies on stdout, and Ctrl-C.
 *
 * File names and model output may hold any bytes, including escape sequences. Print them through these calls,
 * so that they cannot control the terminal. */
#pragma once

#include "sluice.h"

#include <stdio.h>

struct console {
    sl_observer observer; /* for the library; draws the bars, and cancels after Ctrl-C */
    bool draws_bars, bar_visible;
    double drawn_at;
    /* For the time left: the latest progress, and the count and time at which its stage was first seen. */
    sl_progress latest;
    uint64_t first_done;
    double first_at;
};

/* Call it once, first. From then on one Ctrl-C asks the work to stop, and a second one kills. */
void console_open(struct console *console);

/* After Ctrl-C this does not return: it re-raises SIGINT, so that a shell loop stops too. */
void console_close(struct console *console);

bool console_interrupted(void);

/* Forgets a Ctrl-C, for a command that continues after it. From then on Ctrl-C never kills. */
void console_clear_interrupt(void);

/* Escape sequences for a stream, which are empty unless it is a terminal and NO_COLOR is unset or empty. */
struct styles {
    const char *bold, *dim, *plain;
};
struct styles console_styles(int fd);

/* Prints one line on stderr, after the program's name. */
__attribute__((format(printf, 2, 3))) void console_notice(struct console *console, const char *format, ...);

/* Prints text padded to `width` columns. Control characters and invalid UTF-8 become question marks. */
void console_print_padded(FILE *stream, const char *text, size_t width);
size_t console_text_width(const char *text);

/* Writes exact bytes to a file or pipe. A terminal gets no control characters except newlines and tabs. */
void console_write(FILE *stream, const char *text, size_t length);

/* Flushes stdout. A reader that has gone, as `head` does, is SL_ERROR_CANCELLED. */
bool console_flush(sl_error *error);

/* Whether bars are shown, and it is time to redraw. */
bool console_bar_is_due(const struct console *console);
void console_draw_bar(struct console *console, const char *verb, double fraction, const char *detail);
void console_clear_bar(struct console *console);

/* Such as ", 12 min left". It is empty unless the number is finite. */
struct phrase console_time_left(double seconds);

/* Shows one reply as it streams: the answer on stdout, and the reasoning on stderr, dimmed or else marked. */
struct reply_view {
    struct console *console;
    bool hides_answer; /* stdout carries something else */
    bool in_reasoning, line_is_open, has_answer;
    sl_error write_error; /* why output has stopped, if it has */
};

/* Callbacks for a request, whose context is the view. */
bool reply_view_reasoning(void *context, const char *text, size_t length);
bool reply_view_text(void *context, const char *text, size_t length);

void reply_view_end(struct reply_view *view);
