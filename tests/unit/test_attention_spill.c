/* Attention over spilled pages: a model under its smallest KV budget, beside a copy that has no limit. */
#include "base/file.h"
#include "support.h"
#include "tiny_model.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { SEQUENCES = 2, TREE_ROWS = 8, CHUNK_ROWS = 50, TOKENS = 600 };
enum { ROOMY, TIGHT, TWINS };

struct twins {
    struct tiny_model *tiny[TWINS];
    struct sequence *sequences[TWINS][SEQUENCES];
    uint64_t seed;
    sl_error error;
};

static struct twins twins_open(const char *folder, enum tiny_kind kind, uint32_t bits)
{
    struct twins t = {.seed = bits};
    setenv("XDG_CACHE_HOME", folder, 1);
    for (size_t twin = 0; twin < TWINS; twin++) {
        t.tiny[twin] = tiny_open(folder, kind);
        struct model_layout *layout = t.tiny[twin]->layout;
        assert_ok(layout_choose_kv(layout, bits, 0, &t.error), &t.error);
        if (twin == TIGHT)
            layout->kv.budget =
                kv_cache_smallest_budget(&layout->kv, TOKENS, (2 * SEQUENCES - 1) * PAGE_TOKENS + 1);
        for (size_t i = 0; i < SEQUENCES; i++) {
            t.sequences[twin][i] = sequence_create(&t.tiny[twin]->model->kv, TREE_ROWS, &t.error);
            assert_ok(t.sequences[twin][i], &t.error);
        }
    }
    return t;
}

static void twins_close(struct twins *t)
{
    for (size_t twin = 0; twin < TWINS; twin++) {
        for (size_t i = 0; i < SEQUENCES; i++)
            sequence_free(t->sequences[twin][i]);
        assert_int_equal(t->tiny[twin]->model->kv.resident_bytes, 0);
        tiny_close(t->tiny[twin]);
    }
}

/* Runs a chain, or a random tree, for each sequence, with their rows interleaved. If the pass works under
 * the budget, the other model must give the same logits, and both commit the last row. */
static bool step(struct twins *t, uint32_t count, bool tree)
{
    uint64_t seed = random_next(&t->seed);
    for (size_t twin = TWINS; twin--;) {
        struct row rows[SEQUENCES * CHUNK_ROWS];
        uint64_t same = seed;
        for (uint32_t i = 0; i < SEQUENCES * count; i++) {
            uint32_t earlier = i / SEQUENCES;
            int32_t parent = (int32_t)(tree ? random_next(&same) % (earlier + 1) : earlier) - 1;
            sl_token token = (sl_token)(random_next(&same) % TINY_VOCABULARY);
            rows[i] = (struct row){t->sequences[twin][i % SEQUENCES], token, parent, true};
        }
        if (!forward(t->tiny[twin]->model, rows, SEQUENCES * count, NULL, &t->error))
            return false;
    }
    for (uint32_t row = 0; row < SEQUENCES * count; row++)
        assert_memory_equal(forward_logits(t->tiny[TIGHT]->model, row),
                            forward_logits(t->tiny[ROOMY]->model, row), sizeof(float) * TINY_VOCABULARY);
    assert_true(t->tiny[TIGHT]->model->kv.resident_bytes < t->tiny[TIGHT]->layout->kv.budget);
    for (size_t twin = 0; twin < TWINS; twin++)
        for (size_t i = 0; i < SEQUENCES; i++)
            assert_ok(
                forward_commit(t->tiny[twin]->model, t->sequences[twin][i], (int32_t)count - 1, &t->error),
                &t->error);
    return true;
}

static void fill(struct twins *t)
{
    while (t->sequences[TIGHT][0]->length < TOKENS) {
        assert_ok(step(t, CHUNK_ROWS, false), &t->error);
        assert_ok(step(t, TREE_ROWS, true), &t->error);
    }
    /* A window frees its old pages anyway, so only full attention shows that pages were spilled. */
    const struct kv_layout *kv = &t->tiny[TIGHT]->layout->kv;
    unsigned full = 0;
    while (full < kv->group_count && kv->groups[full].window)
        full++;
    assert_true(full < kv->group_count && t->sequences[TIGHT][0]->tables[full].first_resident > 2);
}

static void spilling_changes_no_bit(void **state)
{
    for (enum tiny_kind kind = 0; kind < TINY_KINDS; kind++)
        for (uint32_t bits = 16; bits >= 4; bits /= 2) {
            struct twins t = twins_open(*state, kind, bits);
            fill(&t);
            twins_close(&t);
        }
}

static void a_pass_reads_each_page_once(void **state)
{
    struct twins t = twins_open(*state, TINY_EXPERTS, 16);
    uint64_t bytes_read = 0, pages = 0;
    t.tiny[TIGHT]->model->kv.spill_options.bytes_read = &bytes_read;
    fill(&t);
    bytes_read = 0;
    assert_ok(step(&t, TREE_ROWS, true), &t.error);
    for (size_t i = 0; i < SEQUENCES; i++)
        pages += t.sequences[TIGHT][i]->tables[0].first_resident;
    assert_int_equal(bytes_read, pages * t.tiny[TIGHT]->layout->kv.groups[0].page_bytes);
    twins_close(&t);
}

static void a_full_disk_commits_nothing(void **state)
{
    struct twins t = twins_open(*state, TINY_EXPERTS, 16);
    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &before), 0);
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){80 * KIB, before.rlim_max}), 0);
    bool ok = true;
    while (ok && t.sequences[TIGHT][0]->length < TOKENS)
        ok = step(&t, CHUNK_ROWS, false);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &before), 0);
    assert_failed(ok, &t.error, SL_ERROR_IO, "cannot write");
    fill(&t);
    twins_close(&t);
}

/* The spill file has no name, so it is found among this process's descriptors. */
static void cut_spill_file(void)
{
    sl_error error;
    struct names descriptors = {0};
    assert_ok(path_list("/proc/self/fd", &descriptors, &error), &error);
    for (size_t i = 0; i < descriptors.count; i++) {
        char *link = strdup(path_join("/proc/self/fd", descriptors.items[i]).text), target[4096] = "";
        if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, "/sluice/")) {
            assert_non_null(strstr(target, "(deleted)"));
            assert_int_equal(truncate(link, 64 * KIB), 0);
        }
        free(link);
    }
    names_free(&descriptors);
}

static void a_read_error_commits_nothing(void **state)
{
    struct twins t = twins_open(*state, TINY_EXPERTS, 16);
    fill(&t);
    const struct sequence *sequence = t.sequences[TIGHT][0];
    uint32_t length = sequence->length;
    cut_spill_file();
    assert_failed(step(&t, 1, false), &t.error, SL_ERROR_IO, "cannot read");
    assert_int_equal(sequence->length, length);
    assert_int_equal(sequence->tentative.count, 0);
    twins_close(&t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(spilling_changes_no_bit, folder_setup, folder_teardown),
        cmocka_unit_test_setup_teardown(a_pass_reads_each_page_once, folder_setup, folder_teardown),
        cmocka_unit_test_setup_teardown(a_full_disk_commits_nothing, folder_setup, folder_teardown),
        cmocka_unit_test_setup_teardown(a_read_error_commits_nothing, folder_setup, folder_teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
