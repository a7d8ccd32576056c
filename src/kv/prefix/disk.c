#include "kv/prefix/disk.h"

#include "base/file.h"

#include <errno.h>
#include <string.h>
#include <xxhash.h>

#define REMEDY "free some space, or choose a --cache-dir on another disk"

struct page_id page_label_id(const struct page_label *label)
{
    size_t length = offsetof(struct page_label, tokens) + label->count * sizeof *label->tokens;
    XXH128_hash_t hash = XXH3_128bits(label, length);
    return (struct page_id){hash.low64, hash.high64};
}

static uint64_t reserve_of(struct disk_space space)
{
    return MIN(space.total / 4, 4 * GIB);
}

bool prefix_disk_restore_reserve(struct prefix_disk *disk)
{
    struct disk_space space = file_disk_space(disk->fd);
    return space.free < reserve_of(space) && disk->shrink(disk, reserve_of(space) - space.free);
}

bool prefix_disk_give_reserve(struct prefix_disk *disk)
{
    return disk->shrink(disk, reserve_of(file_disk_space(disk->fd)));
}

uint64_t prefix_disk_allowance(const struct prefix_disk *disk, uint64_t held)
{
    struct disk_space space = file_disk_space(disk->fd);
    return MIN(disk->limit, saturating_sub(held + space.free, reserve_of(space)));
}

bool prefix_disk_check_room(const struct prefix_disk *disk, uint64_t bytes, uint64_t allowance,
                            sl_error *error)
{
    if (bytes > disk->limit)
        return FAIL(error, SL_ERROR_IO, "one page of this model takes %s on disk; raise --cache-size",
                    size_text(bytes).text);
    return bytes <= allowance ||
           FAIL(error, SL_ERROR_IO, "the disk of %s is nearly full, and its last %s are left free; " REMEDY,
                disk->path, size_text(reserve_of(file_disk_space(disk->fd))).text);
}

bool prefix_disk_fail_write(struct prefix_disk *disk, int cause, sl_error *error)
{
    if (cause == ENOSPC || cause == EDQUOT)
        prefix_disk_give_reserve(disk);
    return FAIL(error, SL_ERROR_IO, "cannot write to %s: %s; " REMEDY, disk->path, strerror(cause));
}

bool prefix_disk_copy_out(struct prefix_disk *disk, const struct page *page, int fd, uint64_t offset,
                          uint64_t *checksum)
{
    struct device *device = disk->kv->device;
    uint64_t bytes = page_bytes(disk->kv->layout, page->kind);
    *checksum = 0;
    for (uint64_t done = 0; done < bytes; done += PREFIX_DISK_PIECE) {
        uint64_t length = MIN(bytes - done, PREFIX_DISK_PIECE);
        device->read(device, disk->piece, buffer_at(page->data, done), length);
        if (!device->check(device, &(sl_error){0})) {
            errno = EIO;
            return false;
        }
        *checksum = XXH3_64bits_withSeed(disk->piece, length, *checksum);
        if (!file_write_at(fd, offset + done, disk->piece, length))
            return false;
    }
    return true;
}

bool prefix_disk_copy_in(struct prefix_disk *disk, struct page *page, int fd, uint64_t offset,
                         uint64_t checksum)
{
    struct device *device = disk->kv->device;
    uint64_t bytes = page_bytes(disk->kv->layout, page->kind), found = 0;
    for (uint64_t done = 0; done < bytes; done += PREFIX_DISK_PIECE) {
        uint64_t length = MIN(bytes - done, PREFIX_DISK_PIECE);
        if (!file_read_at(fd, disk->path, offset + done, disk->piece, length, &(sl_error){0}))
            return false;
        found = XXH3_64bits_withSeed(disk->piece, length, found);
        device->write(device, buffer_at(page->data, done), disk->piece, length);
    }
    return found == checksum;
}
