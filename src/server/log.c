#include "server/log.h"

#include "base/arith.h"
#include "protocol/request.h"
#include "server/http/error.h"

#include <stdarg.h>
#include <stdio.h>

void log_note(struct server_log *log, const char *format, ...)
{
    char line[sizeof(sl_error)];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    text_blank_controls(line);
    pthread_mutex_lock(&log->lock);
    observer_notice(&log->observer, "%s", line);
    pthread_mutex_unlock(&log->lock);
}

void log_warn(struct server_log *log, const char *line)
{
    log_note(log, "%s", line);
    pthread_mutex_lock(&log->lock);
    char *warning = log->warnings[log->warning_count++ % WARNING_LIMIT];
    snprintf(warning, sizeof *log->warnings, "%s", line);
    redact_paths(warning);
    pthread_mutex_unlock(&log->lock);
}

void log_clear(struct server_log *log)
{
    pthread_mutex_lock(&log->lock);
    log->warning_count = 0;
    pthread_mutex_unlock(&log->lock);
}

bool log_progress(struct server_log *log, const sl_progress *progress)
{
    pthread_mutex_lock(&log->lock);
    bool wanted = observer_progress(&log->observer, *progress, &(sl_error){0});
    pthread_mutex_unlock(&log->lock);
    return wanted;
}

void log_write_warnings(struct server_log *log, struct json_writer *out)
{
    pthread_mutex_lock(&log->lock);
    for (size_t i = saturating_sub(log->warning_count, WARNING_LIMIT); i < log->warning_count; i++) {
        json_next(out);
        json_print(out, "%s", log->warnings[i % WARNING_LIMIT]);
    }
    pthread_mutex_unlock(&log->lock);
}
