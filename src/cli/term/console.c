#include "cli/term/console.h"

#include "cli/failure.h"
#include "cli/size.h"
#include "cli/term/sanitize.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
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
#define SETTLE_SECONDS 0.3 /* before a rate is trusted */
#define BAR "===================="
#define ERASE_LINE "\r\033[K"

/* A signal handler has no other way to speak. */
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
    fprintf(stderr, "sluice: %s\n", foreign_blank(line));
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

struct time_left console_time_left(double seconds)
{
    struct time_left out = {""};
    if (!isfinite(seconds))
        return out;
    double minutes = round(seconds / 60);
    if (seconds < 90)
        snprintf(out.text, sizeof out.text, ", %.0f s left", fmax(ceil(seconds), 1));
    else if (minutes < 90)
        snprintf(out.text, sizeof out.text, ", %.0f min left", minutes);
    else
        snprintf(out.text, sizeof out.text, ", %.0f h %.0f min left", floor(minutes / 60), fmod(minutes, 60));
    return out;
}

bool console_bar_is_due(const struct console *console)
{
    return console->draws_bars &&
           (!console->bar_visible || console_seconds() - console->drawn_at >= REDRAW_SECONDS);
}

void console_draw_bar(struct console *console, const char *verb, double fraction, const char *detail)
{
    char line[256];
    const int width = sizeof BAR - 1;
    snprintf(line, sizeof line, "%s [%-*.*s] %s", verb, width, (int)(width * fraction), BAR, detail);
    /* A line that wrapped could not be erased. */
    fprintf(stderr, ERASE_LINE "%.*s", terminal_width() - 1, foreign_blank(line));
    console->bar_visible = true;
    console->drawn_at = console_seconds();
}

/* The first step is no guide: it may be over a cached prefix, or what an earlier run downloaded. */
static double seconds_left(struct console *console, const sl_progress *progress)
{
    const sl_progress *latest = &console->latest;
    double now = console_seconds();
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
    char amount[64], detail[200];
    if (progress->stage == SL_STAGE_PREFILL)
        snprintf(amount, sizeof amount, "%" PRIu64 " of %" PRIu64 " tokens", progress->done, progress->total);
    else if (progress->total)
        snprintf(amount, sizeof amount, "%s of %s", size_format(progress->done).text,
                 size_format(progress->total).text);
    else
        snprintf(amount, sizeof amount, "%s", size_format(progress->done).text);
    snprintf(detail, sizeof detail, "%s%s %s", amount, console_time_left(left).text,
             progress->item ? progress->item : "");
    console_draw_bar(console, verbs[progress->stage],
                     progress->total ? (double)progress->done / (double)progress->total : 0, detail);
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

/* A background job inherits an ignored SIGINT and keeps it. No SA_RESTART: a wait for input must end. */
static void catch_interrupt(int flags)
{
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) == 0 && action.sa_handler != SIG_IGN) {
        action = (struct sigaction){.sa_handler = on_interrupt, .sa_flags = flags};
        sigaction(SIGINT, &action, NULL);
    }
}

void console_carry_on(void)
{
    catch_interrupt(0);
    interrupted = false;
}

static bool takes_escapes(int fd)
{
    const char *terminal = getenv("TERM");
    return isatty(fd) && !(terminal && strcmp(terminal, "dumb") == 0);
}

struct styles console_styles(int fd)
{
    const char *refusal = getenv("NO_COLOR");
    return takes_escapes(fd) && !(refusal && *refusal) ? (struct styles){"\033[1m", "\033[2m", "\033[0m"}
                                                       : (struct styles){"", "", ""};
}

void console_open(struct console *console)
{
    reserve_standard_streams();
    /* These two then come back from write() as errors. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    catch_interrupt(SA_RESETHAND);
    *console = (struct console){
        .observer = SL_OBSERVER_INIT,
        .draws_bars = takes_escapes(STDERR_FILENO),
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
