#include "input.h"

#include "failure.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Far beyond any context window. It ends the read of /dev/zero, or of a model named by mistake. */
enum { LIMIT_MIB = 64, LIMIT = LIMIT_MIB << 20 };

#define REPLACEMENT "\xef\xbf\xbd"

struct encoding {
    const char *name; /* iconv's */
    const char *mark;
    size_t mark_length, unit;
};

/* UTF-32LE comes before UTF-16LE, whose mark is the start of its own. */
static const struct encoding marked[] = {
    {"UTF-8", "\xef\xbb\xbf", 3, 1}, {"UTF-32LE", "\xff\xfe\0\0", 4, 4}, {"UTF-32BE", "\0\0\xfe\xff", 4, 4},
    {"UTF-16LE", "\xff\xfe", 2, 2},  {"UTF-16BE", "\xfe\xff", 2, 2},
};
static const struct encoding utf8 = {"UTF-8", "", 0, 1}, windows_1252 = {"Windows-1252", "", 0, 1};

bool input_is_standard(const char *path)
{
    return !path || strcmp(path, "-") == 0;
}

const char *input_name(const char *path)
{
    return input_is_standard(path) ? "standard input" : path;
}

static bool fail_read(const char *path, sl_error *error)
{
    return FAIL(error, SL_ERROR_IO, "cannot read %s: %s; name a text file that you may read",
                input_name(path), strerror(errno));
}

/* Stops once it is past the limit. */
static bool drain(int fd, const char *path, struct input *out, sl_error *error)
{
    for (size_t capacity = 0; out->length <= LIMIT;) {
        if (out->length == capacity) {
            capacity = capacity < LIMIT ? 2 * capacity + 4096 : capacity + 1;
            char *bytes = realloc(out->bytes, capacity + 1);
            if (!bytes)
                return FAIL_MEMORY(error);
            out->bytes = bytes;
        }
        if (console_interrupted())
            return FAIL_CANCELLED(error);
        ssize_t count = read(fd, out->bytes + out->length, capacity - out->length);
        if (count == 0)
            break;
        if (count > 0)
            out->length += (size_t)count;
        else if (errno != EINTR)
            return fail_read(path, error);
    }
    out->bytes[out->length] = '\0';
    return true;
}

static bool read_start(const char *path, struct input *out, sl_error *error)
{
    *out = (struct input){0};
    if (input_is_standard(path))
        return drain(STDIN_FILENO, path, out, error);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fail_read(path, error);
    bool ok = drain(fd, path, out, error);
    close(fd);
    return ok;
}

static bool check_length(const char *path, const struct input *input, sl_error *error)
{
    return input->length <= LIMIT ||
           FAIL(error, SL_ERROR_ARGUMENT, "%s is longer than %d MiB; give a part of it", input_name(path),
                LIMIT_MIB);
}

bool input_read_bytes(const char *path, struct input *out, sl_error *error)
{
    return read_start(path, out, error) && check_length(path, out, error);
}

static const struct encoding *marked_encoding(const struct input *raw)
{
    for (const struct encoding *e = marked; e < marked + sizeof marked / sizeof *marked; e++)
        if (raw->length >= e->mark_length && memcmp(raw->bytes, e->mark, e->mark_length) == 0)
            return e;
    return NULL;
}

/* Logs have bells, backspaces and escapes, but text has hardly any codes below those. */
static bool check_not_binary(const char *path, const struct input *input, sl_error *error)
{
    size_t odd = 0;
    for (size_t i = 0; i < input->length; i++)
        odd += (unsigned char)input->bytes[i] < '\a';
    if (odd > input->length / 100 + 1 || memchr(input->bytes, '\0', input->length))
        return FAIL(error, SL_ERROR_ARGUMENT, "%s is binary, not text; save the text as UTF-8",
                    input_name(path));
    return true;
}

/* Replaces `out`. Each unit that is no character becomes U+FFFD and is counted in *flaws. */
static bool convert(const struct input *raw, const struct encoding *from, struct input *out, size_t *flaws,
                    sl_error *error)
{
    char *source = raw->bytes + from->mark_length;
    size_t left = raw->length - from->mark_length, room = 3 * left;
    free(out->bytes);
    char *target = out->bytes = malloc(room + 1);
    if (!target)
        return FAIL_MEMORY(error);
    iconv_t converter = iconv_open("UTF-8", from->name);
    if ((intptr_t)converter == -1)
        return FAIL(error, SL_ERROR_UNSUPPORTED, "this system cannot decode %s; save the text as UTF-8",
                    from->name);

    for (*flaws = 0; iconv(converter, &source, &left, &target, &room) == (size_t)-1; ++*flaws) {
        size_t skipped = left < from->unit ? left : from->unit;
        source += skipped;
        left -= skipped;
        target = stpcpy(target, REPLACEMENT);
        room -= strlen(REPLACEMENT);
    }
    iconv_close(converter);
    *target = '\0';
    out->length = (size_t)(target - out->bytes);
    return true;
}

/* UTF-8 that was cut or spliced has few flaws among its wide characters. Older encodings have little else. */
static bool mostly_flaws(const struct input *text, size_t flaws)
{
    size_t wide = 0;
    for (size_t i = 0; i < text->length; i++)
        wide += (unsigned char)text->bytes[i] >= 0xc0;
    return 2 * flaws > wide;
}

static bool decode(const char *path, const struct input *raw, struct console *console, struct input *out,
                   sl_error *error)
{
    const struct encoding *known = marked_encoding(raw), *encoding = known ? known : &utf8;
    size_t flaws;
    if ((!known && !check_not_binary(path, raw, error)) || !check_length(path, raw, error) ||
        !convert(raw, encoding, out, &flaws, error) || !check_not_binary(path, out, error))
        return false;

    if (!known && mostly_flaws(out, flaws)) {
        console_notice(console, "%s is not UTF-8; reading it as %s", input_name(path), windows_1252.name);
        return convert(raw, &windows_1252, out, &flaws, error);
    }
    if (flaws)
        console_notice(console, "%s has bytes that are not %s; reading them as U+FFFD", input_name(path),
                       encoding->name);
    return true;
}

/* A lone \r ends a line only in text that has no \n, as old Macs saved it. */
static void unify_line_ends(struct input *text)
{
    bool has_newline = strchr(text->bytes, '\n');
    char *target = text->bytes;
    for (const char *c = text->bytes; *c; c++)
        if (c[0] != '\r' || c[1] != '\n')
            *target++ = *c == '\r' && !has_newline ? '\n' : *c;
    *target = '\0';
    text->length = (size_t)(target - text->bytes);
}

bool input_read_text(const char *path, struct console *console, struct input *out, sl_error *error)
{
    *out = (struct input){0};
    struct input raw;
    bool ok = read_start(path, &raw, error) && decode(path, &raw, console, out, error);
    if (ok)
        unify_line_ends(out);
    free(raw.bytes);
    return ok;
}

bool input_holds_weights(const char *path)
{
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return false;
    char head[9] = "";
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool got = read(fd, head, sizeof head) > 0;
    close(fd);
    /* Safetensors opens with its JSON header's length, in eight bytes of which the high ones are zero. */
    return got && (memcmp(head, "GGUF", 4) == 0 || memcmp(head + 4, "\0\0\0\0{", 5) == 0);
}
