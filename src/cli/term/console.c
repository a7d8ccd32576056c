#include "cli/term/console.h"

#include "base/array.h"
#include "base/ledger.h"
#include "base/os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

#define REDRAW_SECONDS 0.1
#define SETTLE_SECONDS 0.3 /* before a rate is trusted */
#define BAR "===================="
#define ERASE_LINE "\r\033[K"

/* It is global because a signal handler sets it. */
static atomic_bool interrupted;

static void on_interrupt(int signal)
{
    (void)signal;
    interrupted = true;
}

bool console_interrupted(void)
{
    return interrupted;
}

/* Untrusted text */

/* Consumes one character and returns its code point. At invalid UTF-8, consumes one byte and returns -1. */
static int32_t next_code_point(const char **text, const char *end)
{
    int32_t code;
    utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)*text, end - *text, &code);
    *text += length > 0 ? length : 1;
    return length > 0 ? code : -1;
}

static bool is_control(int32_t code)
{
    return code < ' ' || (code >= 0x7f && code < 0xa0);
}

size_t console_text_width(const char *text)
{
    size_t width = 0;
    for (const char *end = text + strlen(text); text < end;) {
        int32_t code = next_code_point(&text, end);
        width += is_control(code) ? 1 : (size_t)utf8proc_charwidth(code);
    }
    return width;
}

void console_print_padded(FILE *stream, const char *text, size_t width)
{
    size_t used = console_text_width(text);
    for (const char *start = text, *end = text + strlen(text); text < end; start = text)
        if (is_control(next_code_point(&text, end)))
            fputc('?', stream);
        else
            fwrite(start, 1, (size_t)(text - start), stream);
    fprintf(stream, "%*s", used < width ? (int)(width - used) : 0, "");
}

/* Replaces, in place, control characters with spaces and invalid UTF-8 with question marks. */
static const char *sanitize_line(char *line)
{
    for (const char *text = line, *start = line, *end = line + strlen(line); text < end; start = text) {
        int32_t code = next_code_point(&text, end);
        if (is_control(code))
            memset(line + (start - line), code < 0 ? '?' : ' ', (size_t)(text - start));
    }
    return line;
}

void console_write(FILE *stream, const char *text, size_t length)
{
    if (!isatty(fileno(stream))) {
        fwrite(text, 1, length, stream);
        return;
    }
    for (const char *start = text, *end = text + length; text < end; start = text)
        if (!is_control(next_code_point(&text, end)) || *start == '\n' || *start == '\t')
            fwrite(start, 1, (size_t)(text - start), stream);
}

/* Notices and progress bars */

void console_clear_bar(struct console *console)
{
    if (console->bar_visible)
        fputs(ERASE_LINE, stderr);
    console->bar_visible = false;
}

void console_notice(struct console *console, const char *format, ...)
{
    char line[sizeof(sl_error)];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    console_clear_bar(console);
    fprintf(stderr, "sluice: %s\n", sanitize_line(line));
}

static int terminal_width(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

/* A stage without a verb draws no bar. */
static const char *const verbs[] = {[SL_STAGE_DOWNLOAD] = "downloading",
                                    [SL_STAGE_VERIFY] = "verifying",
                                    [SL_STAGE_PREFILL] = "reading the prompt",
                                    [SL_STAGE_PACK] = "packing"};

struct phrase console_time_left(double seconds)
{
    if (!isfinite(seconds))
        return (struct phrase){""};
    if (seconds < 90)
        return phrase(", %.0f s left", fmax(ceil(seconds), 1));
    double minutes = round(seconds / 60);
    return minutes < 90 ? phrase(", %.0f min left", minutes)
                        : phrase(", %.0f h %.0f min left", floor(minutes / 60), fmod(minutes, 60));
}

bool console_bar_is_due(const struct console *console)
{
    return console->draws_bars &&
           (!console->bar_visible || os_seconds() - console->drawn_at >= REDRAW_SECONDS);
}

void console_draw_bar(struct console *console, const char *verb, double fraction, const char *detail)
{
    char line[256];
    const int width = sizeof BAR - 1;
    snprintf(line, sizeof line, "%s [%-*.*s] %s", verb, width, (int)(width * fraction), BAR, detail);
    /* A line that wrapped could not be erased. */
    fprintf(stderr, ERASE_LINE "%.*s", terminal_width() - 1, sanitize_line(line));
    console->bar_visible = true;
    console->drawn_at = os_seconds();
}

/* The rate leaves out the first step, which may jump over a cached prefix or an earlier download. */
static double seconds_left(struct console *console, const sl_progress *progress)
{
    const sl_progress *latest = &console->latest;
    double now = os_seconds();
    if (progress->stage != latest->stage || progress->total != latest->total ||
        progress->done < latest->done || !latest->done) {
        console->first_done = progress->done;
        console->first_at = now;
    }
    console->latest = *progress;
    double seconds = now - console->first_at, done = (double)(progress->done - console->first_done);
    return progress->total && done > 0 && seconds >= SETTLE_SECONDS
               ? seconds / done * (double)(progress->total - progress->done)
               : NAN;
}

static void draw_progress(struct console *console, const sl_progress *progress, double left)
{
    struct phrase amount = phrase("%s", size_format(progress->done).text);
    if (progress->stage == SL_STAGE_PREFILL)
        amount = phrase("%" PRIu64 " of %" PRIu64 " tokens", progress->done, progress->total);
    else if (progress->total)
        amount = phrase("%s of %s", amount.text, size_format(progress->total).text);
    struct phrase detail =
        phrase("%s%s %s", amount.text, console_time_left(left).text, progress->item ? progress->item : "");
    console_draw_bar(console, verbs[progress->stage],
                     progress->total ? (double)progress->done / (double)progress->total : 0, detail.text);
}

static bool on_progress(void *context, const sl_progress *progress)
{
    struct console *console = context;
    if (!console->draws_bars)
        return !interrupted;

    double left = seconds_left(console, progress);
    if (!verbs[progress->stage] || (progress->total && progress->done >= progress->total))
        console_clear_bar(console);
    else if (console_bar_is_due(console))
        draw_progress(console, progress, left);
    return !interrupted;
}

static void on_notice(void *context, const char *line)
{
    console_notice(context, "%s", line);
}

/* Opening and closing */

/* If a standard stream is closed, the next file to be opened would take its number and receive its
 * output. */
static void reserve_standard_streams(void)
{
    int fd;
    do
        fd = open("/dev/null", O_RDWR);
    while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0)
        close(fd);
}

/* A background job inherits an ignored SIGINT and keeps it. No SA_RESTART: a wait for input must end. */
static void catch_interrupt(int flags)
{
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) == 0 && action.sa_handler != SIG_IGN) {
        action = (struct sigaction){.sa_handler = on_interrupt, .sa_flags = flags};
        sigaction(SIGINT, &action, NULL);
    }
}

void console_clear_interrupt(void)
{
    catch_interrupt(0);
    interrupted = false;
}

static bool supports_escapes(int fd)
{
    return isatty(fd) && !text_equals(getenv("TERM"), "dumb");
}

struct styles console_styles(int fd)
{
    const char *no_color = getenv("NO_COLOR");
    return supports_escapes(fd) && !(no_color && *no_color) ? (struct styles){"\033[1m", "\033[2m", "\033[0m"}
                                                            : (struct styles){"", "", ""};
}

void console_open(struct console *console)
{
    reserve_standard_streams();
    /* With these ignored, write() fails with EPIPE or EFBIG instead. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    catch_interrupt(SA_RESETHAND);
    *console = (struct console){
        .observer = {sizeof(sl_observer), console, on_progress, on_notice},
        .draws_bars = supports_escapes(STDERR_FILENO),
    };
}

void console_close(struct console *console)
{
    console_clear_bar(console);
    if (interrupted)
        raise(SIGINT);
}

bool console_flush(sl_error *error)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return true;
    if (errno == EPIPE || interrupted) {
        clearerr(stdout); /* or a later flush would blame whatever errno holds by then */
        return FAIL_CANCELLED(error);
    }
    return FAIL(error, SL_ERROR_IO, "cannot write to standard output: %s; send it somewhere else",
                strerror(errno));
}

/* Replies */

static void show(struct reply_view *view, FILE *stream, const char *text, size_t length)
{
    console_write(stream, text, length);
    if (length)
        view->line_is_open = text[length - 1] != '\n';
}

static void close_line(struct reply_view *view)
{
    if (view->line_is_open)
        show(view, view->in_reasoning ? stderr : stdout, "\n", 1);
    console_flush(&view->write_error);
}

static void switch_to(struct reply_view *view, bool in_reasoning)
{
    console_clear_bar(view->console);
    if (view->in_reasoning == in_reasoning)
        return;
    close_line(view);
    if (!*console_styles(STDERR_FILENO).dim)
        fputs(in_reasoning ? "[thinking]\n" : "[done thinking]\n", stderr);
    else if (!in_reasoning)
        fputc('\n', stderr);
    view->in_reasoning = in_reasoning;
}

/* Each piece resets the style, so that a kill never leaves the terminal dim. */
bool reply_view_reasoning(void *context, const char *text, size_t length)
{
    struct styles styles = console_styles(STDERR_FILENO);
    switch_to(context, true);
    fputs(styles.dim, stderr);
    show(context, stderr, text, length);
    fputs(styles.plain, stderr);
    return !console_interrupted();
}

bool reply_view_text(void *context, const char *text, size_t length)
{
    struct reply_view *view = context;
    switch_to(view, false);
    view->has_answer |= length > 0;
    if (!view->hides_answer)
        show(view, stdout, text, length);
    return console_flush(&view->write_error) && !console_interrupted();
}

void reply_view_end(struct reply_view *view)
{
    /* The terminal has echoed ^C. */
    view->line_is_open |= console_interrupted() && !view->console->bar_visible && isatty(STDOUT_FILENO);
    console_clear_bar(view->console);
    close_line(view);
}
