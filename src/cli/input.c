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

/* The limit is far beyond any context window. It ends the read of /dev/zero, or of a model named by mistake.
 */
enum { LIMIT_MIB = 64, LIMIT = LIMIT_MIB * MIB, MIN_READ = 4 * KIB };

/* Reading and tokenizing a prompt hold up to PROMPT_COPIES times its size. A budget that is too small for
 * MIN_LIMIT runs no model, so it is left to the library, whose refusal names a budget that works. */
enum { PROMPT_COPIES = 40, MIN_LIMIT = 512 * KIB };

static size_t limit_for(uint64_t budget)
{
    return budget ? MIN(MAX(budget / PROMPT_COPIES, MIN_LIMIT), LIMIT) : LIMIT;
}

bool input_is_stdin(const char *path)
{
    return !path || strcmp(path, "-") == 0;
}

bool input_stdin_pending(void)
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
    return input_is_stdin(path) ? "standard input" : path;
}

static bool fail_read(const char *path, sl_error *error)
{
    return FAIL(error, SL_ERROR_IO, "cannot read %s: %s; name a text file that you may read",
                input_name(path), strerror(errno));
}

static bool check_length(const char *path, size_t limit, const struct string *input, sl_error *error)
{
    if (input->count <= limit)
        return true;
    if (limit < LIMIT)
        return FAIL(error, SL_ERROR_BUDGET,
                    "%s has more than the %s that the budget has room to tokenize; give a part of it, or "
                    "raise the budget",
                    input_name(path), size_format(limit).text);
    return FAIL(error, SL_ERROR_ARGUMENT, "%s is longer than %d MiB; give a part of it", input_name(path),
                LIMIT_MIB);
}

/* Reads to the end, or fails at one byte past the limit. */
static bool drain(int fd, const char *path, size_t limit, struct string *out, sl_error *error)
{
    while (out->count <= limit) {
        size_t wanted = MIN(MAX(out->count, MIN_READ), limit + 1 - out->count);
        if (!ARRAY_RESERVE(out, wanted + 1, error))
            return false;
        if (console_interrupted())
            return FAIL_CANCELLED(error);
        ssize_t count = read(fd, out->items + out->count, wanted);
        if (count == 0)
            break;
        if (count > 0)
            out->count += (size_t)count;
        else if (errno != EINTR)
            return fail_read(path, error);
    }
    out->items[out->count] = '\0';
    return check_length(path, limit, out, error);
}

bool input_decode(const char *path, const char *encoding, struct string *text, sl_error *error)
{
    struct string raw = *text;
    *text = (struct string){0};
    text->items = sl_text_decode_as(raw.items, raw.count, encoding, input_name(path), &text->count, error);
    text->capacity = text->count;
    free(raw.items);
    return text->items != NULL;
}

bool input_read_bytes(const char *path, uint64_t budget, struct string *out, sl_error *error)
{
    size_t limit = limit_for(budget);
    *out = (struct string){0};
    if (input_is_stdin(path))
        return drain(STDIN_FILENO, path, limit, out, error);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fail_read(path, error);
    disk_limit_caching(fd);
    bool ok = drain(fd, path, limit, out, error);
    disk_drop_pages(fd, 0, 0);
    close(fd);
    return ok;
}

bool input_read_text(const char *path, const char *encoding, struct string *out, sl_error *error)
{
    return input_read_bytes(path, 0, out, error) && input_decode(path, encoding, out, error);
}

bool input_read_prompt(const char *path, const struct arguments *arguments, struct string *out,
                       sl_error *error)
{
    return input_read_bytes(path, arguments->engine.budget, out, error) &&
           input_decode(path, arguments->encoding, out, error);
}

bool input_read_line(const struct arguments *arguments, struct string *out, sl_error *error)
{
    *out = (struct string){0};
    size_t limit = limit_for(arguments->engine.budget);
    for (int c = 0; c != '\n' && out->count <= limit;) {
        c = getchar();
        if (c == EOF)
            break;
        if (!string_append(out, &(char){(char)c}, 1, error))
            return false;
    }
    if (ferror(stdin))
        return fail_read(NULL, error);
    return !out->count ||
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
    /* A safetensors file starts with its JSON header's length, in eight bytes of which the high ones are
     * zero. */
    return count > 0 && (memcmp(head, "GGUF", 4) == 0 || memcmp(head + 4, "\0\0\0\0{", 5) == 0);
}

const char *input_separator(const char *text)
{
    if (!*text)
        return "";
    return text_ends_with(text, strlen(text), "\n") ? "\n" : "\n\n";
}

bool input_compose(const char *prompt, struct string *text, sl_error *error)
{
    if (!prompt)
        return true;
    const char *place = strstr(prompt, TEXT_PLACEHOLDER);
    char *whole = place ? string_format(error, "%.*s%s%s", (int)(place - prompt), prompt, text->items,
                                        place + strlen(TEXT_PLACEHOLDER))
                        : string_format(error, "%s%s%s", prompt, input_separator(prompt), text->items);
    if (!whole)
        return false;
    free(text->items);
    *text = (struct string){whole, strlen(whole), strlen(whole) + 1};
    return true;
}
