#include "base/cache_file.h"

#include "base/file.h"
#include "base/staged.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

enum { STALE_SECONDS = 30 * 24 * 3600 };

struct cache_header {
    char magic[8];
    uint32_t version, file_bytes;
    uint64_t key, checksum;
};

static struct cache_header header_for(struct cache_file spec, const void *contents)
{
    struct cache_header header = {.version = spec.version,
                                  .file_bytes = sizeof header + spec.bytes,
                                  .key = spec.key,
                                  .checksum = XXH3_64bits(contents, spec.bytes)};
    memcpy(header.magic, spec.magic, sizeof header.magic);
    return header;
}

static char *path_in(const char *folder, struct cache_file spec)
{
    return folder ? string_format(&(sl_error){0}, "%s/%s-%016" PRIx64, folder, spec.name, spec.key) : NULL;
}

static bool is_fresh(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && llabs((long long)(time(NULL) - status.st_mtime)) < STALE_SECONDS;
}

bool cache_file_load(struct cache_file spec, void *contents)
{
    sl_error ignored;
    char *folder = path_user_file(USER_CACHE, "", &ignored), *path = path_in(folder, spec);
    struct string file = {0};
    size_t file_bytes = sizeof(struct cache_header) + spec.bytes;
    bool ok =
        path && is_fresh(path) && file_read(path, file_bytes, &file, &ignored) && file.count == file_bytes;
    if (ok) {
        struct cache_header expected = header_for(spec, file.items + sizeof expected);
        ok = memcmp(file.items, &expected, sizeof expected) == 0;
        if (ok)
            memcpy(contents, file.items + sizeof expected, spec.bytes);
    }
    free(file.items);
    free(path);
    free(folder);
    return ok;
}

static void remove_stale(const char *folder, const char *name)
{
    sl_error ignored;
    struct names names = {0};
    path_list(folder, &names, &ignored);
    for (size_t i = 0; i < names.count; i++) {
        bool ours = text_starts_with(names.items[i], name) && names.items[i][strlen(name)] == '-';
        char *path = ours ? path_join(folder, names.items[i], &ignored) : NULL;
        if (path && !is_fresh(path))
            unlink(path);
        free(path);
    }
    names_free(&names);
}

void cache_file_save(struct cache_file spec, const void *contents)
{
    sl_error ignored;
    char *folder = path_user_file(USER_CACHE, "", &ignored), *path = path_in(folder, spec);
    char *temp_prefix = path ? string_format(&ignored, "%s.", path) : NULL;
    struct cache_header header = header_for(spec, contents);
    struct string file = {0};
    if (temp_prefix && string_append(&file, &header, sizeof header, &ignored) &&
        string_append(&file, contents, spec.bytes, &ignored)) {
        path_make_parents(path, 0700);
        remove_stale(folder, spec.name);
        staged_save(path, file.items, file.count,
                    (struct staged_options){.mode = 0600, .temp_prefix = temp_prefix}, &ignored);
    }
    free(file.items);
    free(temp_prefix);
    free(path);
    free(folder);
}
