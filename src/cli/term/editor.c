#include "cli/term/editor.h"

#include "cli/output.h"

#include <histedit.h>
#include <langinfo.h>
#include <limits.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

/* The budget's allowance for the program covers a history of this size. */
enum { HISTORY_LINES = 500, HISTORY_LINE_BYTES = 2048 };

/* With the first, a terminal marks what is pasted, so that its newlines do not send it. */
#define MARK_PASTES "\033[?2004h"
#define UNMARK_PASTES "\033[?2004l"
#define PASTE_START L"\033[200~"
#define PASTE_END L"\033[201~"

struct editor {
    struct console *console;
    const struct arguments *arguments;
    EditLine *line; /* NULL unless there is a terminal */
    History *history;
    char history_path[PATH_MAX]; /* empty for none */
    bool continues;
};

static char *show_prompt(EditLine *line)
{
    struct editor *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor->continues ? "... " : ">>> ";
}

/* Terminals paste \r for a newline. */
static unsigned char take_paste(EditLine *line, wint_t key)
{
    (void)key;
    size_t matched = 0;
    for (wchar_t c; PASTE_END[matched] && el_wgetc(line, &c) == 1;) {
        matched = c == PASTE_END[matched] ? matched + 1 : c == PASTE_END[0];
        if (!matched)
            el_winsertstr(line, (wchar_t[]){c == '\r' ? '\n' : c, 0});
    }
    return CC_REFRESH;
}

/* History */

static void load_history(struct editor *editor)
{
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    bool named = state && *state == '/';
    if (!named && !(home && *home))
        return;
    char folder[PATH_MAX - sizeof "/history"];
    snprintf(folder, sizeof folder, "%s%s/sluice", named ? state : home, named ? "" : "/.local/state");
    sl_error error;
    if (!output_make_folder(folder, 0700, &error)) {
        console_notice(editor->console, "the history is not kept: %s", error.message);
        return;
    }
    snprintf(editor->history_path, sizeof editor->history_path, "%s/history", folder);
    history(editor->history, &(HistEvent){0}, H_LOAD, editor->history_path);
}

/* libedit makes the file private, and starts it with its format's version. */
static void remember(struct editor *editor, const char *message)
{
    if (strlen(message) > HISTORY_LINE_BYTES || !message[strspn(message, " \t\n")])
        return;
    history(editor->history, &(HistEvent){0}, H_ENTER, message);
    if (!*editor->history_path)
        return;
    struct output file;
    sl_error error;
    bool ok = output_open(&file, editor->history_path, &error);
    if (ok)
        history(editor->history, &(HistEvent){0}, H_SAVE_FP, file.stream);
    if (!ok || !output_commit(&file, &error)) {
        console_notice(editor->console, "the history is not kept: %s", error.message);
        *editor->history_path = '\0';
    }
    output_close(&file);
}

/* Opening */

/* In the C locale, which containers have, libedit would drop every character past ASCII. */
static void choose_utf8(void)
{
    static const char *const locales[] = {"", "C.UTF-8", "en_US.UTF-8"};
    for (size_t i = 0; i < COUNT_OF(locales); i++)
        if (setlocale(LC_CTYPE, locales[i]) && strcmp(nl_langinfo(CODESET), "UTF-8") == 0)
            return;
}

static bool start_editing(struct editor *editor, bool remembers, sl_error *error)
{
    choose_utf8();
    EditLine *line = editor->line = el_init("sluice", stdin, stderr, stderr);
    editor->history = history_init();
    if (!line || !editor->history)
        return FAIL_MEMORY(error);
    history(editor->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    history(editor->history, &(HistEvent){0}, H_SETUNIQUE, 1);
    el_set(line, EL_CLIENTDATA, editor);
    el_set(line, EL_PROMPT, show_prompt);
    el_set(line, EL_EDITOR, "emacs");
    el_set(line, EL_SIGNAL, 1);
    el_set(line, EL_HIST, history, editor->history);
    el_set(line, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(line, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(line, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
    el_set(line, EL_BIND, "\033[1;5C", "em-next-word", NULL);
    el_set(line, EL_BIND, "\033[1;5D", "ed-prev-word", NULL);
    el_source(line, NULL);
    el_wset(line, EL_ADDFN, L"take-paste", L"Insert pasted text", take_paste);
    el_wset(line, EL_BIND, PASTE_START, L"take-paste", NULL);
    if (remembers)
        load_history(editor);
    return true;
}

struct editor *editor_open(const struct arguments *arguments, struct console *console, sl_error *error)
{
    struct editor *editor = calloc(1, sizeof *editor);
    bool ok = editor || FAIL_MEMORY(error);
    if (ok)
        *editor = (struct editor){console, .arguments = arguments};
    if (ok && (!isatty(STDIN_FILENO) || start_editing(editor, !arguments->no_history, error)))
        return editor;
    editor_close(editor);
    return NULL;
}

void editor_close(struct editor *editor)
{
    if (!editor)
        return;
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    free(editor);
}

bool editor_is_interactive(const struct editor *editor)
{
    return editor->line != NULL;
}

/* Reading */

/* At the end of the input, out->bytes stays NULL. */
static bool read_typed(struct editor *editor, struct input *out, sl_error *error)
{
    bool marks = editor->console->draws_bars;
    int count;
    fputs(marks ? MARK_PASTES : "", stderr);
    const char *line = el_gets(editor->line, &count);
    fputs(marks ? UNMARK_PASTES : "", stderr);
    if (!line) {
        fputs(console_interrupted() ? "^C (Ctrl-D leaves)\n" : "\n", stderr);
        return true;
    }
    console_clear_interrupt(); /* one from before the prompt must not cost what was typed after it */
    *out = (struct input){strdup(line), strlen(line)};
    return out->bytes || FAIL_MEMORY(error);
}

static bool take_last(struct input *text, char c)
{
    bool there = text->bytes && text->length && text->bytes[text->length - 1] == c;
    if (there)
        text->bytes[--text->length] = '\0';
    return there;
}

bool editor_read(struct editor *editor, struct input *out, sl_error *error)
{
    *out = (struct input){0};
    bool ok;
    editor->continues = false;
    do {
        struct input line = {0};
        ok = (editor->line ? read_typed(editor, &line, error)
                           : input_read_line(editor->arguments, &line, error)) &&
             (!console_interrupted() || FAIL_CANCELLED(error));
        take_last(&line, '\n');
        editor->continues = take_last(&line, '\\');
        ok = ok && (!line.bytes || input_append(out, out->bytes ? "\n" : "", line.bytes, error));
        free(line.bytes);
    } while (ok && editor->continues);
    if (ok && editor->line && out->bytes)
        remember(editor, out->bytes);
    return ok;
}
