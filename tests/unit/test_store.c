/* The store lends the right bytes whatever its size, the order in which reads complete, or the reads that
 * fail. */
#include "mock_copy_queue.h"
#include "mock_source.h"
#include "support.h"

#include "store/host_cache.h"
#include "store/store.h"

#include <stdlib.h>
#include <string.h>

enum { FILE_BYTES = 4 * MIB, SLABS = 48, GROUPS = 6, GROUP_SIZE = 24, TOP_K = 4, ROW_LIMIT = 12 };

struct fixture {
    uint8_t *file;
    uint64_t seed, reads; /* one for each range that was made */
    struct weight_index weights;
    struct mock_source mock;
    struct mock_copy_queue queue;
    struct ledger ledger, host; /* the second only with a host cache */
    struct device *device;
    struct store *store;
    bool shares; /* passes publish the table of experts, and give the CPU half of the misses */
    sl_error error;
};

static struct file_range random_range(struct fixture *f, uint64_t bytes)
{
    return (struct file_range){0, random_next(&f->seed) % (FILE_BYTES - bytes), bytes};
}

static struct slab random_slab(struct fixture *f, uint64_t bytes, size_t ranges)
{
    struct slab slab = {0};
    for (size_t i = 0; i < ranges; i++)
        slab.ranges[i] = random_range(f, i ? bytes / 16 : bytes);
    f->reads += ranges;
    return slab;
}

static struct fixture *make_fixture(void)
{
    struct fixture *f = calloc(1, sizeof *f);
    f->file = malloc(FILE_BYTES);
    for (size_t i = 0; i < FILE_BYTES; i++)
        f->file[i] = (uint8_t)random_next(&f->seed);
    f->weights = (struct weight_index){.group_size = GROUP_SIZE};
    weight_index_allow_rows(&f->weights, random_slab(f, 100, SLAB_RANGES));
    f->reads = 0;
    for (size_t i = 0; i < SLABS; i++)
        assert_true(weight_index_add_slab(&f->weights, random_slab(f, 90000 + i % 3 * 50000, 1 + i / 3 % 3),
                                          &f->error));
    for (size_t i = 0; i < GROUPS * GROUP_SIZE; i++) {
        /* In each group, one of the matrices has from none to three ranges. */
        size_t group = i / GROUP_SIZE;
        struct expert_ranges expert;
        for (unsigned matrix = 0; matrix < EXPERT_MATRICES; matrix++)
            expert_ranges_set(
                &expert, matrix,
                random_slab(f, 9000 << (matrix == 2) * group % 3, matrix == group % 3 ? group % 4 : 1));
        assert_true(weight_index_add_expert(&f->weights, expert, &f->error));
    }
    mock_source_init(&f->mock, f->file, FILE_BYTES);
    f->ledger.budget = cpu_bytes(1) + ledger_cost(weight_index_largest(&f->weights));
    f->device = cpu_open(NULL, 1, &f->ledger, &f->error);
    return f;
}

static int setup(void **state)
{
    struct fixture *f = *state = make_fixture();
    f->store = store_open(&f->weights, &f->mock.source, f->device, &f->ledger, &f->error);
    return f->store ? 0 : -1;
}

/* Room for all the slabs and experts, which are each kept in whole extents. */
static uint64_t host_spare_bytes(const struct fixture *f)
{
    return ledger_cost(weight_index_largest(&f->weights) + EXTENT);
}

/* The CPU plays a device with memory of its own. */
static int open_with_host_cache(struct fixture *f)
{
    mock_copy_queue_init(&f->queue);
    f->device->caps = (struct device_caps){.own_memory = true, .asynchronous = true};
    f->device->copies = &f->queue.copies;
    f->ledger.budget += ledger_cost(expert_table_bytes(&f->weights));
    f->host.budget = host_cache_bytes(&f->weights) + host_spare_bytes(f);
    f->store = store_open(&f->weights, &f->mock.source, f->device, &f->host, &f->error);
    return f->store ? 0 : -1;
}

static int setup_with_host_cache(void **state)
{
    return open_with_host_cache(*state = make_fixture());
}

static int setup_with_table(void **state)
{
    struct fixture *f = *state = make_fixture();
    assert_true(ARRAY_PUSH(&f->weights.tables, ((struct file_range){0, 12345, FILE_BYTES - FILE_BYTES / 8}),
                           &f->error));
    return open_with_host_cache(f);
}

static int setup_with_cpu_share(void **state)
{
    int status = setup_with_host_cache(state);
    struct fixture *f = *state;
    f->shares = true;
    offload_init(store_offload(f->store), store_experts(f->store), f->device, 1, 0.5);
    return status;
}

static int teardown(void **state)
{
    struct fixture *f = *state;
    store_close(f->store);
    f->device->close(f->device);
    bool balanced = f->ledger.used == 0 && f->host.used == 0 && f->queue.pins == 0 &&
                    f->queue.done == f->queue.count && f->mock.source.in_flight == 0;
    weight_index_free(&f->weights);
    free(f->file);
    free(f);
    return balanced ? 0 : -1;
}

static void assert_holds(const struct fixture *f, const buffer *const *data, const struct file_range *ranges,
                         size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (ranges[i].bytes)
            assert_true(data[i] && memcmp(data[i], f->file + ranges[i].offset, ranges[i].bytes) == 0);
        else
            assert_null(data[i]);
}

static bool use_slabs(struct fixture *f, uint32_t slab, uint32_t end)
{
    while (slab < end) {
        struct slab_data data[SLABS] = {0};
        uint32_t count = 0;
        do
            if (!store_take(f->store, slab + count, count == 0, &data[count], &f->error))
                return false;
        while (*data[count].ranges && slab + ++count < end);
        assert_int_not_equal(count, 0);
        for (uint32_t i = 0; i < count; i++, slab++)
            assert_holds(f, data[i].ranges, f->weights.slabs.items[slab].ranges, SLAB_RANGES);
        store_return(f->store);
    }
    return true;
}

/* Checks the experts' bytes, and takes them out of `wanted`. */
static void use_loaded(const struct fixture *f, uint32_t group, const struct loaded_expert *loaded,
                       uint32_t count, uint32_t *wanted)
{
    for (const struct loaded_expert *d = loaded; d < loaded + count; d++) {
        assert_true(*wanted >> d->expert & 1);
        *wanted ^= 1U << d->expert;
        assert_holds(f, d->data, f->weights.experts.items[group * GROUP_SIZE + d->expert].ranges,
                     EXPERT_RANGES);
    }
}

/* Every entry of the table must be right, since the device may pick any. */
static void use_table(struct fixture *f, uint32_t group, uint32_t *wanted)
{
    const struct loaded_expert *table =
        (const struct loaded_expert *)loader_publish(store_experts(f->store), group);
    for (uint32_t i = 0; i < GROUP_SIZE; i++)
        if (table[i].data[EXPERT_DOWN] || table[i].data[EXPERT_GATE]) {
            *wanted |= 1U << i;
            use_loaded(f, group, &table[i], 1, wanted);
        }
}

/* The CPU's experts must stay in place until their release, whatever the loader does meanwhile. */
static bool borrow_share(struct fixture *f, struct loaded_expert *borrowed, uint32_t *count)
{
    struct offload *offload = store_offload(f->store);
    uint32_t offsets[GROUP_SIZE + 1];
    for (uint32_t i = 0; i <= GROUP_SIZE; i++)
        offsets[i] = i;
    offload_split(offload, (struct offload_terms){offsets, .row_limit = GROUP_SIZE}, (bool[GROUP_SIZE]){0});
    for (uint32_t more; offload->waiting; *count += more) {
        offload->loader->source->poll(offload->loader->source);
        if (!offload_collect(offload, borrowed + *count, &more, &f->error))
            return false;
    }
    return true;
}

static bool use_experts(struct fixture *f, uint32_t group, uint32_t rows, bool prefetch)
{
    uint32_t selected[ROW_LIMIT * TOP_K] = {0}, wanted = 0, count;
    for (uint32_t i = 0; i < rows * TOP_K; i++) {
        selected[i] = i % TOP_K ? (selected[i - 1] + 5) % GROUP_SIZE : random_next(&f->seed) % GROUP_SIZE;
        wanted |= 1U << selected[i];
    }
    struct expert_loader *loader = store_experts(f->store);
    struct loaded_expert borrowed[GROUP_SIZE];
    uint32_t borrowed_count = 0;
    if (f->shares)
        use_table(f, group, &wanted);
    loader_request(loader, group, selected, rows, TOP_K);
    if (f->shares && !borrow_share(f, borrowed, &borrowed_count))
        return false;
    loader_advance(loader);
    if (prefetch)
        loader_prefetch(loader, (group + 1) % GROUPS, selected, rows * TOP_K,
                        group % 2 ? PREFETCH_SURE : PREFETCH_LIKELY);
    while (loader->wanted_count) {
        struct loaded_expert loaded[5];
        if (!loader_collect(loader, loaded, COUNT_OF(loaded), &count, &f->error))
            return false;
        if (!count && loader->source->in_flight)
            loader->source->wait(loader->source);
        use_loaded(f, group, loaded, count, &wanted);
        store_return(f->store);
    }
    if (f->shares) {
        offload_promote(store_offload(f->store));
        use_loaded(f, group, borrowed, borrowed_count, &wanted);
        offload_release(store_offload(f->store));
    }
    assert_int_equal(wanted, 0);
    return true;
}

static bool run_pass(struct fixture *f, uint32_t groups, uint32_t rows, bool prefetch)
{
    store_begin_pass(f->store);
    struct slab embedding_row = random_slab(f, 100, SLAB_RANGES);
    struct slab_data data;
    bool ok = store_read_embedding_rows(f->store, &embedding_row, 1, &data, &f->error);
    if (ok)
        assert_holds(f, data.ranges, embedding_row.ranges, SLAB_RANGES);
    for (uint32_t g = 0; ok && g < groups; g++)
        ok = use_slabs(f, g * SLABS / GROUPS, (g + 1) * SLABS / GROUPS) && use_experts(f, g, rows, prefetch);
    if (f->shares)
        offload_release(store_offload(f->store));
    store_end_pass(f->store);
    assert_true(f->ledger.used <= f->ledger.budget && f->host.used <= f->host.budget);
    return ok;
}

static uint64_t spare_bytes(const struct fixture *f)
{
    return ledger_cost(weight_index_largest(&f->weights) - weight_index_smallest(&f->weights));
}

static void survives_resizing_early_ends_and_failed_reads(void **state)
{
    struct fixture *f = *state;
    unsigned failures = 0;
    for (int round = 0; round < 60; round++) {
        uint64_t taken = random_next(&f->seed) % spare_bytes(f);
        assert_ok(ledger_charge(&f->ledger, taken, &f->error), &f->error);
        uint64_t taken_of_host = f->host.budget ? random_next(&f->seed) % host_spare_bytes(f) : 0;
        assert_ok(ledger_charge(&f->host, taken_of_host, &f->error), &f->error);
        f->mock.failing = f->mock.started + 1 + random_next(&f->seed) % 200;
        for (int pass = 0; pass < 3; pass++) {
            uint32_t groups = pass == 1 ? random_next(&f->seed) % GROUPS : GROUPS;
            if (!run_pass(f, groups, round % 3 ? 1 : ROW_LIMIT, round % 2)) {
                assert_failed(false, &f->error, SL_ERROR_IO, "injected");
                failures++;
            }
        }
        ledger_credit(&f->ledger, taken);
        ledger_credit(&f->host, taken_of_host);
    }
    assert_in_range(failures, 15, 60);
}

static void reads_nothing_twice_when_all_fits(void **state)
{
    struct fixture *f = *state;
    for (int pass = 0; pass < 20; pass++)
        assert_ok(run_pass(f, GROUPS, ROW_LIMIT, false), &f->error);
    assert_int_equal(f->mock.started, f->reads);
    struct expert_counts counts = store_view(f->store).experts;
    assert_int_equal(counts.uses - counts.hits, GROUPS * GROUP_SIZE);
}

static void never_shrinks_below_what_works(void **state)
{
    struct fixture *f = *state;
    assert_ok(run_pass(f, GROUPS, 1, false), &f->error);
    assert_failed(ledger_charge(&f->ledger, spare_bytes(f) + 1, &f->error), &f->error, SL_ERROR_BUDGET,
                  "no room");
    assert_ok(ledger_charge(&f->ledger, spare_bytes(f), &f->error), &f->error);
    assert_ok(run_pass(f, GROUPS, ROW_LIMIT, true), &f->error);
    ledger_credit(&f->ledger, spare_bytes(f));
}

/* Counts the disk's reads once the caches are warm, apart from those of embedding rows. */
static uint64_t steady_state_reads(struct fixture *f, uint64_t taken, uint64_t taken_of_host)
{
    enum { PASSES = 30 };
    assert_ok(ledger_charge(&f->ledger, taken, &f->error), &f->error);
    assert_ok(ledger_charge(&f->host, taken_of_host, &f->error), &f->error);
    uint64_t before = 0;
    for (int pass = -2 * PASSES; pass < PASSES; pass++) {
        before = pass == 0 ? f->mock.started : before;
        assert_ok(run_pass(f, GROUPS, 2, false), &f->error);
    }
    ledger_credit(&f->ledger, taken);
    ledger_credit(&f->host, taken_of_host);
    return f->mock.started - before - PASSES * SLAB_RANGES;
}

static void embedding_rows_come_from_the_host_once_read(void **state)
{
    struct fixture *f = *state;
    for (int pass = 0; pass < 100; pass++)
        assert_ok(run_pass(f, 0, 1, false), &f->error);
    /* One range in eight lies outside the table, and then its whole row is read from the disk. */
    assert_in_range(f->mock.started, 50, 150);
}

static void the_host_spares_the_disk(void **state)
{
    struct fixture *f = *state;
    assert_int_equal(steady_state_reads(f, spare_bytes(f), 0), 0);
    assert_int_not_equal(steady_state_reads(f, spare_bytes(f), host_spare_bytes(f)), 0);
}

/* Neither cache holds all the experts, and both together do. */
static void the_two_caches_add_up(void **state)
{
    struct fixture *f = *state;
    struct weight_totals totals = weight_index_totals(&f->weights);
    uint64_t size = weight_index_largest(&f->weights) - EXTENT, host = 2 * EXTENT;
    struct residency residency = weight_index_residency(&f->weights, size);
    assert_true(!residency.streamed && residency.cache < totals.experts && host < totals.experts);
    uint64_t alone = steady_state_reads(f, ledger_cost(EXTENT), host_spare_bytes(f));
    uint64_t together = steady_state_reads(f, ledger_cost(EXTENT), host_spare_bytes(f) - ledger_cost(host));
    assert_in_range(together, 0, alone / 20 - 1);
}

/* No miss is uploaded, so every hit is a promotion's. */
static void the_cpu_s_experts_move_up(void **state)
{
    struct fixture *f = *state;
    store_offload(f->store)->forced_share = 1;
    steady_state_reads(f, ledger_cost(EXTENT), 0);
    struct expert_counts counts = store_view(f->store).experts;
    assert_in_range(counts.offloaded, (counts.uses - counts.hits) * 0.98, counts.uses);
    assert_in_range(counts.hits, counts.uses / 4, counts.uses);
}

/* Returns how many of eight misses the CPU takes, if it is so many times as slow as the link. */
static uint32_t share_after_learning(struct fixture *f, double slowness)
{
    enum { MISSES = 8 };
    struct offload *offload = store_offload(f->store);
    uint32_t taken = 0;
    for (int layer = 0; layer < 400; layer++) {
        struct loaded_expert borrowed[MISSES];
        taken = 0;
        loader_request(offload->loader, 0, (uint32_t[MISSES]){0, 1, 2, 3, 4, 5, 6, 7}, 1, MISSES);
        assert_ok(borrow_share(f, borrowed, &taken), &f->error);
        double bytes = 0;
        for (uint32_t i = 0; i < taken; i++)
            bytes += (double)expert_span(&f->weights.experts.items[borrowed[i].expert]);
        offload_finish(offload, offload->batch_start + slowness * bytes / f->queue.copies.rate);
        offload_release(offload);
        loader_drain(offload->loader);
    }
    return taken;
}

static void the_split_follows_the_measured_times(void **state)
{
    struct fixture *f = *state;
    store_offload(f->store)->forced_share = -1;
    assert_ok(ledger_charge(&f->ledger, ledger_cost(EXTENT), &f->error), &f->error);
    assert_ok(run_pass(f, 0, 1, false), &f->error);
    assert_int_equal(share_after_learning(f, 3), 2);
    assert_int_equal(share_after_learning(f, 1), 4);
    assert_int_equal(share_after_learning(f, 0.01), 8);
    ledger_credit(&f->ledger, ledger_cost(EXTENT));
}

static void kept_slabs_are_spread_evenly(void **state)
{
    const struct fixture *f = *state;
    bool kept[SLABS] = {0};
    for (uint32_t count = 1, order = 0; count <= SLABS; count++) {
        uint32_t slab = weight_index_keep_order(&f->weights, &order);
        assert_false(kept[slab]);
        kept[slab] = true;
        for (uint32_t i = 0, gap = 0; i < SLABS; i++) {
            gap = kept[i] ? 0 : gap + 1;
            assert_true(gap < 2 * SLABS / count);
        }
    }
}

/* A large cache searches only some of its sites for each new expert. */
static void a_large_cache_fills_up_and_finds_the_last_free_place(void **state)
{
    (void)state;
    enum { PLACES = 10000, FREE = 5000 };
    struct expert_cache cache;
    assert_true(expert_cache_init(&cache, 2 * PLACES, 1, &(sl_error){0}));
    expert_cache_resize(&cache, PLACES);
    for (uint32_t i = 0; i < PLACES; i++) {
        assert_true(expert_cache_place(&cache, i, 1, INFINITY));
        cache.entries[i].pins = i != FREE;
    }
    assert_int_equal(cache.block_count, PLACES);
    for (uint32_t i = PLACES; i < PLACES + 4; i++) {
        assert_true(expert_cache_place(&cache, i, 1, INFINITY));
        assert_int_equal(cache.entries[i].offset, FREE);
    }
    assert_false(expert_cache_place(&cache, FREE, 2, INFINITY));
    expert_cache_free(&cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_large_cache_fills_up_and_finds_the_last_free_place),
        cmocka_unit_test_setup_teardown(survives_resizing_early_ends_and_failed_reads, setup, teardown),
        cmocka_unit_test_setup_teardown(reads_nothing_twice_when_all_fits, setup, teardown),
        cmocka_unit_test_setup_teardown(never_shrinks_below_what_works, setup, teardown),
        cmocka_unit_test_setup_teardown(kept_slabs_are_spread_evenly, setup, teardown),
        cmocka_unit_test_setup_teardown(survives_resizing_early_ends_and_failed_reads, setup_with_table,
                                        teardown),
        cmocka_unit_test_setup_teardown(reads_nothing_twice_when_all_fits, setup_with_host_cache, teardown),
        cmocka_unit_test_setup_teardown(embedding_rows_come_from_the_host_once_read, setup_with_table,
                                        teardown),
        cmocka_unit_test_setup_teardown(survives_resizing_early_ends_and_failed_reads, setup_with_cpu_share,
                                        teardown),
        cmocka_unit_test_setup_teardown(the_cpu_s_experts_move_up, setup_with_cpu_share, teardown),
        cmocka_unit_test_setup_teardown(the_split_follows_the_measured_times, setup_with_cpu_share, teardown),
        cmocka_unit_test_setup_teardown(the_host_spares_the_disk, setup_with_host_cache, teardown),
        cmocka_unit_test_setup_teardown(the_two_caches_add_up, setup_with_host_cache, teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
