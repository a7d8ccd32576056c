/* Where the prefix cache keeps pages on disk: in a file that vanishes with the process, or in a folder that
 * outlives it. A shelf may lose any page at any time. It leaves its disk a reserve for other files, the spill
 * file among them. */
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
    PREFIX_DISK_BYTES = 3 * MIB, /* the most memory that a shelf uses, with the page cache */
};

/* A stamp is microseconds since 1970. The pages with the lowest go first when a shelf is full. */
typedef void prefix_disk_visitor(void *context, const struct page_label *label, unsigned kind,
                                 uint64_t stamp);

struct prefix_disk {
    struct kv_cache *kv;
    const char *path; /* of the folder that it is in */
    int fd;           /* of anything on its disk */
    uint64_t limit;
    uint8_t *piece; /* PREFIX_DISK_PIECE bytes for pages to pass through */

    /* Visits the pages that earlier processes left, each after its parent's. Only a folder has this. */
    void (*list)(struct prefix_disk *, prefix_disk_visitor *visit, void *context);
    bool (*write)(struct prefix_disk *, const struct page_label *label, const struct page *page,
                  uint64_t stamp, sl_error *error);
    /* A page that is damaged or gone fails with SL_ERROR_FORMAT, and is removed. */
    bool (*read)(struct prefix_disk *, const struct page_label *label, struct page *page, sl_error *error);
    /* Returns false if the page is gone. */
    bool (*touch)(struct prefix_disk *, const struct page_label *label, unsigned kind, uint64_t stamp);
    void (*remove)(struct prefix_disk *, const struct page_label *label, unsigned kind);
    /* Gives the disk at least `bytes` back, or all that it has. Returns whether it gave any. */
    bool (*shrink)(struct prefix_disk *, uint64_t bytes);
    void (*close)(struct prefix_disk *);
};

/* A file with no name in the user's cache folder. */
struct prefix_disk *prefix_disk_temporary_open(uint64_t limit, struct kv_cache *kv, sl_error *error);

/* `key` stands for the model and all that changes its pages. The files of other keys and other processes
 * count towards `limit`. */
struct prefix_disk *prefix_disk_folder_open(const char *path, uint64_t limit, uint64_t key,
                                            struct kv_cache *kv, sl_error *error);

/* Removes the pages that the first version of the format kept among the user's caches unasked. Nothing reads
 * or trims them. */
void prefix_disk_remove_obsolete(const sl_observer *observer);

/* Shrinks the shelf by what its disk lacks of the reserve. Returns whether it gave any space back. */
bool prefix_disk_restore_reserve(struct prefix_disk *disk);

/* Shrinks it by a whole reserve, after a write has run into a limit that the free space did not show. */
bool prefix_disk_give_reserve(struct prefix_disk *disk);

/* The rest is for the two kinds of shelf. */

/* The most that a shelf may hold, when it holds `held` now. */
uint64_t prefix_disk_allowance(const struct prefix_disk *disk, uint64_t held);

/* Fails unless a shelf with this allowance has room for a page that takes `bytes`, once it is empty. */
bool prefix_disk_check_room(const struct prefix_disk *disk, uint64_t bytes, uint64_t allowance,
                            sl_error *error);

/* Fails for the errno of a write, and shrinks the shelf if that was for lack of space. */
bool prefix_disk_fail_write(struct prefix_disk *disk, int cause, sl_error *error);

/* These copy a page between the device and a file. The first sets errno. */
bool prefix_disk_copy_out(struct prefix_disk *disk, const struct page *page, int fd, uint64_t offset,
                          uint64_t *checksum);
bool prefix_disk_copy_in(struct prefix_disk *disk, struct page *page, int fd, uint64_t offset,
                         uint64_t checksum);
