/* The two kinds of prefix_disk, on a small disk that another program also fills. */
#include "rig.h"
#include "support.h"

#include "base/file.h"
#include "base/os/os.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DISK_BYTES = 2 * MIB, RESERVE = DISK_BYTES / 4, KEY = 7, TEXTS = 40 };
enum prefix_disk_kind { TEMPORARY, FOLDER, PREFIX_DISK_KINDS };

/* The disk holds the pages in a folder, this process's nameless files and the neighbour's bytes. */
static struct {
    const char *folder;
    uint64_t neighbour;
    uint64_t hidden; /* what a quota keeps from this user, and the free space does not show */
} disk;

static uint64_t bytes_in(const char *path, bool nameless)
{
    uint64_t bytes = 0;
    ino_t last = 0; /* the spill file is open twice in a row */
    DIR *folder = path ? opendir(path) : NULL;
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        struct stat file;
        if (fstatat(dirfd(folder), entry->d_name, &file, 0) == 0 && S_ISREG(file.st_mode) &&
            file.st_ino != last &&
            (nameless ? !file.st_nlink && strtol(entry->d_name, NULL, 10) > STDERR_FILENO
                      : path_ends_with(entry->d_name, ".slpage"))) {
            bytes += round_up((uint64_t)file.st_size, nameless ? DISK_BLOCK : 1);
            last = file.st_ino;
        }
    }
    if (folder)
        closedir(folder);
    return bytes;
}

static uint64_t held_bytes(void)
{
    return bytes_in(disk.folder, false) + bytes_in("/proc/self/fd", true);
}

static uint64_t free_bytes(void)
{
    return saturating_sub(DISK_BYTES, held_bytes() + disk.neighbour);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): these take the C library's place */
int fstatvfs(int fd, struct statvfs *status)
{
    (void)fd;
    *status = (struct statvfs){.f_frsize = 1, .f_blocks = DISK_BYTES, .f_bavail = free_bytes()};
    return 0;
}

ssize_t pwrite(int fd, const void *bytes, size_t length, off_t offset)
{
    struct stat file;
    uint64_t growth =
        fstat(fd, &file) == 0 ? saturating_sub((uint64_t)offset + length, (uint64_t)file.st_size) : 0;
    if (growth <= saturating_sub(free_bytes(), disk.hidden))
        return syscall(SYS_pwrite64, fd, bytes, length, offset);
    errno = growth <= free_bytes() ? EDQUOT : ENOSPC;
    return -1;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static void start_with_an_empty_disk(const struct rig_models *models)
{
    remove_folder(models->prefix_folder);
    disk.folder = models->prefix_folder;
    disk.neighbour = disk.hidden = 0;
}

static struct prefix_disk *open_cache(enum prefix_disk_kind kind, uint64_t limit, struct model *model)
{
    sl_error error;
    struct prefix_disk *cache = kind == FOLDER
                                    ? prefix_disk_folder_open(disk.folder, limit, KEY, &model->kv, &error)
                                    : prefix_disk_temporary_open(limit, &model->kv, &error);
    assert_ok(cache, &error);
    return cache;
}

/* Each text has one page, filled with its number. A recurrence gives pages of two sizes. */
static unsigned kind_of(sl_token text)
{
    return text % 3 ? 0 : PAGE_STATE;
}

static bool put(struct prefix_disk *cache, sl_token text, uint64_t stamp, sl_error *error)
{
    struct page *page = page_create(cache->kv, kind_of(text), error);
    assert_ok(page, error);
    memset(page->data, text, page_bytes(cache->kv->layout, page->kind));
    bool ok = cache->write(cache, &(struct page_label){.count = 1, .tokens = {text}}, page, stamp, error);
    page_release(cache->kv, page);
    return ok;
}

/* Fails the test if the disk returns anything but the text's own page. */
static bool has(struct prefix_disk *cache, sl_token text)
{
    sl_error error;
    struct page *page = page_create(cache->kv, kind_of(text), &error);
    assert_ok(page, &error);
    const uint8_t *bytes = (const uint8_t *)page->data;
    bool found = cache->read(cache, &(struct page_label){.count = 1, .tokens = {text}}, page, &error);
    if (found) {
        assert_int_equal(*bytes, text);
        assert_memory_equal(bytes, bytes + 1, page_bytes(cache->kv->layout, page->kind) - 1);
    }
    page_release(cache->kv, page);
    return found;
}

static void on_each_kind(const struct rig_models *models,
                         void (*check)(enum prefix_disk_kind, struct model *))
{
    start_with_an_empty_disk(models);
    struct tiny_model *tiny = tiny_open(models->folder, TINY_RECURRENT);
    for (enum prefix_disk_kind kind = 0; kind < PREFIX_DISK_KINDS; kind++) {
        start_with_an_empty_disk(models);
        check(kind, tiny->model);
    }
    tiny_close(tiny);
}

static void use_at_random(enum prefix_disk_kind kind, struct model *model)
{
    enum { LIMIT = 200 * KIB, STEPS = 400, ROOM = DISK_BYTES - RESERVE };
    struct prefix_disk *cache = open_cache(kind, LIMIT, model);
    uint64_t random = 1, most = 0, refusals = 0;
    for (uint64_t step = 1; step <= STEPS; step++) {
        sl_error error;
        sl_token text = (sl_token)(random_next(&random) % TEXTS);
        if (step % 25 == 0) {
            disk.neighbour = ROOM + LIMIT / 2 - random_next(&random) % (2 * (uint64_t)LIMIT);
            prefix_disk_restore_reserve(cache);
        } else if (has(cache, text)) {
            cache->remove(cache, &(struct page_label){.count = 1, .tokens = {text}}, kind_of(text));
            assert_false(has(cache, text));
        } else if (put(cache, text, step, &error)) {
            assert_true(has(cache, text));
        } else {
            assert_failed(false, &error, SL_ERROR_IO, "nearly full, and its last 512K are left free");
            assert_true(disk.neighbour > ROOM - LIMIT / 2);
            refusals++;
        }
        most = MAX(most, held_bytes());
        assert_true(free_bytes() >= RESERVE || held_bytes() <= TEMPORARY_BLOCK);
    }
    assert_in_range(most, LIMIT * 3 / 4, LIMIT);
    assert_in_range(refusals, 1, STEPS / 2);
    cache->close(cache);
}

static void the_limit_and_the_reserve_hold(void **state)
{
    on_each_kind(*state, use_at_random);
}

static void keep_one_text_in_use(enum prefix_disk_kind kind, struct model *model)
{
    sl_error error;
    struct prefix_disk *cache = open_cache(kind, 100 * KIB, model);
    for (sl_token text = 1; text < TEXTS; text++) {
        assert_ok(put(cache, text, 2 * (uint64_t)text, &error), &error);
        assert_true(cache->touch(cache, &(struct page_label){.count = 1, .tokens = {1}}, kind_of(1),
                                 2 * (uint64_t)text + 1));
    }
    assert_true(has(cache, 1) && has(cache, TEXTS - 1) && !has(cache, 2));
    cache->close(cache);
}

static void the_least_recently_used_pages_go_first(void **state)
{
    on_each_kind(*state, keep_one_text_in_use);
}

static void reach_a_quota(enum prefix_disk_kind kind, struct model *model)
{
    sl_error error;
    struct prefix_disk *cache = open_cache(kind, GIB, model);
    disk.hidden = DISK_BYTES - 100 * KIB;
    sl_token text = 1;
    while (text < TEXTS && put(cache, text, (uint64_t)text, &error))
        text++;
    assert_failed(text == TEXTS, &error, SL_ERROR_IO, "quota");
    assert_true(text > 2 && held_bytes() <= TEMPORARY_BLOCK);
    cache->close(cache);
}

static void a_write_that_finds_no_room_gives_space_back(void **state)
{
    on_each_kind(*state, reach_a_quota);
}

static void one_limit_holds_for_all_who_share_a_folder(void **state)
{
    enum { LIMIT = 100 * KIB };
    const struct rig_models *models = *state;
    sl_error error;
    start_with_an_empty_disk(models);
    struct tiny_model *tiny = tiny_open(models->folder, TINY_RECURRENT);
    struct prefix_disk *caches[3];
    for (size_t i = 0; i < COUNT_OF(caches); i++) {
        caches[i] = prefix_disk_folder_open(disk.folder, LIMIT, KEY + i, &tiny->model->kv, &error);
        assert_ok(caches[i], &error);
    }
    for (sl_token text = 0; text < 2 * TEXTS; text++) {
        assert_ok(put(caches[text / 2 % 3], text, (uint64_t)text, &error), &error);
        assert_in_range(held_bytes(), text < TEXTS ? 1 : LIMIT / 2, LIMIT);
    }
    for (size_t i = 0; i < COUNT_OF(caches); i++)
        caches[i]->close(caches[i]);
    tiny_close(tiny);
}

static void a_page_file_is_private_and_has_its_stamp(void **state)
{
    const struct rig_models *models = *state;
    sl_error error;
    start_with_an_empty_disk(models);
    struct tiny_model *tiny = tiny_open(models->folder, TINY_RECURRENT);
    struct prefix_disk *cache = open_cache(FOLDER, GIB, tiny->model);
    assert_ok(put(cache, 1, 7000000, &error), &error);
    struct names files = {0};
    assert_ok(path_list(disk.folder, &files, &error), &error);
    assert_int_equal(files.count, 2); /* the page, and then the lock */
    struct stat status;
    assert_int_equal(fstatat(cache->fd, files.items[0], &status, 0), 0);
    assert_int_equal(status.st_mode & 0777, 0600);
    assert_int_equal(status.st_mtime, 7);
    names_free(&files);
    cache->close(cache);
    tiny_close(tiny);
}

static void compose(void *context, struct rig_request *requests, size_t index)
{
    (void)context;
    requests[index].prompt_count = RIG_PROMPT;
    requests[index].request.max_tokens = 1;
}

/* Opens an engine, and has it write some pages to disk. Then the neighbour takes all that is left. */
static void fill_the_disk(struct rig_models *models, enum prefix_disk_kind kind, struct rig *rig)
{
    sl_error error;
    struct rig_request req;
    start_with_an_empty_disk(models);
    const sl_model *model = rig_model(models, (struct tiny_recipe){.kind = TINY_DENSE}, RIG_NO_DRAFTER);
    struct rig_options options = {{sizeof options.engine, 16 * MIB, .threads = 1, .mode = "baseline"},
                                  .max_batch = 1,
                                  .caches = true,
                                  .prefix_folder = kind == FOLDER ? models->prefix_folder : NULL};
    rig_run_baseline(model, 16, &req, 1, compose, NULL);
    rig_add_smallest_budgets(model, &options);
    assert_ok(rig_open(rig, model, &options, &error), &error);
    rig_submit(rig, &req);
    rig_drain(rig);
    assert_null(rig_check(&req));
    assert_true(held_bytes() > 6 * page_bytes(rig->engine->model->kv.layout, 0));
    disk.neighbour = free_bytes();
}

static void the_spill_file_takes_the_room_of_cached_pages(void **state)
{
    for (enum prefix_disk_kind kind = 0; kind < PREFIX_DISK_KINDS; kind++) {
        sl_error error;
        struct rig rig;
        fill_the_disk(*state, kind, &rig);
        struct model *model = rig.engine->model;
        model->kv.spill =
            spill_open(model->kv.spill_options, ALIGNMENT, SPILL_SLOT_LEAST, model->ledger, &error);
        assert_ok(model->kv.spill, &error);
        void *record = os_map(ALIGNMENT);
        uint64_t records = 0;
        while (spill_put(model->kv.spill, cpu_buffer(record), ALIGNMENT, &(uint64_t){0}, &error))
            records++;
        assert_failed(false, &error, SL_ERROR_IO, "No space left");
        assert_true((records + 3) * ALIGNMENT > DISK_BYTES - disk.neighbour);
        os_unmap(record, ALIGNMENT);
        rig_close(&rig);
    }
}

static void an_idle_cache_gives_way(void **state)
{
    for (enum prefix_disk_kind kind = 0; kind < PREFIX_DISK_KINDS; kind++) {
        struct rig rig;
        fill_the_disk(*state, kind, &rig);
        for (double deadline = os_seconds() + 60; !free_bytes() && os_seconds() < deadline; usleep(10000))
            prefix_cache_yield_disk(rig.engine->prefix_cache);
        assert_true(held_bytes() <= TEMPORARY_BLOCK);
        rig_close(&rig);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_limit_and_the_reserve_hold),
        cmocka_unit_test(the_least_recently_used_pages_go_first),
        cmocka_unit_test(a_write_that_finds_no_room_gives_space_back),
        cmocka_unit_test(one_limit_holds_for_all_who_share_a_folder),
        cmocka_unit_test(a_page_file_is_private_and_has_its_stamp),
        cmocka_unit_test(the_spill_file_takes_the_room_of_cached_pages),
        cmocka_unit_test(an_idle_cache_gives_way),
    };
    return cmocka_run_group_tests(tests, rig_setup, rig_teardown);
}
