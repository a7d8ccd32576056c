/* Text from users: a file's bytes as UTF-8, and sizes such as "1.5G". */
#include "sluice_text.h"

#include "base/arith.h"
#include "base/array.h"

#include <errno.h>
#include <iconv.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MOST_GROWTH = 3 }; /* one byte of a code page can take three of UTF-8 */

#define HOW_TO_DECODE                                                                                        \
    "name its encoding with --encoding, such as windows-1252, or first extract the text of a PDF or other "  \
    "binary file"

struct encoded_text {
    const char *bytes;
    size_t size;
    const char *encoding, *name;
};

/* UTF-32LE comes before UTF-16LE, whose mark is the start of its own. */
static const struct byte_order_mark {
    const char *encoding, *bytes;
    size_t size;
} marks[] = {
    {"UTF-8", "\xef\xbb\xbf", 3}, {"UTF-32LE", "\xff\xfe\0\0", 4}, {"UTF-32BE", "\0\0\xfe\xff", 4},
    {"UTF-16LE", "\xff\xfe", 2},  {"UTF-16BE", "\xfe\xff", 2},
};

static struct encoded_text follow_mark(struct encoded_text source)
{
    for (const struct byte_order_mark *mark = marks; mark < marks + COUNT_OF(marks); mark++)
        if (source.size >= mark->size && memcmp(source.bytes, mark->bytes, mark->size) == 0)
            return (struct encoded_text){.bytes = source.bytes + mark->size,
                                         .size = source.size - mark->size,
                                         .encoding = mark->encoding,
                                         .name = source.name};
    return source;
}

static size_t last_line(const char *text)
{
    size_t line = 1;
    for (; (text = strchr(text, '\n')); text++)
        line++;
    return line;
}

/* `text` is what was decoded before iconv stopped, for the reason in `cause`. */
static bool check_decoded(struct encoded_text source, const struct string *text, int cause, sl_error *error)
{
    if (strlen(text->items) < text->count)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is not %s text: line %zu has a zero byte; " HOW_TO_DECODE,
                    source.name, source.encoding, last_line(text->items));
    if (cause == EINVAL)
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "%s is not %s text: it ends in the middle of a character; give all of it, or name its "
                    "encoding with --encoding",
                    source.name, source.encoding);
    return !cause ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s is not %s text: line %zu has other bytes; " HOW_TO_DECODE,
                source.name, source.encoding, last_line(text->items));
}

static bool convert(struct encoded_text source, struct string *out, sl_error *error)
{
    iconv_t converter = iconv_open("UTF-8", source.encoding);
    if ((intptr_t)converter == -1)
        return FAIL(error, SL_ERROR_UNSUPPORTED,
                    "there is no encoding '%.60s' on this system; choose one that 'iconv -l' lists",
                    source.encoding);
    char *rest = (char *)source.bytes, *end = out->items;
    size_t left = source.size, room = out->capacity - 1;
    /* The second call flushes a letter that was waiting for an accent. */
    bool whole = iconv(converter, &rest, &left, &end, &room) != (size_t)-1 &&
                 iconv(converter, NULL, NULL, &end, &room) != (size_t)-1;
    int cause = whole ? 0 : errno;
    iconv_close(converter);
    *end = '\0';
    out->count = (size_t)(end - out->items);
    return check_decoded(source, out, cause, error);
}

/* A lone \r ends a line only in text that has no \n. Elsewhere it is a log's progress bar. */
static size_t unify_line_ends(char *text)
{
    bool has_newline = strchr(text, '\n');
    char *target = text;
    for (const char *c = text; *c; c++)
        if (c[0] != '\r' || c[1] != '\n')
            *target++ = *c == '\r' && !has_newline ? '\n' : *c;
    *target = '\0';
    return (size_t)(target - text);
}

char *sl_text_decode_as(const void *bytes, size_t size, const char *encoding, const char *name,
                        size_t *length, sl_error *error)
{
    struct encoded_text source = {.bytes = size ? bytes : "",
                                  .size = size,
                                  .encoding = encoding && *encoding ? encoding : "UTF-8",
                                  .name = name};
    struct string text = {0};
    if (!ARRAY_RESERVE(&text, MOST_GROWTH * size + 1, error) || !convert(follow_mark(source), &text, error)) {
        free(text.items);
        return NULL;
    }
    *length = unify_line_ends(text.items);
    return text.items;
}

char *sl_text_decode(const void *bytes, size_t size, const char *name, size_t *length,
                     const sl_observer *observer, sl_error *error)
{
    (void)observer;
    return sl_text_decode_as(bytes, size, NULL, name, length, error);
}

/* Sizes */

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

/* Returns where the number ends. strtod would follow the locale, and take signs, exponents and "inf". */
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
