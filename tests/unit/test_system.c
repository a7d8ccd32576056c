/* Cgroup limits, read from a mock of /proc and /sys, and the ledger. */
#include "support.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/ledger.h"
#include "base/os/cgroup.h"

#include <stdlib.h>
#include <string.h>

static void write_below(const char *root, const char *name, const char *text)
{
    sl_error error;
    char *path = string_format(&error, "%s/%s", root, name);
    path_make_parents(path, 0700);
    free(path);
    free(write_file(root, name, text, strlen(text)));
}

static void cgroup_v2_takes_the_tightest_ancestor(void **state)
{
    assert_true(cgroup_limits(*state).memory_room == UINT64_MAX);
    write_below(*state, "proc/self/cgroup", "0::/outer/inner\n");
    write_below(*state, "proc/self/mountinfo",
                "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    write_below(*state, "sys/fs/cgroup/outer/inner/memory.max", "max\n");
    write_below(*state, "sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
    assert_true(cgroup_limits(*state).cores == UINT64_MAX);
    write_below(*state, "sys/fs/cgroup/outer/memory.max", "1000\n");
    write_below(*state, "sys/fs/cgroup/outer/memory.current", "700\n");
    write_below(*state, "sys/fs/cgroup/outer/memory.stat", "anon 200\ninactive_file 400\nactive_file 100\n");
    write_below(*state, "sys/fs/cgroup/outer/cpu.max", "250000 100000\n");
    assert_int_equal(cgroup_limits(*state).memory_room, 800);
    assert_int_equal(cgroup_limits(*state).memory, 1000);
    assert_int_equal(cgroup_limits(*state).cores, 2);
}

static void cgroup_v1_is_found_at_a_containers_mount(void **state)
{
    write_below(*state, "proc/self/cgroup",
                "6:cpuset:/\n5:memory:/docker/1f/job\n3:cpuacct,cpu:/docker/1f\n");
    write_below(
        *state, "proc/self/mountinfo",
        "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n"
        "37 36 0:33 /docker/1f /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpuacct,cpu\n"
        "40 36 0:36 /docker/1f /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
    write_below(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
    write_below(*state, "sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
    write_below(*state, "sys/fs/cgroup/memory/memory.stat", "total_inactive_file 2500\n");
    write_below(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
    write_below(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    assert_int_equal(cgroup_limits(*state).memory_room, 4500);
    assert_int_equal(cgroup_limits(*state).cores, 1);

    write_below(*state, "sys/fs/cgroup/memory/memory.stat",
                "hierarchical_memory_limit 4000\ntotal_inactive_file 2500\n");
    assert_int_equal(cgroup_limits(*state).memory_room, 3500);
    write_below(*state, "sys/fs/cgroup/memory/job/memory.limit_in_bytes", "900\n");
    assert_int_equal(cgroup_limits(*state).memory_room, 900);
}

static void sizes_in_messages_round_up(void **state)
{
    (void)state;
    assert_string_equal(size_text(1).text, "1K");
    assert_string_equal(size_text(64 * MIB + 1).text, "65M");
    assert_string_equal(size_text(4 * GIB).text, "4G");
    assert_string_equal(size_text(GIB + 1).text, "1.01G");
}

static void give_back(void *context, uint64_t bytes)
{
    struct ledger *ledger = context;
    enum { LEAST = 30 };
    if (ledger->used - ledger->withheld >= LEAST + bytes)
        ledger_credit(ledger, bytes);
}

static void withheld_memory_comes_back_when_restored_or_needed(void **state)
{
    (void)state;
    sl_error error;
    struct ledger ledger = {.budget = 100, .used = 90, .reclaim = give_back, .reclaim_context = &ledger};
    ledger_withhold(&ledger, 120);
    assert_int_equal(ledger.withheld, 70);
    assert_int_equal(ledger_room(&ledger), 0);
    ledger_restore(&ledger, 20);
    assert_int_equal(ledger_room(&ledger), 20);
    assert_ok(ledger_charge(&ledger, 45, &error), &error);
    assert_int_equal(ledger.withheld, 25);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(cgroup_v2_takes_the_tightest_ancestor, folder_setup, folder_teardown),
        cmocka_unit_test_setup_teardown(cgroup_v1_is_found_at_a_containers_mount, folder_setup,
                                        folder_teardown),
        cmocka_unit_test(withheld_memory_comes_back_when_restored_or_needed),
        cmocka_unit_test(sizes_in_messages_round_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
