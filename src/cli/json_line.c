#include "cli/json_line.h"

#include "cli/term/sanitize.h"

#include <inttypes.h>
#include <math.h>

void json_line_open(FILE *stream, int version)
{
    fprintf(stream, "{\"version\": %d", version);
}

void json_line_close(FILE *stream)
{
    fputs("}\n", stream);
}

void json_line_open_list(FILE *stream, const char *key)
{
    fprintf(stream, ", \"%s\": [", key);
}

void json_line_item(FILE *stream, size_t index, const char *name)
{
    fprintf(stream, "%s{\"name\": ", index ? "}, " : "");
    foreign_quote(stream, name);
}

void json_line_close_list(FILE *stream, size_t count)
{
    fputs(count ? "}]" : "]", stream);
}

void json_line_text(FILE *stream, const char *key, const char *text)
{
    fprintf(stream, ", \"%s\": %s", key, text ? "" : "null");
    if (text)
        foreign_quote(stream, text);
}

void json_line_truth(FILE *stream, const char *key, bool truth)
{
    fprintf(stream, ", \"%s\": %s", key, truth ? "true" : "false");
}

void json_line_count(FILE *stream, const char *key, uint64_t count)
{
    fprintf(stream, ", \"%s\": %" PRIu64, key, count);
}

void json_line_tokens(FILE *stream, const char *key, const sl_token *tokens, size_t count)
{
    fprintf(stream, ", \"%s\": [", key);
    for (size_t i = 0; i < count; i++)
        fprintf(stream, "%s%" PRId32, i ? ", " : "", tokens[i]);
    fputc(']', stream);
}

void json_line_real(FILE *stream, const char *key, double number)
{
    if (isfinite(number))
        fprintf(stream, ", \"%s\": %.6g", key, number);
    else
        fprintf(stream, ", \"%s\": null", key);
}
