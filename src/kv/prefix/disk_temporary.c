/* Prefix pages in one file with no name, so the system frees it however the process ends. The index is only
 * in memory, and no token is written to disk. A page takes the first gap that fits, and the file shrinks by
 * dropping the pages at its end. */
#include "kv/prefix/disk.h"

#include "base/temporary.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RECORD_LIMIT = 16384 };

struct page_record {
    struct page_id id;
    uint64_t offset, stamp, checksum;
    unsigned kind;
};

struct temporary_disk {
    struct prefix_disk disk;
    struct temporary file;
    uint64_t file_bytes;
    size_t count;
    struct page_record records[RECORD_LIMIT]; /* in the order of their offsets */
    uint8_t piece[PREFIX_DISK_PIECE];
};

_Static_assert(sizeof(struct temporary_disk) + PREFIX_DISK_PIECE <= PREFIX_DISK_BYTES,
               "the memory plan reserves PREFIX_DISK_BYTES for this");

static uint64_t record_bytes(const struct temporary_disk *self, unsigned kind)
{
    return round_up(page_bytes(self->disk.kv->layout, kind), TEMPORARY_BLOCK);
}

/* Where the records before number `index` end. */
static uint64_t end_before(const struct temporary_disk *self, size_t index)
{
    return index ? self->records[index - 1].offset + record_bytes(self, self->records[index - 1].kind)
                 : TEMPORARY_BLOCK;
}

/* The index that a record would have in the first gap of this size, which may be after the last. */
static size_t first_gap(const struct temporary_disk *self, uint64_t bytes)
{
    size_t index = 0;
    while (index < self->count && self->records[index].offset - end_before(self, index) < bytes)
        index++;
    return index;
}

static struct page_record *find_record(struct temporary_disk *self, const struct page_label *label,
                                       unsigned kind)
{
    struct page_id id = page_label_id(label);
    for (struct page_record *record = self->records; record < self->records + self->count; record++)
        if (record->id.low == id.low && record->id.high == id.high && record->kind == kind)
            return record;
    return NULL;
}

static void remove_record(struct temporary_disk *self, struct page_record *record)
{
    if (!record)
        return;
    self->count--;
    memmove(record, record + 1, (size_t)(self->records + self->count - record) * sizeof *record);
}

static void remove_oldest(struct temporary_disk *self)
{
    struct page_record *oldest = self->records;
    for (struct page_record *record = self->records; record < self->records + self->count; record++)
        oldest = record->stamp < oldest->stamp ? record : oldest;
    remove_record(self, oldest);
}

static bool shrink(struct prefix_disk *disk, uint64_t bytes)
{
    struct temporary_disk *self = (struct temporary_disk *)disk;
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
    struct temporary_disk *self = (struct temporary_disk *)disk;
    prefix_disk_restore_reserve(disk);
    uint64_t bytes = record_bytes(self, page->kind);
    uint64_t allowance = prefix_disk_allowance(disk, self->file_bytes);
    if (!prefix_disk_check_room(disk, TEMPORARY_BLOCK + bytes, allowance, error))
        return false;
    size_t index = first_gap(self, bytes);
    while (self->count == RECORD_LIMIT || end_before(self, index) + bytes > allowance) {
        remove_oldest(self);
        index = first_gap(self, bytes);
    }

    struct page_record record = {page_label_id(label), .offset = end_before(self, index), .stamp = stamp,
                                 .kind = page->kind};
    self->file_bytes = MAX(self->file_bytes, record.offset + bytes);
    if (!prefix_disk_copy_out(disk, page, disk->fd, record.offset, &record.checksum))
        return prefix_disk_fail_write(disk, errno, error);
    struct page_record *at = self->records + index;
    memmove(at + 1, at, (self->count - index) * sizeof *at);
    *at = record;
    self->count++;
    return true;
}

static bool read_page(struct prefix_disk *disk, const struct page_label *label, struct page *page,
                      sl_error *error)
{
    struct temporary_disk *self = (struct temporary_disk *)disk;
    struct page_record *record = find_record(self, label, page->kind);
    if (record && prefix_disk_copy_in(disk, page, disk->fd, record->offset, record->checksum))
        return true;
    remove_record(self, record);
    return FAIL(error, SL_ERROR_FORMAT,
                "a page of the temporary file in %s is damaged or gone; its tokens are computed again",
                disk->path);
}

static bool touch_page(struct prefix_disk *disk, const struct page_label *label, unsigned kind,
                       uint64_t stamp)
{
    struct page_record *record = find_record((struct temporary_disk *)disk, label, kind);
    if (record)
        record->stamp = stamp;
    return record != NULL;
}

static void remove_page(struct prefix_disk *disk, const struct page_label *label, unsigned kind)
{
    struct temporary_disk *self = (struct temporary_disk *)disk;
    remove_record(self, find_record(self, label, kind));
}

static void close_disk(struct prefix_disk *disk)
{
    temporary_close(&((struct temporary_disk *)disk)->file);
    free(disk);
}

struct prefix_disk *prefix_disk_temporary_open(uint64_t limit, struct kv_cache *kv, sl_error *error)
{
    struct temporary_disk *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    if (!temporary_create(&self->file, (struct disk_rival){0}, error)) {
        close_disk(&self->disk);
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
                                      .close = close_disk};
    return &self->disk;
}
