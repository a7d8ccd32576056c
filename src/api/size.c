#include "sluice.h"

#include <math.h>
#include <string.h>
#include <strings.h>

enum { UNIT_COUNT = 5, SPELLINGS = 3 };

/* Row i is 1024 to the power i. */
static const char *const units[UNIT_COUNT][SPELLINGS] = {
    {"B", "byte", "bytes"}, {"KiB", "KB", "K"}, {"MiB", "MB", "M"}, {"GiB", "GB", "G"}, {"TiB", "TB", "T"},
};

static int unit_power(const char *unit)
{
    for (int power = 0; power < UNIT_COUNT; power++)
        for (int i = 0; i < SPELLINGS; i++)
            if (strcasecmp(unit, units[power][i]) == 0)
                return power;
    return -1;
}

/* Not by strtod, which follows the locale, and takes signs, exponents and "inf". Returns where it ends. */
static const char *read_decimal(const char *text, double *number)
{
    double digits = 0, divisor = 1;
    for (bool fraction = false;; text++) {
        if (*text == '.' && !fraction) {
            fraction = true;
        } else if (*text >= '0' && *text <= '9') {
            digits = 10 * digits + (*text - '0');
            divisor *= fraction ? 10 : 1;
        } else {
            *number = digits / divisor;
            return text;
        }
    }
}

bool sl_parse_size(const char *text, uint64_t *bytes)
{
    double number;
    const char *end = read_decimal(text, &number);
    int power = unit_power(end + strspn(end, " "));
    double value = ldexp(number, 10 * power);
    if (power < 0 || !(value >= 1 && value < 0x1p63))
        return false;
    *bytes = (uint64_t)value;
    return true;
}
