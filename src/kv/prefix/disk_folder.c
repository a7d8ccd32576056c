/* Prefix pages in a folder: a file for each page, named after the whole text that leads to it. There is no
 * index, so any file may be deleted at any time.
 *
 * Several processes may share the folder. A lock file serializes their writes, and also holds a tally
 * of the pages' bytes. Removing a page leaves the tally too high, which only hastens the next recount. */
#include "kv/prefix/disk.h"

#include "base/file.h"
#include "base/os/os.h"
#include "base/staged.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define SUFFIX ".slpage"

/* Raise the version when a file's layout changes, or a page's. */
enum { FOLDER_VERSION = 3, KEY_DIGITS = 16, LOCK_WAIT_SECONDS = 5 };

struct page_file_header {
    char magic[8];
    uint32_t version, kind;
    uint64_t key, bytes;
    struct page_label label;
    uint64_t checksum; /* of the rest of the file */
};

struct folder_disk {
    struct prefix_disk disk;
    char *path;
    DIR *folder;
    uint64_t key;
    bool counted; /* a tally that a crash left may be too low, so each process counts the files once */
    uint8_t piece[PREFIX_DISK_PIECE];
};

struct page_file_name {
    char text[80];
};

struct listed_page {
    struct page_file_name name;
    uint64_t stamp, bytes;
};

struct listed_pages ARRAY_OF(struct listed_page);

static struct page_file_name page_name(const struct folder_disk *self, const struct page_label *label,
                                       unsigned kind)
{
    struct page_file_name name;
    struct page_id id = page_label_id(label);
    snprintf(name.text, sizeof name.text, "%016" PRIx64 "-%08x-%016" PRIx64 "%016" PRIx64 "-%c" SUFFIX,
             self->key, label->depth, id.high, id.low, '0' + kind);
    return name;
}

/* Each user has pages, and so a tally, of their own. */
static struct page_file_name lock_name(void)
{
    struct page_file_name name;
    snprintf(name.text, sizeof name.text, "slpage-%u.lock", (unsigned)geteuid());
    return name;
}

/* Listing and trimming */

/* The folder may hold the user's other files, which must never be trimmed. */
static bool is_page_name(const char *name)
{
    return strspn(name, "0123456789abcdef") == KEY_DIGITS && strlen(name) < sizeof(struct page_file_name) &&
           path_ends_with(name, SUFFIX);
}

static bool next_page_file(DIR *folder, struct listed_page *file)
{
    for (const struct dirent *found; (found = readdir(folder));) {
        struct stat status;
        if (!is_page_name(found->d_name) ||
            fstatat(dirfd(folder), found->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
            !S_ISREG(status.st_mode) || status.st_uid != geteuid())
            continue;
        *file = (struct listed_page){.stamp = (uint64_t)status.st_mtim.tv_sec * 1000000 +
                                              (uint64_t)status.st_mtim.tv_nsec / 1000,
                                     .bytes = (uint64_t)status.st_size};
        memcpy(file->name.text, found->d_name, strlen(found->d_name));
        return true;
    }
    return false;
}

static uint64_t count_bytes(DIR *folder)
{
    uint64_t bytes = 0;
    rewinddir(folder);
    for (struct listed_page file; next_page_file(folder, &file);)
        bytes += file.bytes;
    return bytes;
}

static struct listed_pages list_page_files(DIR *folder, int (*order)(const void *, const void *))
{
    struct listed_pages files = {0};
    rewinddir(folder);
    for (struct listed_page file; next_page_file(folder, &file);)
        if (!ARRAY_PUSH(&files, file, &(sl_error){0}))
            break;
    if (files.count)
        qsort(files.items, files.count, sizeof *files.items, order);
    return files;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct listed_page *)a)->name.text, ((const struct listed_page *)b)->name.text);
}

static int oldest_first(const void *left, const void *right)
{
    const struct listed_page *a = left, *b = right;
    return (a->stamp > b->stamp) - (a->stamp < b->stamp);
}

/* Removes the oldest pages until `bytes` are freed. Returns the bytes freed. */
static uint64_t trim(DIR *folder, uint64_t bytes)
{
    struct listed_pages files = list_page_files(folder, oldest_first);
    uint64_t freed = 0;
    for (size_t i = 0; i < files.count && freed < bytes; i++)
        if (unlinkat(dirfd(folder), files.items[i].name.text, 0) == 0)
            freed += files.items[i].bytes;
    free(files.items);
    return freed;
}

static bool shrink(struct prefix_disk *disk, uint64_t bytes)
{
    return trim(((struct folder_disk *)disk)->folder, bytes) > 0;
}

/* Reading */

static struct page_file_header header_for(const struct folder_disk *self, const struct page_label *label,
                                          unsigned kind)
{
    struct page_file_header header = {.magic = "SLPAGE",
                                      .version = FOLDER_VERSION,
                                      .kind = kind,
                                      .key = self->key,
                                      .bytes = page_bytes(self->disk.kv->layout, kind),
                                      .label = {label->parent, label->depth, .count = label->count}};
    memcpy(header.label.tokens, label->tokens, label->count * sizeof *label->tokens);
    return header;
}

/* Returns the descriptor, or -1 unless the header is exactly what this cache would write under this name. */
static int open_page(struct folder_disk *self, const struct page_file_name *name,
                     struct page_file_header *header)
{
    int fd = openat(self->disk.fd, name->text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return -1;
    disk_limit_caching(fd);
    if (file_read_at(fd, name->text, 0, header, sizeof *header, &(sl_error){0}) &&
        header->kind < PAGE_KINDS && header->label.count && header->label.count <= PAGE_TOKENS) {
        struct page_file_header expected = header_for(self, &header->label, header->kind);
        if (memcmp(header, &expected, offsetof(struct page_file_header, checksum)) == 0 && expected.bytes &&
            strcmp(page_name(self, &header->label, header->kind).text, name->text) == 0)
            return fd;
    }
    close(fd);
    return -1;
}

static void list_pages(struct prefix_disk *disk, prefix_disk_visitor *visit, void *context)
{
    struct folder_disk *self = (struct folder_disk *)disk;
    struct listed_pages files = list_page_files(self->folder, by_name);
    for (size_t i = 0; i < files.count; i++) {
        const struct listed_page *file = &files.items[i];
        struct page_file_header header;
        int fd =
            strtoull(file->name.text, NULL, 16) == self->key ? open_page(self, &file->name, &header) : -1;
        if (fd < 0)
            continue;
        close(fd);
        visit(context, &header.label, header.kind, file->stamp);
    }
    free(files.items);
}

static void remove_page(struct prefix_disk *disk, const struct page_label *label, unsigned kind)
{
    unlinkat(disk->fd, page_name((struct folder_disk *)disk, label, kind).text, 0);
}

static bool read_page(struct prefix_disk *disk, const struct page_label *label, struct page *page,
                      sl_error *error)
{
    struct folder_disk *self = (struct folder_disk *)disk;
    struct page_file_name name = page_name(self, label, page->kind);
    struct page_file_header header;
    int fd = open_page(self, &name, &header);
    bool ok = fd >= 0 && prefix_disk_copy_in(disk, page, fd, sizeof header, header.checksum);
    if (fd >= 0)
        close(fd);
    if (!ok)
        remove_page(disk, label, page->kind);
    return ok || FAIL(error, SL_ERROR_FORMAT, "%s/%s is damaged or gone; its tokens are computed again",
                      disk->path, name.text);
}

/* Writing */

static bool touch_page(struct prefix_disk *disk, const struct page_label *label, unsigned kind,
                       uint64_t stamp)
{
    struct page_file_name name = page_name((struct folder_disk *)disk, label, kind);
    struct timespec when = {(time_t)(stamp / 1000000), (long)(stamp % 1000000 * 1000)};
    return utimensat(disk->fd, name.text, (struct timespec[]){when, when}, AT_SYMLINK_NOFOLLOW) == 0;
}

/* The wait times out, since the holder may be a stopped process. */
static bool take_lock(const struct prefix_disk *disk, int lock, sl_error *error)
{
    double deadline = os_seconds() + LOCK_WAIT_SECONDS;
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (os_seconds() > deadline)
            return FAIL(error, SL_ERROR_IO,
                        "another process keeps %s locked; resume or end it, or choose another --cache-dir",
                        disk->path);
        usleep(1000);
    }
    return true;
}

/* Makes room for a file of `bytes`, and adds it to the tally. */
static bool claim_room(struct folder_disk *self, int lock, uint64_t bytes, sl_error *error)
{
    struct prefix_disk *disk = &self->disk;
    uint64_t held;
    if (!self->counted || pread(lock, &held, sizeof held, 0) != sizeof held ||
        held > saturating_sub(prefix_disk_allowance(disk, held), bytes))
        held = count_bytes(self->folder);
    uint64_t allowance = prefix_disk_allowance(disk, held);
    if (!prefix_disk_check_room(disk, bytes, allowance, error))
        return false;
    /* It frees a tenth more than is needed, so that the folder is seldom listed. */
    if (held + bytes > allowance)
        held = saturating_sub(held, trim(self->folder, held + bytes - allowance + allowance / 10));
    held += bytes;
    self->counted = pwrite(lock, &held, sizeof held, 0) == sizeof held;
    return self->counted || prefix_disk_fail_write(disk, errno, error);
}

static bool write_file(struct folder_disk *self, struct page_file_header header, const struct page *page,
                       uint64_t stamp, sl_error *error)
{
    struct prefix_disk *disk = &self->disk;
    struct path_text path = path_join(disk->path, page_name(self, &header.label, header.kind).text);
    /* The temporary name is a page's too, so that a file left by a killed process is counted and trimmed. */
    struct path_text prefix = path_format("%s/%016" PRIx64 "-", disk->path, self->key);
    /* There is no fsync, since the checksum reveals a page that a crash has damaged. */
    struct staged_options options = {.mode = 0600,
                                     .temp_prefix = prefix.text,
                                     .temp_suffix = SUFFIX,
                                     .skip_sync = true,
                                     .modified_us = stamp};
    struct staged file;
    bool ok = staged_create(&file, path.text, options, error) &&
              prefix_disk_copy_out(disk, page, file.fd, sizeof header, &header.checksum) &&
              staged_write(&file, 0, &header, sizeof header, error) && staged_commit(&file, true, error);
    int cause = errno;
    staged_close(&file);
    return ok || prefix_disk_fail_write(disk, cause, error);
}

static bool write_page(struct prefix_disk *disk, const struct page_label *label, const struct page *page,
                       uint64_t stamp, sl_error *error)
{
    struct folder_disk *self = (struct folder_disk *)disk;
    struct page_file_header header = header_for(self, label, page->kind);
    int lock = openat(disk->fd, lock_name().text, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (lock < 0)
        return prefix_disk_fail_write(disk, errno, error);
    bool ok = take_lock(disk, lock, error) && claim_room(self, lock, sizeof header + header.bytes, error) &&
              write_file(self, header, page, stamp, error);
    close(lock);
    return ok;
}

/* Opening */

static void close_disk(struct prefix_disk *disk)
{
    struct folder_disk *self = (struct folder_disk *)disk;
    if (self->folder)
        closedir(self->folder);
    free(self->path);
    free(self);
}

struct prefix_disk *prefix_disk_folder_open(const char *path, uint64_t limit, uint64_t key,
                                            struct kv_cache *kv, sl_error *error)
{
    struct folder_disk *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    self->key = key;
    self->path = string_format(error, "%s", path);
    if (self->path && path_make_private_folder(path, "choose another with --cache-dir", error)) {
        self->folder = opendir(path);
        if (!self->folder)
            error_set(error, SL_ERROR_IO, "cannot open %s: %s; choose another with --cache-dir", path,
                      strerror(errno));
    }
    if (!self->folder) {
        close_disk(&self->disk);
        return NULL;
    }
    self->disk = (struct prefix_disk){.kv = kv,
                                      .path = self->path,
                                      .fd = dirfd(self->folder),
                                      .limit = limit,
                                      .piece = self->piece,
                                      .list = list_pages,
                                      .write = write_page,
                                      .read = read_page,
                                      .touch = touch_page,
                                      .remove = remove_page,
                                      .shrink = shrink,
                                      .close = close_disk};
    uint64_t held = count_bytes(self->folder);
    trim(self->folder, saturating_sub(held, prefix_disk_allowance(&self->disk, held)));
    return &self->disk;
}

/* The first version had no lock file. If there is one, the user has named the folder as a --cache-dir. */
void prefix_disk_remove_obsolete(const sl_observer *observer)
{
    struct path_text path;
    if (!path_user_folder(USER_CACHE, &path, &(sl_error){0}))
        return;
    path = path_join(path.text, "prefixes");
    DIR *folder = path_is_in(path.text, lock_name().text) ? NULL : opendir(path.text);
    if (!folder)
        return;
    if (trim(folder, UINT64_MAX))
        observer_notice(observer, "removed the conversations that an earlier Sluice had cached in %s",
                        path.text);
    closedir(folder);
}
