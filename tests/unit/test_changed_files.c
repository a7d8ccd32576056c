/* If a model's file changes while it is in use, the request fails or its logits stay the same. */
#include "rig.h"
#include "support.h"

#include "base/file.h"
#include "format/catalog.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The changes from LINKED on leave the file's bytes alone. */
enum change { OVERWRITTEN, TRUNCATED, DISGUISED, LINKED, RENAMED, REPLACED, REMOVED, CHANGES };

/* The change time cannot be set, so the file system's clock must tick before the next change. */
enum { TICK_MICROSECONDS = 20000 };

/* The times are far in the past, since a file system's clock may not tick between two writes. */
static const struct timespec original_times[] = {{1000, 0}, {1000, 0}};

struct model_file {
    sl_model *model;
    const char *path;
    char *other_path;
    struct string bytes;
};

static struct model_file model_file_open(const struct rig_models *models, enum tiny_kind kind)
{
    sl_error error;
    struct model_file file = {.other_path = strdup(path_join(models->folder, "other").text)};
    char *path = strdup(path_join(models->folder, "model.safetensors").text);
    tiny_write(models->folder, (struct tiny_recipe){kind, .large = true});
    assert_int_equal(utimensat(AT_FDCWD, path, original_times, 0), 0);
    free(path);
    usleep(TICK_MICROSECONDS);
    file.model = sl_model_open(models->folder, NULL, &error);
    assert_ok(file.model, &error);
    file.path = file.model->catalog->files->path;
    assert_ok(file_read(file.path, GIB, &file.bytes, &error), &error);
    return file;
}

static void model_file_close(struct model_file *file)
{
    sl_model_close(file->model);
    unlink(file->other_path);
    free(file->other_path);
    free(file->bytes.items);
}

static void write_at(const struct model_file *file, size_t offset, const char *bytes, size_t length)
{
    int fd = open(file->path, O_WRONLY | O_CREAT, 0600);
    assert_int_equal(pwrite(fd, bytes, length, (off_t)offset), length);
    close(fd);
}

/* Overwritten weights are still valid numbers, and the header stays the same. */
static void apply_change(const struct model_file *file, enum change change)
{
    size_t size = file->bytes.count;
    if (change == TRUNCATED)
        assert_int_equal(truncate(file->path, (off_t)size / 2), 0);
    if (change == LINKED || change == RENAMED)
        assert_int_equal((change == LINKED ? link : rename)(file->path, file->other_path), 0);
    if (change == REPLACED || change == REMOVED)
        assert_int_equal(unlink(file->path), 0);
    if (change == REPLACED)
        write_at(file, 0, file->bytes.items, size);
    if (change == REPLACED || change == OVERWRITTEN)
        write_at(file, size - MIB, file->bytes.items + size - 2 * MIB, MIB);
    /* This is what cp -p leaves of another model that has the same size and time. */
    if (change == DISGUISED) {
        write_at(file, size - MIB, file->bytes.items + size - 2 * MIB, sizeof(float));
        assert_int_equal(utimensat(AT_FDCWD, file->path, original_times, 0), 0);
    }
}

static void compose(void *context, struct rig_request *requests, size_t index)
{
    (void)context;
    requests[index].prompt_count = 3;
    requests[index].request.max_tokens = 4;
    requests[index].request.temperature = 1;
}

static void change_in_mid_run(const struct rig_models *models, enum tiny_kind kind, const char *io,
                              enum change change)
{
    sl_error error;
    struct rig_request req;
    struct rig rig;
    struct model_file file = model_file_open(models, kind);
    struct rig_options options = {
        {sizeof options.engine, .threads = 1, .io = io, .mode = "baseline"}, .tokens = 16, .max_batch = 1};
    rig_run_baseline(file.model, 16, &req, 1, compose, NULL);
    rig_add_smallest_budgets(file.model, &options);
    assert_ok(rig_open(&rig, file.model, &options, &error), &error);
    rig_submit(&rig, &req);
    engine_step(rig.engine);
    assert_int_equal(req.rows, 1);
    apply_change(&file, change);
    /* The second request checks that no changed weights stayed in a cache. */
    for (int request = 0; request < 2; request++) {
        if (request)
            rig_submit(&rig, &req);
        rig_drain(&rig);
        const sl_error *failure = rig_check(&req);
        if (change >= LINKED)
            assert_ok(!failure, failure);
        else
            assert_failed(!failure, failure, SL_ERROR_IO,
                          change == TRUNCATED ? "safetensors became shorter" : "safetensors changed");
    }
    rig_close(&rig);
    model_file_close(&file);
}

static void a_change_in_mid_run_never_alters_logits(void **state)
{
    for (enum change change = 0; change < CHANGES; change++) {
        change_in_mid_run(*state, TINY_DENSE, "uring", change);
        change_in_mid_run(*state, TINY_EXPERTS, "threads-buffered", change);
    }
}

/* Cache keys are made from the fingerprint and the sample. */
static void other_weights_show_in_the_fingerprint_and_the_sample(void **state)
{
    const struct rig_models *models = *state;
    sl_error error;
    uint64_t samples[2];
    struct model_file file = model_file_open(models, TINY_DENSE);
    const struct catalog *catalog = file.model->catalog;
    uint64_t fingerprint = catalog_fingerprint(catalog, 0);
    assert_ok(catalog_sample(catalog, &samples[0], &error), &error);
    apply_change(&file, DISGUISED);
    assert_int_not_equal(catalog_fingerprint(catalog, 0), fingerprint);
    apply_change(&file, OVERWRITTEN);
    assert_ok(catalog_sample(catalog, &samples[1], &error), &error);
    assert_int_not_equal(samples[0], samples[1]);
    model_file_close(&file);
}

static bool overwrite(void *file, const sl_progress *progress)
{
    if (progress->done > progress->total / 2)
        apply_change(file, OVERWRITTEN);
    return true;
}

static void a_change_fails_packing_and_opening_an_engine(void **state)
{
    const struct rig_models *models = *state;
    sl_error error;
    struct model_file file = model_file_open(models, TINY_DENSE);
    char *packed = strdup(path_join(models->folder, "packed.gguf").text);
    sl_observer observer = {sizeof observer, &file, .progress = overwrite};
    sl_pack_options options = {sizeof options, .threads = 1, .observer = &observer};
    assert_failed(sl_pack(file.model, packed, &options, &error), &error, SL_ERROR_IO, "has changed");
    assert_false(file_exists(packed));
    assert_failed(sl_engine_open(file.model, NULL, &error), &error, SL_ERROR_IO, "has changed");
    free(packed);
    model_file_close(&file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_change_in_mid_run_never_alters_logits),
        cmocka_unit_test(other_weights_show_in_the_fingerprint_and_the_sample),
        cmocka_unit_test(a_change_fails_packing_and_opening_an_engine),
    };
    return cmocka_run_group_tests(tests, rig_setup, rig_teardown);
}
