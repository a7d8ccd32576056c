/* Predicting speed: the arithmetic on speeds that are given, and the library's calls around it. */
#include "support.h"
#include "tiny_model.h"

#include "api/plan/planning.h"
#include "api/resolve.h"
#include "base/file.h"
#include "base/os/os.h"
#include "plan/prediction.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void assert_near(double value, double expected, double tolerance)
{
    if (!(fabs(value - expected) <= tolerance))
        fail_msg("%g is not within %g of %g", value, tolerance, expected);
}

static void reads_and_arithmetic_overlap_as_far_as_the_machine_lets_them(void **state)
{
    (void)state;
    struct disk_speeds apart = {100, 100, .compute_kept = 1}, shared = {100, 50, .compute_kept = 0.5};
    assert_near(cost_overlap(apart, 3, 100), 3, 1e-9);
    assert_near(cost_overlap(apart, 3, 500), 5, 1e-9);
    assert_near(cost_overlap(shared, 3, 100), 4, 1e-9);
    assert_near(cost_overlap(shared, 3, 500), 8, 1e-9);
    assert_near(cost_overlap((struct disk_speeds){0}, 3, 0), 3, 0);
    assert_true(isnan(cost_overlap((struct disk_speeds){0}, 3, 1)));
}

/* The hit rates are bench/routing.py's, with a tenth, a quarter and a half of the experts cached. */
static void the_curve_follows_real_routing(void **state)
{
    (void)state;
    static const double shares[] = {0.1, 0.25, 0.5};
    static const struct {
        double active, hits[3];
    } traces[] = {
        {6.0 / 128, {0.588, 0.820, 0.962}}, /* Gemma 4 */
        {6.0 / 128, {0.592, 0.846, 0.969}}, /* Qwen3 */
        {8.0 / 256, {0.573, 0.751, 0.895}}, /* Kimi Linear */
        {8.0 / 64, {0.384, 0.626, 0.832}},  /* OLMoE */
        {8.0 / 32, {0.220, 0.460, 0.750}},  /* granite */
    };
    for (size_t t = 0; t < COUNT_OF(traces); t++)
        for (size_t s = 0; s < COUNT_OF(shares); s++)
            assert_near(1 - cost_miss_rate(shares[s], traces[t].active, 0), traces[t].hits[s], 0.09);
    /* With no cache all miss, and a model that takes every expert gains only what is cached. */
    for (int routing = -1; routing <= 1; routing++) {
        assert_near(cost_miss_rate(0, 0.1, routing), 1, 0);
        assert_near(cost_miss_rate(1, 0.1, routing), 0, 0);
    }
    assert_near(cost_miss_rate(0.3, 1, 0), 0.7, 1e-9);
}

/* An H100 with the usual costs of a launch and a round trip. */
static struct machine h100(void)
{
    struct machine machine = machine_nominal(16);
    machine.gpu.matmul[DTYPE_Q4_K] = (struct linear_cost){0.5625 / 2.5e12, 1e-14};
    machine.cpu.matmul[DTYPE_Q4_K].fixed = 0.5625 / 113e9;
    machine.gpu.link = 55.4e9;
    machine.disk = (struct disk_speeds){2.28e9, 2.28e9, .compute_kept = 1};
    return machine;
}

static void assert_speed(struct workload workload, sl_plan plan, double measured_tok_s)
{
    struct machine machine = h100();
    plan.host_budget = GIB;
    struct cost_model model = {.workload = workload, .plan = &plan, .machine = &machine};
    double tok_s = 1 / cost_of_pass(&model, (struct pass_size){.rows = 1, .logit_rows = 1}).seconds;
    assert_near(tok_s / measured_tok_s, 1, 0.25);
}

/* The speeds were measured on an H100 or H200 with 16 cores, with stand-ins of Qwen3-30B-A3B's and
 * Qwen3-32B's shapes. */
static void the_form_for_a_gpu_follows_measured_runs(void **state)
{
    (void)state;
    const uint64_t experts = 17553 * (uint64_t)1e6, streamed = 11290 * (uint64_t)1e6;
    struct workload moe = workload_of_bytes(DTYPE_Q4_K, 0.82e9, 48);
    moe.experts = 128;
    moe.active_experts = 8;
    moe.expert_bytes = (double)experts / 128 / 48;
    moe.work.expert_layers = 48;
    moe.work.expert[DTYPE_Q4_K] = (double)experts / 128 / 0.5625;
    sl_plan plan = {.expert_bytes = experts, .expert_cache = experts};
    assert_speed(moe, plan, 421);
    plan.expert_cache = 6900 * MIB;
    plan.host_expert_cache = experts;
    assert_speed(moe, plan, 226);
    plan.expert_cache = 2800 * MIB;
    assert_speed(moe, plan, 151);
    plan.host_expert_cache = 3800 * MIB;
    assert_speed(moe, plan, 15.4);
    assert_speed(workload_of_bytes(DTYPE_Q4_K, 19.3e9, 64),
                 (sl_plan){.streamed_bytes = streamed, .host_kept = streamed}, 4.66);
}

static sl_preview *preview_at(const char *folder, uint64_t budget, uint64_t set_aside,
                              const sl_speeds *speeds)
{
    sl_error error;
    sl_engine_options options = {sizeof options, .budget = budget, .threads = 1};
    sl_preview *preview = sl_model_preview(folder, &options, 64, set_aside, 0, speeds, &error);
    assert_ok(preview, &error);
    return preview;
}

static void a_preview_that_does_not_fit_names_a_budget_that_does(void **state)
{
    tiny_close(tiny_open(*state, TINY_EXPERTS));
    sl_preview *cramped = preview_at(*state, MIB, 0, NULL);
    uint64_t least = cramped->plan->budget;
    sl_preview *exact = preview_at(*state, least, 0, NULL),
               *shared = preview_at(*state, least, 8 * MIB, NULL);
    assert_true(!cramped->fits && exact->fits && !shared->fits);
    assert_int_equal(shared->plan->budget, least + 8 * MIB);
    assert_null(exact->prediction);
    sl_free(cramped);
    sl_free(exact);
    sl_free(shared);
}

static void speeds_serve_only_for_what_they_measured(void **state)
{
    tiny_close(tiny_open(*state, TINY_RECURRENT));
    sl_error error;
    sl_speeds speeds = {0};
    speeds.machine.cpu.attention[kv_width_index(16)].fixed = 1e-15;
    assert_failed(sl_model_preview(*state, NULL, 0, 0, 0, &speeds, &error), &error, SL_ERROR_ARGUMENT,
                  "another model");

    /* A resident model decodes without the disk, which its first prompt does need. */
    speeds.machine.cpu.matmul[DTYPE_F32].per_row = speeds.machine.cpu.matmul[DTYPE_Q8_0].per_row = 1e-6;
    sl_preview *preview = preview_at(*state, GIB, 0, &speeds);
    double weights = (double)preview->plan->dense_bytes / sizeof(float);
    assert_near(1e6 / preview->prediction->decode_tok_s / weights, 1.1, 0.1);
    assert_true(isnan(preview->prediction->prefill_tok_s));
    sl_free(preview);
}

static void headers_alone_do_not_run(void **state)
{
    sl_error error;
    struct tiny_model *tiny = tiny_open(*state, TINY_WINDOWED);
    tiny->catalog->headers_only = true;
    sl_model model = {.catalog = tiny->catalog};
    assert_failed(sl_engine_open(&model, NULL, &error), &error, SL_ERROR_ARGUMENT, "only the headers");
    assert_failed(sl_measure(&model, NULL, 1, &error), &error, SL_ERROR_ARGUMENT, "only the headers");
    tiny_close(tiny);
}

static void saved_speeds_are_for_their_threads_and_must_be_whole(void **state)
{
    sl_error error;
    setenv("XDG_CACHE_HOME", *state, 1);
    sl_engine_options one = {sizeof one, .threads = 1}, two = {sizeof two, .threads = 2};
    machine_save(&(struct machine){.cpu.operation = 7, .expires = INFINITY}, 1, NULL);
    assert_failed(sl_speeds_recall(&two, &error), &error, SL_ERROR_NOT_FOUND, "sluice doctor");
    sl_speeds *recalled = sl_speeds_recall(&one, &error);
    assert_ok(recalled, &error);
    assert_near(recalled->machine.cpu.operation, 7, 0);
    sl_free(recalled);

    struct names files = {0};
    struct path_text folder;
    assert_ok(path_user_folder(USER_CACHE, &folder, &error) && path_list(folder.text, &files, &error),
              &error);
    assert_int_equal(files.count, 1);
    FILE *file = fopen(path_join(folder.text, names_summarize(&files).text).text, "r+b");
    fseek(file, 100, SEEK_SET);
    fputc(1, file);
    fclose(file);
    assert_failed(sl_speeds_recall(&one, &error), &error, SL_ERROR_NOT_FOUND, "sluice doctor");
    names_free(&files);
}

static double seconds_since_1970(void)
{
    return (double)os_microseconds() / 1e6;
}

static void measurements_expire(void **state)
{
    sl_error error;
    setenv("XDG_CACHE_HOME", *state, 1);
    setenv("HOME", *state, 1);
    setenv("HF_HUB_CACHE", *state, 1);
    setenv("TMPDIR", *state, 1);
    sl_engine_options options = {.threads = 3};
    sl_speeds *speeds = sl_speeds_measure(NULL, &options, 0, 0.001, &error);
    assert_ok(speeds, &error);
    assert_false(api_speeds_expired(speeds));
    assert_near(speeds->machine.expires - seconds_since_1970(), 600, 60);
    assert_failed(sl_speeds_recall(&options, &error), &error, SL_ERROR_NOT_FOUND, "sluice doctor");

    /* Speculation takes a saved profile while it lasts, and else the nominal machine. */
    speeds->machine.cpu.operation = 7;
    machine_save(&speeds->machine, 3, NULL);
    assert_near(machine_best_known(3, NULL, NULL).cpu.operation, 7, 0);
    speeds->machine.expires = seconds_since_1970() - 1;
    machine_save(&speeds->machine, 3, NULL);
    assert_true(api_speeds_expired(speeds));
    assert_failed(sl_speeds_recall(&options, &error), &error, SL_ERROR_NOT_FOUND, "sluice doctor");
    assert_near(machine_best_known(3, NULL, NULL).cpu.operation, machine_nominal(3).cpu.operation, 0);
    sl_free(speeds);
}

static void a_preview_predicts_for_the_gpu_that_was_measured(void **state)
{
    tiny_close(tiny_open(*state, TINY_EXPERTS));
    sl_speeds speeds = {machine_nominal(1)};
    sl_preview *without = preview_at(*state, GIB, 0, &speeds);
    speeds.machine.gpu_memory = 8 * GIB;
    sl_preview *with = preview_at(*state, GIB, 0, &speeds),
               *cramped = preview_at(*state, 100 * MIB, 0, &speeds);
    assert_true(!without->gpu_prediction && !cramped->gpu_prediction && cramped->fits);
    assert_true(with->gpu_prediction->decode_tok_s > 0);
    assert_true(with->gpu_prediction->decode_tok_s != with->prediction->decode_tok_s);
    assert_true(with->prediction->decode_tok_s == without->prediction->decode_tok_s);
    sl_free(without);
    sl_free(with);
    sl_free(cramped);
}

/* Under the sanitizers, this shows that each type's trial stays inside the least memory. */
static void every_type_is_measured_in_the_least_memory(void **state)
{
    sl_error error;
    setenv("HOME", *state, 1);
    setenv("HF_HUB_CACHE", *state, 1);
    setenv("TMPDIR", *state, 1);
    sl_speeds *speeds = sl_speeds_measure(NULL, NULL, 0, 0.001, &error);
    assert_ok(speeds, &error);
    const struct processor_costs *costs = &speeds->machine.cpu;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        assert_true(linear_cost_at(costs->matmul[type], 1) > 0 && costs->matmul[type].fixed >= 0);
    for (size_t i = 0; i < KV_WIDTHS; i++)
        assert_true(linear_cost_at(costs->attention[i], 1) > 0);
    sl_free(speeds);
    assert_failed(sl_speeds_measure(NULL, NULL, 0, NAN, &error), &error, SL_ERROR_ARGUMENT, "seconds");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_and_arithmetic_overlap_as_far_as_the_machine_lets_them),
        cmocka_unit_test(the_curve_follows_real_routing),
        cmocka_unit_test(the_form_for_a_gpu_follows_measured_runs),
        cmocka_unit_test(a_preview_that_does_not_fit_names_a_budget_that_does),
        cmocka_unit_test(speeds_serve_only_for_what_they_measured),
        cmocka_unit_test(headers_alone_do_not_run),
        cmocka_unit_test(saved_speeds_are_for_their_threads_and_must_be_whole),
        cmocka_unit_test(measurements_expire),
        cmocka_unit_test(a_preview_predicts_for_the_gpu_that_was_measured),
        cmocka_unit_test(every_type_is_measured_in_the_least_memory),
    };
    return cmocka_run_group_tests(tests, folder_setup, folder_teardown);
}
