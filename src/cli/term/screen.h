/* Shows a reply as it comes: the answer on stdout, and the reasoning on stderr, dimmed or else marked. */
#pragma once

#include "cli/term/console.h"

/* Fill in the first two members for each reply. */
struct screen {
    struct console *console;
    bool hides_answer; /* stdout has something else */
    bool reasons, line_is_open, has_answer;
    sl_error stopped; /* why stdout takes no more */
};

/* Callbacks, whose context is the screen. */
bool screen_reasoning(void *context, const char *text, size_t length);
bool screen_text(void *context, const char *text, size_t length);

void screen_end(struct screen *screen);
