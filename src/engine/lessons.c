#include "engine/lessons.h"

#include "base/file.h"
#include "base/path.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#define PREFIX "costs-"

enum { LESSONS_VERSION = 2, STALE_SECONDS = 30 * 24 * 3600 };

/* The file. It never leaves the machine, so it has the machine's own layout. */
struct record {
    char magic[8];
    uint32_t version, size;
    uint64_t key, checksum;
    struct lessons lessons;
};

void lessons_init(struct lessons *lessons)
{
    memset(lessons, 0, sizeof *lessons);
    odds_init(&lessons->greedy.odds);
    odds_init(&lessons->sampled.odds);
}

static struct record header_for(uint64_t key, const struct lessons *lessons)
{
    return (struct record){"SLCOSTS", LESSONS_VERSION, sizeof(struct record), key,
                           .checksum = XXH3_64bits(lessons, sizeof *lessons)};
}

static char *path_in(const char *folder, uint64_t key)
{
    return folder ? string_format(&(sl_error){0}, "%s/" PREFIX "%016" PRIx64, folder, key) : NULL;
}

static bool is_fresh(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && llabs((long long)(time(NULL) - status.st_mtime)) < STALE_SECONDS;
}

bool lessons_load(struct lessons *lessons, uint64_t key)
{
    sl_error ignored;
    char *folder = path_user_cache(&ignored), *path = path_in(folder, key);
    struct string bytes = {0};
    bool ok = path && is_fresh(path) && file_read(path, sizeof(struct record), &bytes, &ignored) &&
              bytes.count == sizeof(struct record);
    if (ok) {
        const struct record *record = (const struct record *)bytes.items;
        struct record expected = header_for(key, &record->lessons);
        ok = memcmp(bytes.items, (const char *)&expected, offsetof(struct record, lessons)) == 0;
        if (ok)
            *lessons = record->lessons;
    }
    free(bytes.items);
    free(path);
    free(folder);
    return ok;
}

static void remove_stale(const char *folder)
{
    sl_error ignored;
    struct names names = {0};
    path_list(folder, &names, &ignored);
    for (size_t i = 0; i < names.count; i++) {
        bool ours = strncmp(names.items[i], PREFIX, strlen(PREFIX)) == 0;
        char *path = ours ? path_join(folder, names.items[i], &ignored) : NULL;
        if (path && !is_fresh(path))
            unlink(path);
        free(path);
    }
    names_free(&names);
}

void lessons_save(const struct lessons *lessons, uint64_t key)
{
    sl_error ignored;
    char *folder = path_user_cache(&ignored), *path = path_in(folder, key);
    char *pattern = path ? string_format(&ignored, "%s.XXXXXX", path) : NULL;
    if (pattern) {
        struct record record = header_for(key, lessons);
        memcpy(&record.lessons, lessons, sizeof *lessons);
        path_make_parents(path, 0700);
        remove_stale(folder);
        file_replace(path, pattern, &record, sizeof record, 0600);
    }
    free(pattern);
    free(path);
    free(folder);
}
