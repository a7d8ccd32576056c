#include "hub/reply.h"

#include "base/arith.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

bool reply_is_hash(const char *text, size_t digits)
{
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

/* The value, if the line is this header. */
static char *value_of(char *line, const char *name)
{
    size_t length = strlen(name);
    if (strncasecmp(line, name, length) != 0 || line[length] != ':')
        return NULL;
    return line + length + 1 + strspn(line + length + 1, " \t");
}

static uint64_t parse_size(const char *text)
{
    uint64_t size = isdigit((unsigned char)*text) ? strtoull(text, NULL, 10) : SIZE_UNKNOWN;
    return size <= INT64_MAX ? size : SIZE_UNKNOWN;
}

static void parse_etag(char *text, char *hash)
{
    text += strncmp(text, "W/", 2) == 0 ? 2 : 0;
    text += *text == '"';
    text[strcspn(text, "\"")] = '\0';
    size_t length = reply_is_hash(text, SHA1_DIGITS) || reply_is_hash(text, SHA256_DIGITS) ? strlen(text) : 0;
    memcpy(hash, text, length);
    hash[length] = '\0';
}

/* RateLimit: "api";r=0;t=55 means that no requests remain for 55 seconds. */
static const char *reset_of(const char *limit)
{
    const char *remaining = strstr(limit, "r="), *reset = strstr(limit, "t=");
    return remaining && reset && parse_size(remaining + 2) == 0 ? reset + 2 : "";
}

/* A date in place of seconds is passed over. */
static void note_wait(struct reply *reply, const char *text)
{
    uint64_t seconds = parse_size(text);
    if (reply->status >= 400 && seconds != SIZE_UNKNOWN)
        reply->wait_seconds = (unsigned)MIN(seconds, UINT_MAX);
}

static void start_response(struct reply *reply, const char *status_line)
{
    reply->status = strtol(status_line + strcspn(status_line, " "), NULL, 10);
    reply->range_start = SIZE_UNKNOWN;
    if (!reply->linked_hash)
        reply->hash[0] = '\0';
    if (!reply->linked_size)
        reply->size = SIZE_UNKNOWN;
}

void reply_read_line(struct reply *reply, const char *line, size_t length)
{
    char text[128] = "", *value;
    while (length && isspace((unsigned char)line[length - 1]))
        length--;
    if (length >= sizeof text) /* none of those below is that long */
        length = sizeof text - 1;
    memcpy(text, line, length);

    if (strncmp(text, "HTTP/", 5) == 0) {
        start_response(reply, text);
    } else if (!reply->linked_hash && (value = value_of(text, "x-linked-etag"))) {
        parse_etag(value, reply->hash);
        reply->linked_hash = true;
    } else if (!reply->linked_hash && (value = value_of(text, "etag"))) {
        parse_etag(value, reply->hash);
    } else if (!reply->linked_size && (value = value_of(text, "x-linked-size"))) {
        reply->size = parse_size(value);
        reply->linked_size = true;
    } else if (!reply->linked_size && (value = value_of(text, "content-length"))) {
        reply->size = parse_size(value);
    } else if ((value = value_of(text, "content-range")) && strncmp(value, "bytes ", 6) == 0) {
        reply->range_start = parse_size(value + 6);
    } else if (!reply->commit[0] && (value = value_of(text, "x-repo-commit"))) {
        if (reply_is_hash(value, SHA1_DIGITS))
            memcpy(reply->commit, value, sizeof reply->commit);
    } else if ((value = value_of(text, "retry-after"))) {
        note_wait(reply, value);
    } else if ((value = value_of(text, "ratelimit"))) {
        note_wait(reply, reset_of(value));
    } else if ((value = value_of(text, "x-error-code"))) {
        reply->gated = strcmp(value, "GatedRepo") == 0;
    }
}
