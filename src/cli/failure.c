#include "cli/failure.h"

#include <stdarg.h>
#include <stdio.h>

void failure_set(sl_error *error, sl_status status, const char *format, ...)
{
    error->status = status;
    va_list values;
    va_start(values, format);
    vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
}
