#include "server/journal.h"

#include "base/arith.h"
#include "base/observer.h"

#include <stdarg.h>
#include <stdio.h>

void journal_note(struct journal *journal, const char *format, ...)
{
    char line[sizeof(sl_error)];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    /* Clients choose some of the words, and must not start a line or steer the terminal. */
    for (char *c = line; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = ' ';
    pthread_mutex_lock(&journal->lock);
    observer_notice(&journal->observer, "%s", line);
    pthread_mutex_unlock(&journal->lock);
}

void journal_warn(struct journal *journal, const char *line)
{
    journal_note(journal, "%s", line);
    pthread_mutex_lock(&journal->lock);
    snprintf(journal->warnings[journal->warning_count++ % WARNING_LIMIT], sizeof *journal->warnings, "%s",
             line);
    pthread_mutex_unlock(&journal->lock);
}

void journal_clear(struct journal *journal)
{
    pthread_mutex_lock(&journal->lock);
    journal->warning_count = 0;
    pthread_mutex_unlock(&journal->lock);
}

bool journal_progress(struct journal *journal, const sl_progress *progress)
{
    pthread_mutex_lock(&journal->lock);
    bool wanted = observer_progress(&journal->observer, *progress, &(sl_error){0});
    pthread_mutex_unlock(&journal->lock);
    return wanted;
}

void journal_write_warnings(struct journal *journal, struct json_writer *out)
{
    pthread_mutex_lock(&journal->lock);
    for (size_t i = saturating_sub(journal->warning_count, WARNING_LIMIT); i < journal->warning_count; i++) {
        json_next(out);
        json_print(out, "%s", journal->warnings[i % WARNING_LIMIT]);
    }
    pthread_mutex_unlock(&journal->lock);
}
