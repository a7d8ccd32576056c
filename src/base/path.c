#include "base/path.h"

#include "base/os/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Whether the name is there. *position is where it is or belongs. */
static bool search(const struct names *names, const char *name, size_t *position)
{
    size_t low = 0, high = names->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(names->items[middle], name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    *position = low;
    return low < names->count && strcmp(names->items[low], name) == 0;
}

bool names_add(struct names *names, const char *name, sl_error *error)
{
    size_t at;
    if (search(names, name, &at))
        return true;
    char *copy = ARRAY_RESERVE(names, 1, error) ? string_format(error, "%s", name) : NULL;
    if (!copy)
        return false;
    memmove(names->items + at + 1, names->items + at, (names->count++ - at) * sizeof *names->items);
    names->items[at] = copy;
    return true;
}

bool names_contain(const struct names *names, const char *name)
{
    size_t at;
    return search(names, name, &at);
}

void names_free(struct names *names)
{
    for (size_t i = 0; i < names->count; i++)
        free(names->items[i]);
    free(names->items);
    *names = (struct names){0};
}

struct names_summary names_summarize(const struct names *names)
{
    enum { LONGEST_NAME = 160, LONGEST_TAIL = 32 };
    struct names_summary summary = {""};
    size_t used = 0, i = 0;
    for (; i < names->count && used + 2 + LONGEST_NAME + LONGEST_TAIL < sizeof summary.text; i++)
        used += snprintf(summary.text + used, sizeof summary.text - used, "%s%.*s", i ? ", " : "",
                         LONGEST_NAME, names->items[i]);
    if (i < names->count)
        snprintf(summary.text + used, sizeof summary.text - used, " and %zu more", names->count - i);
    return summary;
}

bool path_list(const char *folder, struct names *out, sl_error *error)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return FAIL(error, errno == ENOENT ? SL_ERROR_NOT_FOUND : SL_ERROR_IO,
                    "cannot list %s: %s; check the path and its permissions", folder, strerror(errno));
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(entries));)
        ok = entry->d_name[0] == '.' || names_add(out, entry->d_name, error);
    closedir(entries);
    return ok;
}

char *path_join(const char *folder, const char *name, sl_error *error)
{
    return string_format(error, "%s%s%s", folder, path_ends_with(folder, "/") ? "" : "/", name);
}

char *path_parent(const char *path, sl_error *error)
{
    const char *slash = strrchr(path, '/');
    if (!slash)
        return string_format(error, ".");
    return string_format(error, "%.*s", slash == path ? 1 : (int)(slash - path), path);
}

char *path_user_cache(sl_error *error)
{
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (caches && *caches)
        return path_join(caches, "sluice", error);
    if (home && *home)
        return path_join(home, ".cache/sluice", error);
    error_set(
        error, SL_ERROR_ARGUMENT,
        "HOME is not set, so a temporary file has no place; point XDG_CACHE_HOME at a disk with free space");
    return NULL;
}

void path_make_parents(const char *path, unsigned mode)
{
    char parent[PATH_MAX];
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - path), path);
        mkdir(parent, mode);
    }
}

/* Whatever goes wrong in making it shows when it is looked at. */
bool path_make_private_folder(const char *folder, const char *remedy, sl_error *error)
{
    path_make_parents(folder, 0700);
    int fd =
        mkdir(folder, 0700) == 0 || errno == EEXIST ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (fd < 0)
        return FAIL(error, SL_ERROR_IO, "cannot make %s: %s; %s", folder, strerror(errno), remedy);
    bool in_memory = disk_file_system(fd).in_memory;
    close(fd);
    if (in_memory)
        return FAIL(error, SL_ERROR_IO, "%s is in memory, so a file there would break the budget; %s", folder,
                    remedy);
    return true;
}

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool path_ends_with(const char *path, const char *suffix)
{
    size_t length = strlen(path), suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(path + length - suffix_length, suffix) == 0;
}

bool path_is_same_file(const char *path, const char *other)
{
    struct stat a, b;
    return stat(path, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

bool path_is_in(const char *folder, const char *name)
{
    char path[PATH_MAX];
    struct stat status;
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && lstat(path, &status) == 0;
}

bool path_stays_inside(const char *name, size_t length)
{
    size_t start = 0;
    for (size_t at = 0; at <= length; at++) {
        if (at < length && ((unsigned char)name[at] < ' ' || name[at] == '\\'))
            return false;
        if (at < length && name[at] != '/')
            continue;
        /* A part may not be "", "." or "..". */
        if (at - start <= 2 && memcmp(name + start, "..", at - start) == 0)
            return false;
        start = at + 1;
    }
    return length < PATH_MAX;
}
