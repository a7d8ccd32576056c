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

static bool find_path(struct cache_file spec, struct path_text *path)
{
    struct path_text folder;
    if (!path_user_folder(USER_CACHE, &folder, &(sl_error){0}))
        return false;
    *path = path_format("%s/%s-%016" PRIx64, folder.text, spec.name, spec.key);
    return true;
}

static bool is_fresh(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && llabs((long long)(time(NULL) - status.st_mtime)) < STALE_SECONDS;
}

bool cache_file_load(struct cache_file spec, void *contents)
{
    struct path_text path;
    struct string file = {0};
    size_t file_bytes = sizeof(struct cache_header) + spec.bytes;
    bool ok = find_path(spec, &path) && is_fresh(path.text) &&
              file_read(path.text, file_bytes, &file, &(sl_error){0}) && file.count == file_bytes;
    if (ok) {
        struct cache_header expected = header_for(spec, file.items + sizeof expected);
        ok = memcmp(file.items, &expected, sizeof expected) == 0;
        if (ok)
            memcpy(contents, file.items + sizeof expected, spec.bytes);
    }
    free(file.items);
    return ok;
}

static void remove_stale(const char *folder, const char *name)
{
    struct names names = {0};
    path_list(folder, &names, &(sl_error){0});
    for (size_t i = 0; i < names.count; i++) {
        bool ours = text_starts_with(names.items[i], name) && names.items[i][strlen(name)] == '-';
        struct path_text path = path_join(folder, names.items[i]);
        if (ours && !is_fresh(path.text))
            unlink(path.text);
    }
    names_free(&names);
}

void cache_file_save(struct cache_file spec, const void *contents)
{
    sl_error ignored;
    struct path_text path;
    struct cache_header header = header_for(spec, contents);
    struct string file = {0};
    if (find_path(spec, &path) && string_append(&file, &header, sizeof header, &ignored) &&
        string_append(&file, contents, spec.bytes, &ignored)) {
        struct path_text prefix = path_format("%s.", path.text);
        path_make_parents(path.text, 0700);
        remove_stale(path_parent(path.text).text, spec.name);
        staged_save(path.text, file.items, file.count,
                    (struct staged_options){.mode = 0600, .temp_prefix = prefix.text}, &ignored);
    }
    free(file.items);
}
