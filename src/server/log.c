#include "server/log.h"

#include "base/arith.h"
#include "base/observer.h"
#include "server/http/redact.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

static bool is_printable(utf8proc_int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return category != UTF8PROC_CATEGORY_CC && category != UTF8PROC_CATEGORY_CF &&
           category != UTF8PROC_CATEGORY_ZL && category != UTF8PROC_CATEGORY_ZP;
}

/* Clients choose some of a line's words, and must not start a new line, steer the terminal or reverse the
 * text. Bytes that are not UTF-8 go too, since a terminal may take one for a C1 control. */
static void blank_controls(char *line)
{
    char *out = line;
    for (const char *in = line; *in;) {
        utf8proc_int32_t code;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)in, -1, &code);
        if (length > 0 && is_printable(code)) {
            memmove(out, in, (size_t)length);
            out += length;
        } else {
            *out++ = ' ';
        }
        in += MAX(length, 1);
    }
    *out = '\0';
}

void journal_note(struct journal *journal, const char *format, ...)
{
    char line[sizeof(sl_error)];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    blank_controls(line);
    pthread_mutex_lock(&journal->lock);
    observer_notice(&journal->observer, "%s", line);
    pthread_mutex_unlock(&journal->lock);
}

void journal_warn(struct journal *journal, const char *line)
{
    journal_note(journal, "%s", line);
    pthread_mutex_lock(&journal->lock);
    char *warning = journal->warnings[journal->warning_count++ % WARNING_LIMIT];
    snprintf(warning, sizeof *journal->warnings, "%s", line);
    redact_paths(warning);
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
