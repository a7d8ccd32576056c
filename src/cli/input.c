#include "cli/input.h"

#include "base/ledger.h"
#include "base/os/disk.h"
#include "sluice_text.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Far beyond any context window. It ends the read of /dev/zero, or of a model named by mistake. */
enum { LIMIT_MIB = 64, LIMIT = LIMIT_MIB << 20, FIRST_READ = 4096 };

/* Reading and tokenizing a prompt hold up to so many bytes for each of its own. A budget too small for the
 * shortest limit runs nothing, and the library's refusal names one that will do. */
enum { PROMPT_COPIES = 40, SHORTEST_LIMIT = 512 << 10 };

static size_t limit_for(uint64_t budget)
{
    uint64_t limit = budget / PROMPT_COPIES;
    return !budget || limit > LIMIT ? LIMIT : limit < SHORTEST_LIMIT ? SHORTEST_LIMIT : limit;
}

bool input_is_standard(const char *path)
{
    return !path || strcmp(path, "-") == 0;
}

bool input_is_waiting(void)
{
    /* A program that has nothing to send needs a moment to close its end. */
    enum { CLOSING_MILLISECONDS = 200 };
    struct stat status;
    if (fstat(STDIN_FILENO, &status) != 0 || S_ISCHR(status.st_mode))
        return false;
    if (S_ISFIFO(status.st_mode) &&
        poll(&(struct pollfd){STDIN_FILENO, .events = POLLIN}, 1, CLOSING_MILLISECONDS) == 0)
        return true;
    int unread = 0;
    return ioctl(STDIN_FILENO, FIONREAD, &unread) == 0 && unread > 0;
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

/* For at least one more byte and a terminator, but never for more than one byte past the limit. */
static bool make_room(struct input *input, size_t *capacity, size_t limit, sl_error *error)
{
    if (input->length < *capacity)
        return true;
    *capacity = 2 * *capacity + FIRST_READ < limit ? 2 * *capacity + FIRST_READ : limit + 1;
    char *bytes = realloc(input->bytes, *capacity + 1);
    if (!bytes)
        return FAIL_MEMORY(error);
    input->bytes = bytes;
    return true;
}

/* Stops once it is past the limit. */
static bool drain(int fd, const char *path, size_t limit, struct input *out, sl_error *error)
{
    for (size_t capacity = 0; out->length <= limit;) {
        if (!make_room(out, &capacity, limit, error))
            return false;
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

static bool read_start(const char *path, size_t limit, struct input *out, sl_error *error)
{
    *out = (struct input){0};
    if (input_is_standard(path))
        return drain(STDIN_FILENO, path, limit, out, error);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fail_read(path, error);
    disk_cache_sparingly(fd);
    bool ok = drain(fd, path, limit, out, error);
    disk_drop_pages(fd, 0, 0);
    close(fd);
    return ok;
}

static bool check_length(const char *path, size_t limit, const struct input *input, sl_error *error)
{
    if (input->length <= limit)
        return true;
    if (limit < LIMIT)
        return FAIL(error, SL_ERROR_BUDGET,
                    "%s has more than the %s that the budget has room to tokenize; give a part of it, or "
                    "raise the budget",
                    input_name(path), size_format(limit).text);
    return FAIL(error, SL_ERROR_ARGUMENT, "%s is longer than %d MiB; give a part of it", input_name(path),
                LIMIT_MIB);
}

bool input_decode(const char *path, const char *encoding, struct input *text, sl_error *error)
{
    struct input raw = *text;
    *text = (struct input){0};
    text->bytes = sl_text_decode_as(raw.bytes, raw.length, encoding, input_name(path), &text->length, error);
    free(raw.bytes);
    return text->bytes != NULL;
}

static bool read_whole(const char *path, size_t limit, struct input *out, sl_error *error)
{
    return read_start(path, limit, out, error) && check_length(path, limit, out, error);
}

bool input_read_bytes(const char *path, struct input *out, sl_error *error)
{
    return read_whole(path, LIMIT, out, error);
}

bool input_read_text(const char *path, const char *encoding, struct input *out, sl_error *error)
{
    return read_whole(path, LIMIT, out, error) && input_decode(path, encoding, out, error);
}

bool input_read_prompt(const char *path, const struct arguments *arguments, struct input *out,
                       sl_error *error)
{
    return read_whole(path, limit_for(arguments->engine.budget), out, error) &&
           input_decode(path, arguments->encoding, out, error);
}

bool input_read_line(const struct arguments *arguments, struct input *out, sl_error *error)
{
    *out = (struct input){0};
    size_t limit = limit_for(arguments->engine.budget), capacity = 0;
    for (int c = 0; c != '\n' && out->length <= limit && (c = getchar()) != EOF;) {
        if (!make_room(out, &capacity, limit, error))
            return false;
        out->bytes[out->length++] = (char)c;
    }
    if (ferror(stdin))
        return fail_read(NULL, error);
    return !out->length ||
           (check_length(NULL, limit, out, error) && input_decode(NULL, arguments->encoding, out, error));
}

bool input_holds_weights(const char *path)
{
    struct stat status;
    int fd = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return false;
    char head[9] = "";
    ssize_t count = read(fd, head, sizeof head);
    close(fd);
    /* Safetensors opens with its JSON header's length, in eight bytes of which the high ones are zero. */
    return count > 0 && (memcmp(head, "GGUF", 4) == 0 || memcmp(head + 4, "\0\0\0\0{", 5) == 0);
}

bool input_append(struct input *text, const char *first, const char *second, sl_error *error)
{
    char *bytes = realloc(text->bytes, text->length + strlen(first) + strlen(second) + 1);
    if (!bytes)
        return FAIL_MEMORY(error);
    *text = (struct input){bytes, (size_t)(stpcpy(stpcpy(bytes + text->length, first), second) - bytes)};
    return true;
}

const char *input_gap_after(const char *text)
{
    return !*text ? "" : text[strlen(text) - 1] == '\n' ? "\n" : "\n\n";
}

bool input_compose(const char *prompt, struct input *text, sl_error *error)
{
    if (!prompt)
        return true;
    const char *place = strstr(prompt, TEXT_PLACE);
    char *whole;
    int length = place ? asprintf(&whole, "%.*s%s%s", (int)(place - prompt), prompt, text->bytes,
                                  place + strlen(TEXT_PLACE))
                       : asprintf(&whole, "%s%s%s", prompt, input_gap_after(prompt), text->bytes);
    if (length < 0)
        return FAIL_MEMORY(error);
    free(text->bytes);
    *text = (struct input){whole, (size_t)length};
    return true;
}
