/* Cgroup limits, cores and NUMA nodes, read from a mock of /proc and /sys; pinning; and the ledger. */
#include "support.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/ledger.h"
#include "base/os/cgroup.h"
#include "base/os/pinning.h"
#include "base/os/topology.h"

#include <stdio.h>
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

static void write_cpu(const char *root, unsigned cpu, const char *name, const char *text)
{
    char path[128];
    snprintf(path, sizeof path, "sys/devices/system/cpu/cpu%u/%s", cpu, name);
    write_below(root, path, text);
}

/* `expected` has a mask of CPUs for each thread, or is NULL if they are not to be pinned. */
static void assert_shares(const char *root, uint64_t allowed, unsigned threads, const uint64_t *expected)
{
    struct id_set shares[8];
    assert_int_equal(topology_share_cores(root, &(struct id_set){{allowed}}, threads, shares),
                     expected != NULL);
    for (unsigned i = 0; expected && i < threads; i++)
        assert_memory_equal(&shares[i], &(struct id_set){{expected[i]}}, sizeof *shares);
}

static void threads_get_different_cores_fastest_first(void **state)
{
    assert_shares(*state, 0x1e, 2, (uint64_t[]){0x0a, 0x14});

    /* CPUs 0 and 1 are efficiency cores. The performance cores are 2 with 5, 3 with 6, and 4 with 7. */
    static const char *const siblings[] = {"0\n",   "1\n",   "2,5\n", "3,6\n",
                                           "4,7\n", "2,5\n", "3,6\n", "4,7\n"};
    for (unsigned cpu = 0; cpu < COUNT_OF(siblings); cpu++) {
        write_cpu(*state, cpu, "topology/thread_siblings_list", siblings[cpu]);
        write_cpu(*state, cpu, "cpu_capacity", "1024\n");
        write_cpu(*state, cpu, "cpufreq/cpuinfo_max_freq",
                  cpu < 2 ? "3800000\n" : (cpu % 3 ? "5000000\n" : "5200000\n"));
    }
    assert_int_equal(topology_core_count(*state, &(struct id_set){{0xff}}), 5);
    assert_shares(*state, 0xff, 5, (uint64_t[]){0x48, 0x24, 0x90, 0x01, 0x02});
    assert_shares(*state, 0xff, 4, (uint64_t[]){0x4a, 0x24, 0x90, 0x01});
    assert_shares(*state, 0xff, 2, (uint64_t[]){0xd8, 0x24});
    assert_shares(*state, 0xff, 1, (uint64_t[]){0xfc});
    assert_shares(*state, 0x62, 3, (uint64_t[]){0x40, 0x20, 0x02});
    assert_shares(*state, 0xff, 6, NULL);
    assert_shares(*state, 0x24, 2, NULL);

    write_cpu(*state, 3, "cpu_capacity", "400\n");
    assert_shares(*state, 0xff, 2, (uint64_t[]){0x25, 0x92});

    write_below(*state, "proc/self/cgroup", "0::/\n");
    write_below(*state, "proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
    write_below(*state, "sys/fs/cgroup/cpu.max", "200000 100000\n");
    assert_shares(*state, 0xff, 2, NULL);
    assert_shares(*state, 0x03, 2, (uint64_t[]){0x01, 0x02});
}

static void only_allowed_nodes_with_allowed_cpus_are_local(void **state)
{
    write_below(*state, "sys/devices/system/node/node0/cpulist", "0-3,8-11\n");
    write_below(*state, "sys/devices/system/node/node1/cpulist", "4-7,12,5000-9000\n");
    write_below(*state, "sys/devices/system/node/node2/cpulist", "\n");
    static const struct {
        uint64_t cpus, nodes, local;
    } cases[] = {{0xffff, 0xf, 3}, {0xffff, 0x6, 2}, {0x0800, 0xf, 1}, {0x1000, 0xf, 2}, {0x2000, 0xf, 0}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct id_set cpus = {{cases[i].cpus}}, nodes = {{cases[i].nodes}};
        assert_int_equal(topology_local_nodes(*state, &cpus, &nodes).words[0], cases[i].local);
    }
}

static void assert_affinity(const struct id_set *expected)
{
    struct id_set found;
    assert_true(os_get_affinity(pthread_self(), &found));
    assert_memory_equal(&found, expected, sizeof found);
}

/* This thread plays worker 1. Its clock is made up, so it seems to wait for its core whenever it is awake. */
static void a_worker_avoids_its_caller_and_unpins_when_crowded(void **state)
{
    sl_error error;
    struct id_set allowed, shares[2];
    if (!os_get_affinity(pthread_self(), &allowed) || !topology_share_cores(*state, &allowed, 2, shares)) {
        skip();
        return;
    }
    int cpus[2] = {0};
    for (unsigned i = 0; i < 2; i++)
        while (!id_set_has(&shares[i], (unsigned)cpus[i]))
            cpus[i]++;
    struct pinning *pinning = pinning_create(*state, 2, &error);
    assert_ok(pinning, &error);
    pinning_join(pinning, 1, 0);
    assert_affinity(&shares[1]);
    pinning_follow_caller(pinning, cpus[1]);
    assert_affinity(&shares[0]);
    pinning_review(pinning, 1, 100, 100);
    assert_affinity(&shares[0]);

    pinning_review(pinning, 1, 200, 0);
    assert_affinity(&allowed);
    pinning_follow_caller(pinning, cpus[0]);
    pinning_review(pinning, 1, 201, 0);
    assert_affinity(&allowed);
    pinning_review(pinning, 1, 300, 0);
    assert_affinity(&shares[1]);

    /* An affinity from outside stands. */
    assert_true(os_set_affinity(pthread_self(), &shares[0]));
    for (int now = 400; now <= 500; now += 100) {
        pinning_review(pinning, 1, now, 0);
        assert_affinity(&shares[0]);
    }
    pinning_destroy(pinning);
    assert_true(os_set_affinity(pthread_self(), &allowed));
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
        cmocka_unit_test_setup_teardown(threads_get_different_cores_fastest_first, folder_setup,
                                        folder_teardown),
        cmocka_unit_test_setup_teardown(only_allowed_nodes_with_allowed_cpus_are_local, folder_setup,
                                        folder_teardown),
        cmocka_unit_test_setup_teardown(a_worker_avoids_its_caller_and_unpins_when_crowded, folder_setup,
                                        folder_teardown),
        cmocka_unit_test(withheld_memory_comes_back_when_restored_or_needed),
        cmocka_unit_test(sizes_in_messages_round_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
