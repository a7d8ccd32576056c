#include "cli/size.h"

#include <inttypes.h>
#include <stdio.h>

static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};

struct size_text size_format(uint64_t bytes)
{
    double value = (double)bytes;
    size_t power = 0;
    for (; value >= 1024 && power + 1 < sizeof units / sizeof *units; power++)
        value /= 1024;
    struct size_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", power > 0, value, units[power]);
    return out;
}

struct size_text size_format_flag(uint64_t bytes)
{
    const uint64_t mebibyte = 1 << 20;
    struct size_text out;
    snprintf(out.text, sizeof out.text, "%" PRIu64 "M", bytes / mebibyte + (bytes % mebibyte != 0));
    return out;
}
