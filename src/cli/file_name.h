/* The parts of a path, as text. */
#pragma once

#include <string.h>

static inline const char *file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash && slash[1] ? slash + 1 : path;
}

/* From its dot on, or empty. */
static inline const char *file_extension(const char *path)
{
    const char *name = file_name(path), *dot = strrchr(name, '.');
    return dot && dot > name ? dot : name + strlen(name);
}
