/* The prefix cache's folder on disk: a file for each page, named after the whole text that leads to it. There
 * is no index, so any file may be deleted at any time, and several processes may share the folder. */
#pragma once

#include "model/page.h"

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

enum { SHELF_BYTES = 3 * MIB }; /* the most memory that it uses, with the page cache */

struct shelf;

/* `key` stands for the model and all that changes its pages. The files of other keys count towards `limit`.
 */
struct shelf *shelf_open(const char *folder, uint64_t limit, uint64_t key, struct model *model,
                         sl_error *error);
void shelf_close(struct shelf *shelf);

/* A stamp is microseconds since 1970. The files with the lowest go first when the folder is full. */
typedef void shelf_visitor(void *context, const struct page_label *label, unsigned kind, uint64_t stamp);

/* Visits this key's files, each after its parent's. */
void shelf_list(struct shelf *shelf, shelf_visitor *visit, void *context);

bool shelf_write(struct shelf *shelf, const struct page_label *label, const struct page *page, uint64_t stamp,
                 sl_error *error);

/* A damaged file fails, and is removed. */
bool shelf_read(struct shelf *shelf, const struct page_label *label, struct page *page, sl_error *error);

/* False if the file is gone. */
bool shelf_touch(struct shelf *shelf, const struct page_label *label, unsigned kind, uint64_t stamp);
void shelf_remove(struct shelf *shelf, const struct page_label *label, unsigned kind);
