/* Reading the user's messages: from a terminal, with libedit's editing and history, or else from a pipe. */
#pragma once

#include "cli/input.h"

struct editor;

struct editor *editor_open(const struct arguments *arguments, struct console *console, sl_error *error);
void editor_close(struct editor *editor);

bool editor_is_interactive(const struct editor *editor);

/* Reads one message. It has several lines if they were pasted, or ended with a backslash. At the end of the
 * input, out->items is NULL. Ctrl-C is SL_ERROR_CANCELLED. */
bool editor_read(struct editor *editor, struct string *out, sl_error *error);
