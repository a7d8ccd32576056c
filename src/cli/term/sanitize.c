#include "cli/term/sanitize.h"

#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

/* Passes one character, or else one byte, for which the result is negative. */
static int32_t next(const char **text, const char *end)
{
    int32_t code;
    utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)*text, end - *text, &code);
    *text += length > 0 ? length : 1;
    return length > 0 ? code : -1;
}

static bool is_control(int32_t code)
{
    return code < ' ' || (code >= 0x7f && code < 0xa0);
}

void foreign_quote(FILE *stream, const char *text)
{
    fputc('"', stream);
    for (const char *start = text, *end = text + strlen(text); text < end; start = text) {
        int32_t code = next(&text, end);
        if (is_control(code) || code == '"' || code == '\\')
            fprintf(stream, "\\u%04x", code < 0 ? 0xfffd : (unsigned)code);
        else
            fwrite(start, 1, (size_t)(text - start), stream);
    }
    fputc('"', stream);
}

size_t foreign_width(const char *text)
{
    size_t width = 0;
    for (const char *end = text + strlen(text); text < end;) {
        int32_t code = next(&text, end);
        width += is_control(code) ? 1 : (size_t)utf8proc_charwidth(code);
    }
    return width;
}

void foreign_print(FILE *stream, const char *text, size_t width)
{
    size_t used = foreign_width(text);
    for (const char *start = text, *end = text + strlen(text); text < end; start = text)
        if (is_control(next(&text, end)))
            fputc('?', stream);
        else
            fwrite(start, 1, (size_t)(text - start), stream);
    fprintf(stream, "%*s", used < width ? (int)(width - used) : 0, "");
}

const char *foreign_blank(char *line)
{
    for (const char *text = line, *start = line, *end = line + strlen(line); text < end; start = text) {
        int32_t code = next(&text, end);
        if (is_control(code))
            memset(line + (start - line), code < 0 ? '?' : ' ', (size_t)(text - start));
    }
    return line;
}

/* A model may repeat escape sequences from a document. */
void foreign_write(FILE *stream, const char *text, size_t length)
{
    if (!isatty(fileno(stream))) {
        fwrite(text, 1, length, stream);
        return;
    }
    for (const char *start = text, *end = text + length; text < end; start = text)
        if (!is_control(next(&text, end)) || *start == '\n' || *start == '\t')
            fwrite(start, 1, (size_t)(text - start), stream);
}
