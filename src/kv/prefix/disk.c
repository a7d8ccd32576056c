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

bool shelf_restore_reserve(struct shelf *shelf)
{
    struct disk_space space = file_disk_space(shelf->fd);
    return space.free < reserve_of(space) && shelf->shrink(shelf, reserve_of(space) - space.free);
}

bool shelf_give_reserve(struct shelf *shelf)
{
    return shelf->shrink(shelf, reserve_of(file_disk_space(shelf->fd)));
}

uint64_t shelf_allowance(const struct shelf *shelf, uint64_t held)
{
    struct disk_space space = file_disk_space(shelf->fd);
    return MIN(shelf->limit, saturating_sub(held + space.free, reserve_of(space)));
}

bool shelf_check_room(const struct shelf *shelf, uint64_t bytes, uint64_t allowance, sl_error *error)
{
    if (bytes > shelf->limit)
        return FAIL(error, SL_ERROR_IO, "one page of this model takes %s on disk; raise --cache-size",
                    size_text(bytes).text);
    return bytes <= allowance ||
           FAIL(error, SL_ERROR_IO, "the disk of %s is nearly full, and its last %s are left free; " REMEDY,
                shelf->path, size_text(reserve_of(file_disk_space(shelf->fd))).text);
}

bool shelf_fail_write(struct shelf *shelf, int cause, sl_error *error)
{
    if (cause == ENOSPC || cause == EDQUOT)
        shelf_give_reserve(shelf);
    return FAIL(error, SL_ERROR_IO, "cannot write to %s: %s; " REMEDY, shelf->path, strerror(cause));
}

bool shelf_copy_out(struct shelf *shelf, const struct page *page, int fd, uint64_t offset, uint64_t *checksum)
{
    struct device *device = shelf->model->device;
    uint64_t bytes = page_bytes(shelf->model->blueprint, page->kind);
    *checksum = 0;
    for (uint64_t done = 0; done < bytes; done += SHELF_PIECE) {
        uint64_t length = MIN(bytes - done, SHELF_PIECE);
        device->read(device, shelf->piece, buffer_at(page->data, done), length);
        if (!device->check(device, &(sl_error){0})) {
            errno = EIO;
            return false;
        }
        *checksum = XXH3_64bits_withSeed(shelf->piece, length, *checksum);
        if (!file_write_at(fd, offset + done, shelf->piece, length))
            return false;
    }
    return true;
}

bool shelf_copy_in(struct shelf *shelf, struct page *page, int fd, uint64_t offset, uint64_t checksum)
{
    struct device *device = shelf->model->device;
    uint64_t bytes = page_bytes(shelf->model->blueprint, page->kind), found = 0;
    for (uint64_t done = 0; done < bytes; done += SHELF_PIECE) {
        uint64_t length = MIN(bytes - done, SHELF_PIECE);
        if (!file_read_at(fd, shelf->path, offset + done, shelf->piece, length, &(sl_error){0}))
            return false;
        found = XXH3_64bits_withSeed(shelf->piece, length, found);
        device->write(device, buffer_at(page->data, done), shelf->piece, length);
    }
    return found == checksum;
}
