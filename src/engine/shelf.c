#include "engine/shelf.h"

#include "base/disk.h"
#include "base/file.h"
#include "base/path.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#define SUFFIX ".slpage"

/* Raise the version when a page's layout changes, or the arithmetic that fills it. */
enum { SHELF_VERSION = 1, PIECE = 1 * MIB, KEY_DIGITS = 16 };

struct header {
    char magic[8];
    uint32_t version, kind;
    uint64_t key, bytes;
    struct page_label label;
    uint64_t checksum; /* of the rest of the file */
};

struct shelf {
    struct model *model;
    char *path;
    DIR *folder;
    uint64_t key, limit, bytes;
    uint8_t piece[PIECE];
};

struct name {
    char text[80];
};

struct entry {
    struct name name;
    uint64_t stamp, bytes;
};

struct entries ARRAY_OF(struct entry);

struct page_id page_label_id(const struct page_label *label)
{
    size_t length = offsetof(struct page_label, tokens) + label->count * sizeof *label->tokens;
    XXH128_hash_t hash = XXH3_128bits(label, length);
    return (struct page_id){hash.low64, hash.high64};
}

static struct name name_for(const struct shelf *shelf, const struct page_label *label, unsigned kind)
{
    struct name name;
    struct page_id id = page_label_id(label);
    snprintf(name.text, sizeof name.text, "%016" PRIx64 "-%08x-%016" PRIx64 "%016" PRIx64 "-%c" SUFFIX,
             shelf->key, label->depth, id.high, id.low, '0' + kind);
    return name;
}

/* The folder may hold the user's other files. */
static bool is_page_name(const char *name)
{
    return strspn(name, "0123456789abcdef") == KEY_DIGITS && strlen(name) < sizeof(struct name) &&
           path_ends_with(name, SUFFIX);
}

static struct entries list_entries(struct shelf *shelf, int (*order)(const void *, const void *))
{
    struct entries entries = {0};
    rewinddir(shelf->folder);
    for (const struct dirent *found; (found = readdir(shelf->folder));) {
        struct stat status;
        if (!is_page_name(found->d_name) ||
            fstatat(dirfd(shelf->folder), found->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
            !S_ISREG(status.st_mode) || status.st_uid != geteuid())
            continue;
        struct entry entry = {.stamp = (uint64_t)status.st_mtim.tv_sec * 1000000 +
                                       (uint64_t)status.st_mtim.tv_nsec / 1000,
                              .bytes = (uint64_t)status.st_size};
        memcpy(entry.name.text, found->d_name, strlen(found->d_name));
        if (!ARRAY_PUSH(&entries, entry, &(sl_error){0}))
            break;
    }
    if (entries.count)
        qsort(entries.items, entries.count, sizeof *entries.items, order);
    return entries;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct entry *)a)->name.text, ((const struct entry *)b)->name.text);
}

static int newest_first(const void *left, const void *right)
{
    const struct entry *a = left, *b = right;
    return (a->stamp < b->stamp) - (a->stamp > b->stamp);
}

static void trim(struct shelf *shelf, uint64_t allowed)
{
    struct entries entries = list_entries(shelf, newest_first);
    uint64_t seen = shelf->bytes = 0;
    for (size_t i = 0; i < entries.count; i++) {
        seen += entries.items[i].bytes;
        if (seen <= allowed || unlinkat(dirfd(shelf->folder), entries.items[i].name.text, 0) != 0)
            shelf->bytes += entries.items[i].bytes;
    }
    free(entries.items);
}

struct shelf *shelf_open(const char *folder, uint64_t limit, uint64_t key, struct model *model,
                         sl_error *error)
{
    struct shelf *shelf = allocate(1, sizeof *shelf, error);
    if (!shelf)
        return NULL;
    shelf->model = model;
    shelf->key = key;
    shelf->limit = limit;
    shelf->path = string_format(error, "%s", folder);
    if (shelf->path && path_make_private_folder(folder, "choose another with --cache-dir", error)) {
        shelf->folder = opendir(folder);
        if (!shelf->folder)
            error_set(error, SL_ERROR_IO, "cannot open %s: %s; choose another with --cache-dir", folder,
                      strerror(errno));
    }
    if (!shelf->folder) {
        shelf_close(shelf);
        return NULL;
    }
    trim(shelf, limit);
    return shelf;
}

void shelf_close(struct shelf *shelf)
{
    if (!shelf)
        return;
    if (shelf->folder)
        closedir(shelf->folder);
    free(shelf->path);
    free(shelf);
}

static struct header header_for(const struct shelf *shelf, const struct page_label *label, unsigned kind)
{
    struct header header = {"SLPAGE",
                            SHELF_VERSION,
                            kind,
                            shelf->key,
                            page_bytes(shelf->model->blueprint, kind),
                            .label = {label->parent, label->depth, .count = label->count}};
    memcpy(header.label.tokens, label->tokens, label->count * sizeof *label->tokens);
    return header;
}

/* Returns the descriptor, or -1 unless the header is the very one that we would write under this name. */
static int open_page(struct shelf *shelf, const struct name *name, struct header *header)
{
    int fd = openat(dirfd(shelf->folder), name->text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return -1;
    disk_cache_sparingly(fd);
    if (file_read_at(fd, name->text, 0, header, sizeof *header, &(sl_error){0}) &&
        header->kind < PAGE_KINDS && header->label.count && header->label.count <= PAGE_TOKENS) {
        struct header expected = header_for(shelf, &header->label, header->kind);
        if (memcmp(header, &expected, offsetof(struct header, checksum)) == 0 && expected.bytes &&
            strcmp(name_for(shelf, &header->label, header->kind).text, name->text) == 0)
            return fd;
    }
    close(fd);
    return -1;
}

void shelf_list(struct shelf *shelf, shelf_visitor *visit, void *context)
{
    struct entries entries = list_entries(shelf, by_name);
    for (const struct entry *entry = entries.items; entry && entry < entries.items + entries.count; entry++) {
        struct header header;
        int fd =
            strtoull(entry->name.text, NULL, 16) == shelf->key ? open_page(shelf, &entry->name, &header) : -1;
        if (fd < 0)
            continue;
        close(fd);
        visit(context, &header.label, header.kind, entry->stamp);
    }
    free(entries.items);
}

static bool set_stamp(const struct shelf *shelf, const char *name, uint64_t stamp)
{
    struct timespec when = {(time_t)(stamp / 1000000), (long)(stamp % 1000000 * 1000)};
    return utimensat(dirfd(shelf->folder), name, (struct timespec[]){when, when}, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool write_pieces(struct shelf *shelf, int fd, struct header header, const struct page *page)
{
    struct device *device = shelf->model->device;
    for (uint64_t done = 0; done < header.bytes; done += PIECE) {
        uint64_t length = MIN(header.bytes - done, PIECE);
        device->read(device, shelf->piece, buffer_at(page->data, done), length);
        if (!device->check(device, &(sl_error){0})) {
            errno = EIO;
            return false;
        }
        header.checksum = XXH3_64bits_withSeed(shelf->piece, length, header.checksum);
        if (!file_write_at(fd, sizeof header + done, shelf->piece, length))
            return false;
    }
    return file_write_at(fd, 0, &header, sizeof header);
}

bool shelf_write(struct shelf *shelf, const struct page_label *label, const struct page *page, uint64_t stamp,
                 sl_error *error)
{
    struct header header = header_for(shelf, label, page->kind);
    uint64_t bytes = sizeof header + header.bytes;
    if (bytes > shelf->limit)
        return FAIL(error, SL_ERROR_IO, "one page of this model takes %s on disk; raise --cache-size",
                    size_text(bytes).text);
    /* A tenth more than is needed, so that the folder is seldom listed. */
    if (shelf->bytes + bytes > shelf->limit)
        trim(shelf, saturating_sub(shelf->limit - bytes, shelf->limit / 10));

    /* What a killed process leaves half written is named so that trimming finds it. */
    char *draft = string_format(error, "%s/%016" PRIx64 "-XXXXXX" SUFFIX, shelf->path, shelf->key);
    if (!draft)
        return false;
    int fd = mkostemps(draft, (int)strlen(SUFFIX), O_CLOEXEC);
    if (fd >= 0)
        disk_cache_sparingly(fd);
    bool ok = fd >= 0 && write_pieces(shelf, fd, header, page) && set_stamp(shelf, path_name(draft), stamp) &&
              renameat(AT_FDCWD, draft, dirfd(shelf->folder), name_for(shelf, label, page->kind).text) == 0;
    if (!ok)
        error_set(error, SL_ERROR_IO,
                  "cannot write to %s: %s; free some space, or choose another --cache-dir", shelf->path,
                  strerror(errno));
    if (fd >= 0 && !ok)
        unlink(draft);
    if (fd >= 0)
        close(fd);
    free(draft);
    shelf->bytes += ok ? bytes : 0;
    return ok;
}

static bool read_pieces(struct shelf *shelf, int fd, const struct header *header, struct page *page)
{
    struct device *device = shelf->model->device;
    uint64_t checksum = 0;
    for (uint64_t done = 0; done < header->bytes; done += PIECE) {
        uint64_t length = MIN(header->bytes - done, PIECE);
        if (!file_read_at(fd, shelf->path, sizeof *header + done, shelf->piece, length, &(sl_error){0}))
            return false;
        checksum = XXH3_64bits_withSeed(shelf->piece, length, checksum);
        device->write(device, buffer_at(page->data, done), shelf->piece, length);
    }
    return checksum == header->checksum;
}

bool shelf_read(struct shelf *shelf, const struct page_label *label, struct page *page, sl_error *error)
{
    struct name name = name_for(shelf, label, page->kind);
    struct header header;
    int fd = open_page(shelf, &name, &header);
    bool ok = fd >= 0 && read_pieces(shelf, fd, &header, page);
    if (fd >= 0)
        close(fd);
    if (!ok)
        shelf_remove(shelf, label, page->kind);
    return ok || FAIL(error, SL_ERROR_FORMAT, "%s/%s is damaged or gone; its tokens are computed again",
                      shelf->path, name.text);
}

bool shelf_touch(struct shelf *shelf, const struct page_label *label, unsigned kind, uint64_t stamp)
{
    return set_stamp(shelf, name_for(shelf, label, kind).text, stamp);
}

void shelf_remove(struct shelf *shelf, const struct page_label *label, unsigned kind)
{
    if (unlinkat(dirfd(shelf->folder), name_for(shelf, label, kind).text, 0) == 0)
        shelf->bytes =
            saturating_sub(shelf->bytes, sizeof(struct header) + page_bytes(shelf->model->blueprint, kind));
}
