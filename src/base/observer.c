#include "base/observer.h"

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

bool observer_progress(const sl_observer *observer, sl_progress progress, sl_error *error)
{
    if (!observer || !observer->progress || observer->progress(observer->context, &progress))
        return true;
    return FAIL(error, SL_ERROR_CANCELLED, "cancelled");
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
