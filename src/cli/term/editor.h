/* Lines from the person at a terminal, with editing and history, or else from a pipe. */
#pragma once

#include "cli/args/command.h"
#include "cli/input.h"

struct editor;

struct editor *editor_open(const struct arguments *arguments, struct console *console, sl_error *error);
void editor_close(struct editor *editor);

bool editor_is_interactive(const struct editor *editor);

/* One message, which a paste or a backslash at the end of a line makes several lines long. At the end of the
 * input, out->bytes is NULL. Ctrl-C is SL_ERROR_CANCELLED. */
bool editor_read(struct editor *editor, struct input *out, sl_error *error);
