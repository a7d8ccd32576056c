/* A model's file that changes while it is in use never changes a logit. */
#include "rig.h"
#include "support.h"

#include "base/file.h"
#include "format/sample.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Those from LINKED on leave the file's bytes alone. */
enum change { OVERWRITTEN, TRUNCATED, DISGUISED, LINKED, RENAMED, REPLACED, REMOVED, CHANGES };

/* The change time cannot be set, so the file system's clock must tick before the next change. */
enum { TICK_MICROSECONDS = 20000 };

/* Long ago, since a file system's clock may not tick between two writes. */
static const struct timespec original_times[] = {{1000, 0}, {1000, 0}};

struct victim {
    sl_model *model;
    const char *path;
    char *other_path;
    struct string bytes;
};

static struct victim open_victim(const struct stable *stable, enum tiny_kind kind)
{
    sl_error error;
    struct victim victim = {.other_path = path_join(stable->folder, "other", &error)};
    char *path = path_join(stable->folder, "model.safetensors", &error);
    tiny_write(stable->folder, (struct tiny_recipe){kind, .large = true});
    assert_int_equal(utimensat(AT_FDCWD, path, original_times, 0), 0);
    free(path);
    usleep(TICK_MICROSECONDS);
    victim.model = sl_model_open(stable->folder, NULL, &error);
    assert_ok(victim.model, &error);
    victim.path = victim.model->catalog->files->path;
    assert_ok(file_read(victim.path, GIB, &victim.bytes, &error), &error);
    return victim;
}

static void close_victim(struct victim *victim)
{
    sl_model_close(victim->model);
    unlink(victim->other_path);
    free(victim->other_path);
    free(victim->bytes.items);
}

static void write_at(const struct victim *victim, size_t offset, const char *bytes, size_t length)
{
    int fd = open(victim->path, O_WRONLY | O_CREAT, 0600);
    assert_int_equal(pwrite(fd, bytes, length, (off_t)offset), length);
    close(fd);
}

/* The new weights are sound numbers, and the header is the same. */
static void harm(const struct victim *victim, enum change change)
{
    size_t size = victim->bytes.count;
    if (change == TRUNCATED)
        assert_int_equal(truncate(victim->path, (off_t)size / 2), 0);
    if (change == LINKED || change == RENAMED)
        assert_int_equal((change == LINKED ? link : rename)(victim->path, victim->other_path), 0);
    if (change == REPLACED || change == REMOVED)
        assert_int_equal(unlink(victim->path), 0);
    if (change == REPLACED)
        write_at(victim, 0, victim->bytes.items, size);
    if (change == REPLACED || change == OVERWRITTEN)
        write_at(victim, size - MIB, victim->bytes.items + size - 2 * MIB, MIB);
    /* This is what cp -p leaves of another model that has the same size and time. */
    if (change == DISGUISED) {
        write_at(victim, size - MIB, victim->bytes.items + size - 2 * MIB, sizeof(float));
        assert_int_equal(utimensat(AT_FDCWD, victim->path, original_times, 0), 0);
    }
}

static void compose(void *context, struct errand *errands, size_t index)
{
    (void)context;
    errands[index].prompt_count = 3;
    errands[index].request.max_tokens = 4;
    errands[index].request.temperature = 1;
}

static void change_in_mid_run(const struct stable *stable, enum tiny_kind kind, const char *io,
                              enum change change)
{
    sl_error error;
    struct errand errand;
    struct rig rig;
    struct victim victim = open_victim(stable, kind);
    struct rig_options options = {
        {sizeof options.engine, .threads = 1, .io = io, .mode = "baseline"}, .tokens = 16, .max_batch = 1};
    errands_learn(victim.model, 16, &errand, 1, compose, NULL);
    rig_settle(victim.model, &options);
    assert_ok(rig_open(&rig, victim.model, &options, &error), &error);
    rig_submit(&rig, &errand);
    engine_step(rig.engine);
    assert_int_equal(errand.rows, 1);
    harm(&victim, change);
    /* The second request shows that nothing stays of what was read meanwhile. */
    for (int request = 0; request < 2; request++) {
        if (request)
            rig_submit(&rig, &errand);
        rig_drain(&rig);
        const sl_error *failure = errand_check(&errand);
        if (change >= LINKED)
            assert_ok(!failure, failure);
        else
            assert_failed(!failure, failure, SL_ERROR_IO,
                          change == TRUNCATED ? "safetensors became shorter" : "safetensors changed");
    }
    rig_close(&rig);
    close_victim(&victim);
}

static void in_mid_run(void **state)
{
    for (enum change change = 0; change < CHANGES; change++) {
        change_in_mid_run(*state, TINY_DENSE, "uring", change);
        change_in_mid_run(*state, TINY_EXPERTS, "threads-buffered", change);
    }
}

/* The keys of caches are made of these two. */
static void other_weights_show_in_the_fingerprint_and_the_sample(void **state)
{
    const struct stable *stable = *state;
    sl_error error;
    uint64_t samples[2];
    struct victim victim = open_victim(stable, TINY_DENSE);
    const struct catalog *catalog = victim.model->catalog;
    uint64_t fingerprint = catalog_fingerprint(catalog, 0);
    assert_ok(catalog_sample(catalog, &samples[0], &error), &error);
    harm(&victim, DISGUISED);
    assert_int_not_equal(catalog_fingerprint(catalog, 0), fingerprint);
    harm(&victim, OVERWRITTEN);
    assert_ok(catalog_sample(catalog, &samples[1], &error), &error);
    assert_int_not_equal(samples[0], samples[1]);
    close_victim(&victim);
}

static bool overwrite(void *victim, const sl_progress *progress)
{
    if (progress->done > progress->total / 2)
        harm(victim, OVERWRITTEN);
    return true;
}

static void while_packing_or_before_an_engine_opens(void **state)
{
    const struct stable *stable = *state;
    sl_error error;
    struct victim victim = open_victim(stable, TINY_DENSE);
    char *packed = path_join(stable->folder, "packed.gguf", &error);
    sl_observer observer = {sizeof observer, &victim, .progress = overwrite};
    sl_pack_options options = {sizeof options, .threads = 1, .observer = &observer};
    assert_failed(sl_pack(victim.model, packed, &options, &error), &error, SL_ERROR_IO, "has changed");
    assert_false(file_exists(packed));
    assert_failed(sl_engine_open(victim.model, NULL, &error), &error, SL_ERROR_IO, "has changed");
    free(packed);
    close_victim(&victim);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_mid_run),
        cmocka_unit_test(other_weights_show_in_the_fingerprint_and_the_sample),
        cmocka_unit_test(while_packing_or_before_an_engine_opens),
    };
    return cmocka_run_group_tests(tests, stable_setup, stable_teardown);
}
