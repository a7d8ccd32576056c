/* A shelf in one file with no name, so the system frees it however the process ends. Only memory knows which
 * page lies where, and no token is written. A page takes the first gap that fits, and the file shrinks by
 * losing whatever lies at its end. */
#include "kv/prefix/disk.h"

#include "base/temporary.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RECORD_LIMIT = 16384 };

struct record {
    struct page_id id;
    uint64_t offset, stamp, checksum;
    unsigned kind;
};

struct temporary_shelf {
    struct prefix_disk disk;
    struct temporary file;
    uint64_t file_bytes;
    size_t count;
    struct record records[RECORD_LIMIT]; /* in the order of their offsets */
    uint8_t piece[PREFIX_DISK_PIECE];
};

_Static_assert(sizeof(struct temporary_shelf) + PREFIX_DISK_PIECE <= PREFIX_DISK_BYTES,
               "the plan counts on this");

static uint64_t span_of(const struct temporary_shelf *self, unsigned kind)
{
    return round_up(page_bytes(self->disk.kv->layout, kind), TEMPORARY_BLOCK);
}

/* Where the records before number `index` end. */
static uint64_t end_before(const struct temporary_shelf *self, size_t index)
{
    return index ? self->records[index - 1].offset + span_of(self, self->records[index - 1].kind)
                 : TEMPORARY_BLOCK;
}

/* The index that a record would have in the first gap of `span` bytes, which may be after the last. */
static size_t first_gap(const struct temporary_shelf *self, uint64_t span)
{
    size_t index = 0;
    while (index < self->count && self->records[index].offset - end_before(self, index) < span)
        index++;
    return index;
}

static struct record *find(struct temporary_shelf *self, const struct page_label *label, unsigned kind)
{
    struct page_id id = page_label_id(label);
    for (struct record *record = self->records; record < self->records + self->count; record++)
        if (record->id.low == id.low && record->id.high == id.high && record->kind == kind)
            return record;
    return NULL;
}

static void forget(struct temporary_shelf *self, struct record *record)
{
    memmove(record, record + 1, (size_t)(self->records + --self->count - record) * sizeof *record);
}

static void forget_oldest(struct temporary_shelf *self)
{
    struct record *oldest = self->records;
    for (struct record *record = self->records; record < self->records + self->count; record++)
        oldest = record->stamp < oldest->stamp ? record : oldest;
    forget(self, oldest);
}

static bool shrink(struct prefix_disk *disk, uint64_t bytes)
{
    struct temporary_shelf *self = (struct temporary_shelf *)disk;
    while (self->count && end_before(self, self->count) + bytes > self->file_bytes)
        self->count--;
    uint64_t end = end_before(self, self->count);
    if (end == self->file_bytes || ftruncate(disk->fd, (off_t)end) != 0)
        return false;
    self->file_bytes = end;
    return true;
}

static bool write_page(struct prefix_disk *disk, const struct page_label *label, const struct page *page,
                       uint64_t stamp, sl_error *error)
{
    struct temporary_shelf *self = (struct temporary_shelf *)disk;
    prefix_disk_restore_reserve(disk);
    uint64_t span = span_of(self, page->kind), allowance = prefix_disk_allowance(disk, self->file_bytes);
    if (!prefix_disk_check_room(disk, TEMPORARY_BLOCK + span, allowance, error))
        return false;
    size_t index = first_gap(self, span);
    for (; self->count == RECORD_LIMIT || end_before(self, index) + span > allowance;
         index = first_gap(self, span))
        forget_oldest(self);

    struct record record = {page_label_id(label), end_before(self, index), stamp, .kind = page->kind};
    self->file_bytes = MAX(self->file_bytes, record.offset + span);
    if (!prefix_disk_copy_out(disk, page, disk->fd, record.offset, &record.checksum))
        return prefix_disk_fail_write(disk, errno, error);
    struct record *at = self->records + index;
    memmove(at + 1, at, (self->count++ - index) * sizeof *at);
    *at = record;
    return true;
}

static bool read_page(struct prefix_disk *disk, const struct page_label *label, struct page *page,
                      sl_error *error)
{
    struct temporary_shelf *self = (struct temporary_shelf *)disk;
    struct record *record = find(self, label, page->kind);
    if (record && prefix_disk_copy_in(disk, page, disk->fd, record->offset, record->checksum))
        return true;
    if (record)
        forget(self, record);
    return FAIL(error, SL_ERROR_FORMAT,
                "a page of the temporary file in %s is damaged or gone; its tokens are computed again",
                disk->path);
}

static bool touch_page(struct prefix_disk *disk, const struct page_label *label, unsigned kind,
                       uint64_t stamp)
{
    struct record *record = find((struct temporary_shelf *)disk, label, kind);
    if (record)
        record->stamp = stamp;
    return record != NULL;
}

static void remove_page(struct prefix_disk *disk, const struct page_label *label, unsigned kind)
{
    struct temporary_shelf *self = (struct temporary_shelf *)disk;
    struct record *record = find(self, label, kind);
    if (record)
        forget(self, record);
}

static void close_shelf(struct prefix_disk *disk)
{
    temporary_close(&((struct temporary_shelf *)disk)->file);
    free(disk);
}

struct prefix_disk *prefix_disk_temporary_open(uint64_t limit, struct kv_cache *kv, sl_error *error)
{
    struct temporary_shelf *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    if (!temporary_create(&self->file, (struct disk_rival){0}, error)) {
        close_shelf(&self->disk);
        return NULL;
    }
    self->file_bytes = TEMPORARY_BLOCK;
    self->disk = (struct prefix_disk){.kv = kv,
                                      .path = self->file.folder,
                                      .fd = self->file.fd,
                                      .limit = limit,
                                      .piece = self->piece,
                                      .write = write_page,
                                      .read = read_page,
                                      .touch = touch_page,
                                      .remove = remove_page,
                                      .shrink = shrink,
                                      .close = close_shelf};
    return &self->disk;
}
