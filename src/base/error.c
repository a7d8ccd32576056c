#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void error_set(sl_error *error, sl_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
    for (char *c = error->message; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = ' ';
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
