/* Where the prefix cache keeps pages on disk: in a file that vanishes with the process, or in a folder that
 * outlives it. Either may lose any page at any time. Both leave a reserve of free space on their disk for
 * other files, the spill file among them. */
#pragma once

#include "kv/kv_cache.h"

struct page_id {
    uint64_t low, high;
};

/* Which text a page is for: `count` tokens after those of its parent. */
struct page_label {
    struct page_id parent;
    uint32_t depth, count;
    sl_token tokens[PAGE_TOKENS];
};

struct page_id page_label_id(const struct page_label *label);

enum {
    PREFIX_DISK_PIECE = 1 * MIB,
    PREFIX_DISK_BYTES = 3 * MIB, /* the most memory that a prefix_disk uses, page cache included */
};

/* A stamp is a page's time of last use, in microseconds since 1970. The oldest pages are evicted first. */
typedef void prefix_disk_visitor(void *context, const struct page_label *label, unsigned kind,
                                 uint64_t stamp);

struct prefix_disk {
    struct kv_cache *kv;
    const char *path; /* of the folder that holds the pages */
    int fd;           /* of any file on that disk */
    uint64_t limit;
    uint8_t *piece; /* a buffer of PREFIX_DISK_PIECE bytes for copying pages */

    /* Visits the pages that earlier processes left, each after its parent's. Only a folder has this. */
    void (*list)(struct prefix_disk *, prefix_disk_visitor *visit, void *context);
    bool (*write)(struct prefix_disk *, const struct page_label *label, const struct page *page,
                  uint64_t stamp, sl_error *error);
    /* A page that is damaged or gone fails with SL_ERROR_FORMAT, and is removed. */
    bool (*read)(struct prefix_disk *, const struct page_label *label, struct page *page, sl_error *error);
    /* Returns false if the page is gone. */
    bool (*touch)(struct prefix_disk *, const struct page_label *label, unsigned kind, uint64_t stamp);
    void (*remove)(struct prefix_disk *, const struct page_label *label, unsigned kind);
    /* Frees at least `bytes` of disk space, or all that it holds. Returns whether it freed any. */
    bool (*shrink)(struct prefix_disk *, uint64_t bytes);
    void (*close)(struct prefix_disk *);
};

/* A file with no name in the user's cache folder. */
struct prefix_disk *prefix_disk_temporary_open(uint64_t limit, struct kv_cache *kv, sl_error *error);

/* `key` is the model's fingerprint. The files of other keys and other processes count towards `limit`. */
struct prefix_disk *prefix_disk_folder_open(const char *path, uint64_t limit, uint64_t key,
                                            struct kv_cache *kv, sl_error *error);

/* The first version of the format kept conversations in the user's cache folder by default. This removes
 * them, since nothing else would. */
void prefix_disk_remove_obsolete(const sl_observer *observer);

/* Frees as much as the disk lacks of its reserve. Returns whether it freed any. */
bool prefix_disk_restore_reserve(struct prefix_disk *disk);

/* Frees a whole reserve's worth, after a write has hit a limit, such as a quota, that the free space hid. */
bool prefix_disk_give_reserve(struct prefix_disk *disk);

/* The rest is for the two implementations. */

/* The most bytes that the pages may take, when they take `held` now. */
uint64_t prefix_disk_allowance(const struct prefix_disk *disk, uint64_t held);

/* Fails if a page of `bytes` would not fit this allowance even with all other pages evicted. */
bool prefix_disk_check_room(const struct prefix_disk *disk, uint64_t bytes, uint64_t allowance,
                            sl_error *error);

/* Sets the error for the errno of a write, and frees space if the cause was a lack of it. */
bool prefix_disk_fail_write(struct prefix_disk *disk, int cause, sl_error *error);

/* These copy a page between the device and a file. copy_out sets errno if it fails. */
bool prefix_disk_copy_out(struct prefix_disk *disk, const struct page *page, int fd, uint64_t offset,
                          uint64_t *checksum);
bool prefix_disk_copy_in(struct prefix_disk *disk, struct page *page, int fd, uint64_t offset,
                         uint64_t checksum);
