/* The store hands out the right bytes whatever its size, the order of arrivals, or the reads that fail. */
#include "mock_source.h"
#include "support.h"

#include "store/store.h"

#include <stdlib.h>
#include <string.h>

enum { FILE_BYTES = 4 * MIB, SLABS = 48, GROUPS = 6, GROUP_SIZE = 24, EACH = 4, STEP_LIMIT = 12 };

struct fixture {
    uint8_t *file;
    uint64_t seed;
    struct inventory inventory;
    struct mock_source mock;
    struct ledger ledger;
    struct device *device;
    struct store *store;
    sl_error error;
};

static struct range random_range(struct fixture *f, uint64_t bytes)
{
    return (struct range){0, random_next(&f->seed) % (FILE_BYTES - bytes), bytes};
}

static int setup(void **state)
{
    struct fixture *f = *state = calloc(1, sizeof *f);
    f->file = malloc(FILE_BYTES);
    for (size_t i = 0; i < FILE_BYTES; i++)
        f->file[i] = (uint8_t)random_next(&f->seed);
    f->inventory = (struct inventory){.group_size = GROUP_SIZE, .snippet_bytes = 100};
    for (size_t i = 0; i < SLABS; i++)
        assert_true(ARRAY_PUSH(&f->inventory.slabs, random_range(f, 90000 + i % 3 * 50000), &f->error));
    for (size_t i = 0; i < GROUPS * GROUP_SIZE; i++) {
        struct bundle bundle = {
            {random_range(f, 9000), random_range(f, 9000), random_range(f, 9000 << i / GROUP_SIZE % 3)}};
        assert_true(ARRAY_PUSH(&f->inventory.bundles, bundle, &f->error));
    }
    mock_source_init(&f->mock, f->file, FILE_BYTES);
    f->ledger.budget = cpu_bytes(1) + ledger_cost(inventory_largest(&f->inventory));
    f->device = cpu_open(NULL, 1, &f->ledger, &f->error);
    f->store = store_open(&f->inventory, &f->mock.source, f->device, &f->ledger, &f->error);
    return f->store ? 0 : -1;
}

static int teardown(void **state)
{
    struct fixture *f = *state;
    store_close(f->store);
    f->device->close(f->device);
    bool balanced = f->ledger.used == 0 && f->mock.source.in_flight == 0;
    inventory_free(&f->inventory);
    free(f->file);
    free(f);
    return balanced ? 0 : -1;
}

static void assert_holds(const struct fixture *f, const buffer *data, struct range range)
{
    assert_int_equal(memcmp(data, f->file + range.offset, range.bytes), 0);
}

static bool use_slabs(struct fixture *f, uint32_t slab, uint32_t end)
{
    while (slab < end) {
        const buffer *data[SLABS] = {0};
        uint32_t count = 0;
        do
            if (!store_take(f->store, slab + count, count == 0, &data[count], &f->error))
                return false;
        while (data[count] && slab + ++count < end);
        assert_int_not_equal(count, 0);
        for (uint32_t i = 0; i < count; i++, slab++)
            assert_holds(f, data[i], f->inventory.slabs.items[slab]);
        store_return(f->store);
    }
    return true;
}

static bool use_bundles(struct fixture *f, uint32_t group, uint32_t steps, bool guess)
{
    uint32_t choices[STEP_LIMIT * EACH] = {0}, wanted = 0, count;
    for (uint32_t i = 0; i < steps * EACH; i++) {
        choices[i] = i % EACH ? (choices[i - 1] + 5) % GROUP_SIZE : random_next(&f->seed) % GROUP_SIZE;
        wanted |= 1U << choices[i];
    }
    store_choose(f->store, group, choices, steps, EACH);
    if (guess)
        store_hint(f->store, (group + 1) % GROUPS, choices, steps * EACH,
                   group % 2 ? HINTS_SURE : HINTS_LIKELY);
    do {
        struct delivery deliveries[DELIVERY_LIMIT];
        if (!store_collect(f->store, deliveries, &count, &f->error))
            return false;
        for (const struct delivery *d = deliveries; d < deliveries + count; d++) {
            assert_true(wanted >> d->choice & 1);
            wanted ^= 1U << d->choice;
            for (size_t part = 0; part < BUNDLE_RANGES; part++)
                assert_holds(f, d->data[part],
                             f->inventory.bundles.items[group * GROUP_SIZE + d->choice].ranges[part]);
        }
        store_return(f->store);
    } while (count);
    assert_int_equal(wanted, 0);
    return true;
}

static bool run_pass(struct fixture *f, uint32_t groups, uint32_t steps, bool guess)
{
    store_begin_pass(f->store);
    struct range snippet = random_range(f, 100);
    const buffer *data;
    bool ok = store_read_snippets(f->store, &snippet, 1, &data, &f->error);
    if (ok)
        assert_holds(f, data, snippet);
    for (uint32_t g = 0; ok && g < groups; g++)
        ok = use_slabs(f, g * SLABS / GROUPS, (g + 1) * SLABS / GROUPS) && use_bundles(f, g, steps, guess);
    store_end_pass(f->store);
    assert_true(f->ledger.used <= f->ledger.budget);
    return ok;
}

static uint64_t spare_bytes(const struct fixture *f)
{
    return ledger_cost(inventory_largest(&f->inventory) - inventory_smallest(&f->inventory));
}

static void survives_resizing_early_ends_and_failed_reads(void **state)
{
    struct fixture *f = *state;
    unsigned failures = 0;
    for (int round = 0; round < 60; round++) {
        uint64_t taken = random_next(&f->seed) % spare_bytes(f);
        assert_ok(ledger_charge(&f->ledger, taken, &f->error), &f->error);
        f->mock.failing = f->mock.started + 1 + random_next(&f->seed) % 200;
        for (int pass = 0; pass < 3; pass++) {
            uint32_t groups = pass == 1 ? random_next(&f->seed) % GROUPS : GROUPS;
            if (!run_pass(f, groups, round % 3 ? 1 : STEP_LIMIT, round % 2)) {
                assert_failed(false, &f->error, SL_ERROR_IO, "injected");
                failures++;
            }
        }
        ledger_credit(&f->ledger, taken);
    }
    assert_in_range(failures, 15, 60);
}

static void reads_nothing_twice_when_all_fits(void **state)
{
    struct fixture *f = *state;
    for (int pass = 0; pass < 20; pass++)
        assert_ok(run_pass(f, GROUPS, STEP_LIMIT, false), &f->error);
    assert_int_equal(f->mock.started, 20 + SLABS + GROUPS * GROUP_SIZE * BUNDLE_RANGES);
    struct fetch_counts counts = store_counts(f->store);
    assert_int_equal(counts.uses - counts.hits, GROUPS * GROUP_SIZE);
}

static void never_shrinks_below_what_works(void **state)
{
    struct fixture *f = *state;
    assert_ok(run_pass(f, GROUPS, 1, false), &f->error);
    assert_failed(ledger_charge(&f->ledger, spare_bytes(f) + 1, &f->error), &f->error, SL_ERROR_BUDGET,
                  "no room");
    assert_ok(ledger_charge(&f->ledger, spare_bytes(f), &f->error), &f->error);
    assert_ok(run_pass(f, GROUPS, STEP_LIMIT, true), &f->error);
    ledger_credit(&f->ledger, spare_bytes(f));
}

static void kept_slabs_are_spread_evenly(void **state)
{
    const struct fixture *f = *state;
    bool kept[SLABS] = {0};
    for (uint32_t count = 1, order = 0; count <= SLABS; count++) {
        uint32_t slab = inventory_keep_order(&f->inventory, &order);
        assert_false(kept[slab]);
        kept[slab] = true;
        for (uint32_t i = 0, gap = 0; i < SLABS; i++) {
            gap = kept[i] ? 0 : gap + 1;
            assert_true(gap < 2 * SLABS / count);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(survives_resizing_early_ends_and_failed_reads, setup, teardown),
        cmocka_unit_test_setup_teardown(reads_nothing_twice_when_all_fits, setup, teardown),
        cmocka_unit_test_setup_teardown(never_shrinks_below_what_works, setup, teardown),
        cmocka_unit_test_setup_teardown(kept_slabs_are_spread_evenly, setup, teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
