/* Paths that are returned by value, so that building one cannot fail and leaves nothing to free.
 *
 * A path that is too long is cut to PATH_MAX bytes. That is still one more than the system takes, so every
 * use of it fails with ENAMETOOLONG, and it never names another file. */
#pragma once

#include "base/file.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>

struct path_text {
    char text[PATH_MAX + 1];
};

__attribute__((format(printf, 1, 2))) static inline struct path_text format_path(const char *format, ...)
{
    struct path_text path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

static inline struct path_text join_path(const char *folder, const char *name)
{
    return format_path("%s%s%s", folder, path_ends_with(folder, "/") ? "" : "/", name);
}
