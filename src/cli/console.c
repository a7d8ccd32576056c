#include "console.h"

#include "failure.h"
#include "size.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define REDRAW_SECONDS 0.1
#define BAR "===================="
#define ERASE_LINE "\r\033[K"

/* The program's only global: a signal handler has no other way to speak. */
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

double console_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Names come from the command line and the network, and must neither break the line nor steer the terminal.
 */
static const char *printable(char *line)
{
    for (char *c = line; *c; c++)
        if (iscntrl((unsigned char)*c))
            *c = ' ';
    return line;
}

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
    fprintf(stderr, "sluice: %s\n", printable(line));
}

static int terminal_width(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

/* A stage without one draws no bar. */
static const char *const verbs[] = {[SL_STAGE_DOWNLOAD] = "downloading",
                                    [SL_STAGE_VERIFY] = "verifying",
                                    [SL_STAGE_PREFILL] = "reading the prompt",
                                    [SL_STAGE_PACK] = "packing"};

static void draw_bar(const sl_progress *progress)
{
    char amount[64], line[256];
    if (progress->stage == SL_STAGE_PREFILL)
        snprintf(amount, sizeof amount, "%" PRIu64 " of %" PRIu64 " tokens", progress->done, progress->total);
    else if (progress->total)
        snprintf(amount, sizeof amount, "%s of %s", size_format(progress->done).text,
                 size_format(progress->total).text);
    else
        snprintf(amount, sizeof amount, "%s", size_format(progress->done).text);

    const int width = sizeof BAR - 1;
    int filled = progress->total ? (int)(width * (double)progress->done / (double)progress->total) : 0;
    snprintf(line, sizeof line, "%s [%-*.*s] %s %s", verbs[progress->stage], width, filled, BAR, amount,
             progress->item ? progress->item : "");
    /* A line that wrapped could not be erased. */
    fprintf(stderr, ERASE_LINE "%.*s", terminal_width() - 1, printable(line));
}

static bool on_progress(void *context, const sl_progress *progress)
{
    struct console *console = context;
    if (!console->draws_bars)
        return !interrupted;

    double now = console_seconds();
    if (!verbs[progress->stage] || (progress->total && progress->done >= progress->total)) {
        console_clear_bar(console);
    } else if (!console->bar_visible || now - console->drawn_at >= REDRAW_SECONDS) {
        draw_bar(progress);
        console->bar_visible = true;
        console->drawn_at = now;
    }
    return !interrupted;
}

static void on_notice(void *context, const char *line)
{
    console_notice(context, "%s", line);
}

/* If a standard stream is closed, the next file to be opened would take its number, and its text. */
static void reserve_standard_streams(void)
{
    int fd;
    do
        fd = open("/dev/null", O_RDWR);
    while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0)
        close(fd);
}

static void catch_signals(void)
{
    /* These two then come back from write() as errors. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* A background job inherits an ignored SIGINT and keeps it. No SA_RESTART: a wait for input must end. */
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) == 0 && action.sa_handler != SIG_IGN) {
        action = (struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND};
        sigaction(SIGINT, &action, NULL);
    }
}

void console_open(struct console *console)
{
    reserve_standard_streams();
    catch_signals();
    const char *terminal = getenv("TERM");
    *console = (struct console){
        .observer = SL_OBSERVER_INIT,
        .draws_bars = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0),
    };
    console->observer.context = console;
    console->observer.progress = on_progress;
    console->observer.notice = on_notice;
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
