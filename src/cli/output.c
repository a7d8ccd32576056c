#include "cli/output.h"

#include "cli/failure.h"
#include "cli/file_name.h"
#include "cli/input.h"
#include "cli/system.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CACHED_LIMIT = 1 << 20 };

static bool same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool is_path(const struct stat *file, const char *path)
{
    struct stat other;
    return stat(path, &other) == 0 && same_file(file, &other);
}

bool output_is_descriptor(const char *path, int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && is_path(&file, path);
}

struct path {
    char text[PATH_MAX];
};

static struct path folder_of(const char *path)
{
    struct path copy, folder;
    snprintf(copy.text, sizeof copy.text, "%s", path);
    snprintf(folder.text, sizeof folder.text, "%s", dirname(copy.text));
    return folder;
}

bool output_is_in_folder(const char *path, const char *folder)
{
    struct stat status;
    return stat(folder, &status) == 0 && is_path(&status, folder_of(path).text);
}

bool output_make_folder(const char *path, unsigned mode, sl_error *error)
{
    struct path inside;
    snprintf(inside.text, sizeof inside.text, "%s/.", path);
    int cause = 0;
    for (char *slash = inside.text; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        cause = mkdir(inside.text, mode) == 0 || errno == EEXIST ? 0 : cause ? cause : errno;
    }
    return access(inside.text, W_OK) == 0 ||
           FAIL(error, SL_ERROR_IO, "cannot write in the folder %s: %s; choose another", path,
                strerror(cause ? cause : errno));
}

static bool is_in_checkpoint(const struct stat *file, const char *folder)
{
    static const char *const names[] = {
        "config.json",         "generation_config.json", "model.safetensors.index.json",
        "tokenizer.json",      "tokenizer_config.json",  "special_tokens_map.json",
        "tokenizer.model",     "added_tokens.json",      "vocab.json",
        "chat_template.jinja", "chat_template.json",     "merges.txt",
    };
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool found = false;
    struct stat other;
    if (fstatat(fd, names[0], &other, 0) == 0)
        for (size_t i = 0; i < sizeof names / sizeof *names && !found; i++)
            found = fstatat(fd, names[i], &other, 0) == 0 && same_file(file, &other);
    close(fd);
    return found;
}

bool output_check(const char *path, const char *model, const char *prompt_file, sl_error *error)
{
    struct stat file;
    if (!path || stat(path, &file) != 0 || !S_ISREG(file.st_mode))
        return true;
    if (input_is_standard(prompt_file) ? output_is_descriptor(path, STDIN_FILENO)
                                       : is_path(&file, prompt_file))
        return FAIL_USAGE(error, "%s holds the prompt; write to another file", path);
    /* A hub name does not say where its files are, so any model's files are spared. */
    if (is_path(&file, model) || input_holds_weights(path) || is_in_checkpoint(&file, model) ||
        is_in_checkpoint(&file, folder_of(path).text))
        return FAIL_USAGE(error, "%s is part of a model; write to another file", path);
    return true;
}

static bool fail_write(struct output *output, sl_error *error)
{
    int cause = output->cause = errno;
    if (console_interrupted() || (cause == EPIPE && output_is_descriptor(output->path, STDOUT_FILENO)))
        return FAIL_CANCELLED(error);
    return FAIL(error, SL_ERROR_IO, "cannot write %s: %s; %schoose another path", output->path,
                strerror(cause), cause == ENOSPC || cause == EDQUOT ? "make room, or " : "");
}

/* realpath for a file that may not exist yet. */
static char *resolve(const char *path)
{
    char *resolved = realpath(path, NULL);
    if (resolved || errno != ENOENT || path[strlen(path) - 1] == '/')
        return resolved;
    struct path folder;
    if (!realpath(folder_of(path).text, folder.text) ||
        asprintf(&resolved, "%s/%s", folder.text, file_name(path)) < 0)
        return NULL;
    return resolved;
}

/* A file with no name vanishes however the program ends. Not every file system can make one. */
static int open_temporary(struct output *output)
{
    output->target = resolve(output->path);
    if (!output->target)
        return -1;
    struct path folder = folder_of(output->target);
    if (asprintf(&output->temporary, "%s/.sluice-%ld-%p", folder.text, (long)getpid(), (void *)output) < 0) {
        output->temporary = NULL;
        return -1;
    }
    int fd = system_open_unnamed(folder.text);
    if (fd < 0) {
        fd = open(output->temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
        output->named = fd >= 0;
    }
    return fd;
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static int open_descriptor(struct output *output)
{
    const char *path = output->path;
    /* Opened anew, a redirected stream would have its own offset and write over the text. */
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
        if (output_is_descriptor(path, fd))
            return dup(fd);

    struct stat old;
    if (stat(path, &old) != 0)
        return open_temporary(output);
    if (!S_ISREG(old.st_mode) || starts_with(path, "/dev/fd/") || starts_with(path, DESCRIPTORS))
        return open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    int fd = access(path, W_OK) == 0 ? open_temporary(output) : -1;
    if (fd >= 0)
        fchmod(fd, old.st_mode & 0777);
    return fd;
}

bool output_open(struct output *out, const char *path, sl_error *error)
{
    *out = (struct output){.path = path};
    if (!path)
        return true;
    int fd = open_descriptor(out);
    if (fd < 0)
        return fail_write(out, error);
    system_cache_sparingly(fd);
    out->stream = fdopen(fd, "w");
    if (!out->stream) {
        close(fd);
        return FAIL_MEMORY(error);
    }
    return true;
}

bool output_flush(struct output *output, sl_error *error)
{
    int fd = fileno(output->stream);
    if (fflush(output->stream) != 0 || ferror(output->stream) || !system_sync(fd))
        return fail_write(output, error);
    system_drop_pages(fd);
    output->cached = 0;
    return true;
}

bool output_write(struct output *output, const void *bytes, size_t length, sl_error *error)
{
    output->cached += length;
    if (fwrite(bytes, 1, length, output->stream) != length)
        return fail_write(output, error);
    return output->cached < CACHED_LIMIT || output_flush(output, error);
}

static bool replace_target(struct output *output)
{
    char self[sizeof DESCRIPTORS + 16];
    snprintf(self, sizeof self, DESCRIPTORS "%d", fileno(output->stream));
    if (!output->named && linkat(AT_FDCWD, self, AT_FDCWD, output->temporary, AT_SYMLINK_FOLLOW) != 0)
        return false;
    output->named = rename(output->temporary, output->target) != 0;
    return !output->named;
}

bool output_commit(struct output *output, sl_error *error)
{
    return !output->stream || (output_flush(output, error) &&
                               (!output->target || replace_target(output) || fail_write(output, error)));
}

void output_close(struct output *output)
{
    if (output->stream)
        fclose(output->stream);
    if (output->named)
        unlink(output->temporary);
    free(output->temporary);
    free(output->target);
}
