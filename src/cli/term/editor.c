#include "cli/term/editor.h"

#include "cli/output.h"

#include <langinfo.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

/* The budget's allowance for the program covers a history of this size. */
enum { HISTORY_LINES = 500, HISTORY_LINE_BYTES = 2048 };

/* Bracketed paste: the terminal marks pasted text, so that its newlines do not send the message. */
#define BRACKETED_PASTE_ON "\033[?2004h"
#define BRACKETED_PASTE_OFF "\033[?2004l"
#define PASTE_START L"\033[200~"
#define PASTE_END L"\033[201~"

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
        if (c != PASTE_END[matched])
            matched = 0;
        if (c == PASTE_END[matched])
            matched++;
        if (!matched)
            el_winsertstr(line, (wchar_t[]){c == '\r' ? '\n' : c, 0});
    }
    return CC_REFRESH;
}

/* History */

static void give_up_history(struct editor *editor, const sl_error *error)
{
    console_notice(editor->console, "the history is not kept: %s", error->message);
    editor->history_path.text[0] = '\0';
}

static void load_history(struct editor *editor)
{
    sl_error error;
    struct path_text folder;
    if (!path_user_folder(USER_STATE, &folder, &error))
        return;
    editor->history_path = path_join(folder.text, "history");
    if (output_make_folder(folder.text, 0700, &error))
        history(editor->history, &(HistEvent){0}, H_LOAD, editor->history_path.text);
    else
        give_up_history(editor, &error);
}

/* libedit makes the file private, and starts it with its format's version. */
static void add_to_history(struct editor *editor, const char *message)
{
    if (strlen(message) > HISTORY_LINE_BYTES || !message[strspn(message, WHITESPACE)])
        return;
    history(editor->history, &(HistEvent){0}, H_ENTER, message);
    if (!*editor->history_path.text)
        return;
    struct output file;
    sl_error error;
    bool ok = output_open(&file, editor->history_path.text, &error);
    if (ok)
        history(editor->history, &(HistEvent){0}, H_SAVE_FP, file.stream);
    ok = ok && output_commit(&file, &error);
    output_close(&file);
    if (!ok)
        give_up_history(editor, &error);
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

bool editor_open(struct editor *editor, const struct arguments *arguments, struct console *console,
                 sl_error *error)
{
    *editor = (struct editor){console, .arguments = arguments};
    if (!isatty(STDIN_FILENO))
        return true;
    choose_utf8();
    EditLine *line = el_init("sluice", stdin, stderr, stderr);
    editor->line = line;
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
    if (!arguments->no_history)
        load_history(editor);
    return true;
}

void editor_close(struct editor *editor)
{
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
}

/* Reading */

/* At the end of the input, out->items stays NULL. */
static bool read_typed(struct editor *editor, struct string *out, sl_error *error)
{
    bool bracketed = editor->console->draws_bars;
    int count;
    fputs(bracketed ? BRACKETED_PASTE_ON : "", stderr);
    const char *line = el_gets(editor->line, &count);
    fputs(bracketed ? BRACKETED_PASTE_OFF : "", stderr);
    if (!line) {
        fputs(console_interrupted() ? "^C (Ctrl-D leaves)\n" : "\n", stderr);
        return true;
    }
    console_clear_interrupt(); /* a Ctrl-C from before the prompt must not discard this line */
    return string_append_text(out, line, error);
}

static bool strip_last(struct string *text, char c)
{
    bool there = text->items && text->count && text->items[text->count - 1] == c;
    if (there)
        text->items[--text->count] = '\0';
    return there;
}

bool editor_read(struct editor *editor, struct string *out, sl_error *error)
{
    *out = (struct string){0};
    bool ok;
    editor->continues = false;
    do {
        struct string line = {0};
        ok = (editor->line ? read_typed(editor, &line, error)
                           : input_read_line(editor->arguments, &line, error)) &&
             (!console_interrupted() || FAIL_CANCELLED(error));
        strip_last(&line, '\n');
        editor->continues = strip_last(&line, '\\');
        if (ok && line.items)
            ok = string_append_text(out, out->items ? "\n" : "", error) &&
                 string_append_text(out, line.items, error);
        free(line.items);
    } while (ok && editor->continues);
    if (ok && editor->line && out->items)
        add_to_history(editor, out->items);
    return ok;
}
