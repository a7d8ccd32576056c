#include "protocol/long_events.h"

#include "base/arith.h"

#include <stdlib.h>
#include <string.h>

enum { PIECE_WIDTH = 56 * KIB, LINE_WIDTH = 62 * KIB };

static size_t escaped_width(unsigned char c)
{
    return c == '"' || c == '\\' || c == '\n' || c == '\t' ? 2 : c < ' ' ? strlen("\\u0000") : 1;
}

size_t event_piece(const char *text, size_t length, size_t *width)
{
    size_t at = 0;
    while (at < length && (*width < PIECE_WIDTH || (text[at] & 0xc0) == 0x80))
        *width += escaped_width((unsigned char)text[at++]);
    return at;
}

/* The length up to and with the next comma that is outside strings. */
static size_t next_value(const char *json, size_t length)
{
    bool quoted = false;
    size_t at = 0;
    while (at < length && (quoted || json[at] != ',')) {
        quoted ^= json[at] == '"';
        at += json[at] == '\\' ? 2 : 1;
    }
    return MIN(at + 1, length);
}

void event_fold(struct json_writer *out)
{
    size_t start = out->text.count;
    while (start && out->text.items[start - 1] != '\n')
        start--;
    if (out->text.count - start <= LINE_WIDTH)
        return;
    struct json_writer line = {0};
    json_raw(&line, out->text.items + start, out->text.count - start);
    out->text.count = start;
    out->failed |= line.failed;
    for (size_t at = 0, width = 0; at < line.text.count;) {
        size_t length = next_value(line.text.items + at, line.text.count - at);
        if (width && width + length > LINE_WIDTH) {
            json_print(out, "\ndata: ");
            width = 0;
        }
        json_raw(out, line.text.items + at, length);
        width += length;
        at += length;
    }
    free(line.text.items);
}
