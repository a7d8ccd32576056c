#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void error_set(sl_error *error, sl_status status, const char *format, ...)
{
    int saved_errno = errno;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
    for (char *c = error->message; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = ' ';
    errno = saved_errno;
}

void error_prefix(sl_error *error, const char *format, ...)
{
    sl_error cause = *error;
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    error_set(error, cause.status, "%s: %s", context, cause.message);
}

void *allocate(size_t count, size_t size, sl_error *error)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        error_set(error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
    return memory;
}

bool observer_progress(const sl_observer *observer, sl_progress progress, sl_error *error)
{
    if (!observer || !observer->progress || observer->progress(observer->context, &progress))
        return true;
    return FAIL_CANCELLED(error);
}

void observer_notice(const sl_observer *observer, const char *format, ...)
{
    if (!observer || !observer->notice)
        return;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    observer->notice(observer->context, line);
}

struct phrase phrase(const char *format, ...)
{
    struct phrase out;
    va_list values;
    va_start(values, format);
    vsnprintf(out.text, sizeof out.text, format, values);
    va_end(values);
    return out;
}
