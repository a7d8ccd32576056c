/* Reading the user's messages: from a terminal, with libedit's editing and history, or else from a pipe. */
#pragma once

#include "base/file.h"
#include "cli/input.h"

#include <histedit.h>

/* A zeroed struct is closed. An open one must not move. */
struct editor {
    struct console *console;
    const struct arguments *arguments;
    EditLine *line; /* NULL unless there is a terminal */
    History *history;
    struct path_text history_path; /* empty if no history is kept */
    bool continues;                /* the last line ended with a backslash */
};

/* Call editor_close even after a failure. */
bool editor_open(struct editor *editor, const struct arguments *arguments, struct console *console,
                 sl_error *error);
void editor_close(struct editor *editor);

/* Reads one message. It has several lines if they were pasted, or ended with a backslash. At the end of the
 * input, out->items is NULL. Ctrl-C is SL_ERROR_CANCELLED. */
bool editor_read(struct editor *editor, struct string *out, sl_error *error);
