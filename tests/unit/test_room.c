/* What becomes of a request when the budget has no room for its next page. */
#include "rig.h"
#include "support.h"

#include <stdlib.h>

struct room_test {
    struct rig rig;
    struct rig_request requests[2];
    uint64_t taken;
};

/* The first reply needs a second page of the KV cache. */
static void compose(void *context, struct rig_request *requests, size_t index)
{
    (void)context;
    struct rig_request *req = &requests[index];
    req->prompt_count = PAGE_TOKENS - 8;
    for (size_t i = 0; i < req->prompt_count; i++)
        req->text[i] = (sl_token)((7 * i + index) % TINY_VOCABULARY);
    req->request.max_tokens = index ? 2 : RIG_REPLY;
    req->request.temperature = 2;
}

/* The first request is decoding when this returns. */
static struct room_test *begin(struct rig_models *models)
{
    sl_error error;
    struct room_test *test = calloc(1, sizeof *test);
    const sl_model *model = rig_model(models, (struct tiny_recipe){.kind = TINY_EXPERTS}, RIG_NO_DRAFTER);
    struct rig_options options = {
        {sizeof options.engine, .threads = 1, .mode = "baseline"}, .tokens = RIG_PROMPT, .max_batch = 1};
    rig_run_baseline(model, 16, test->requests, COUNT_OF(test->requests), compose, NULL);
    rig_add_smallest_budgets(model, &options);
    assert_ok(rig_open(&test->rig, model, &options, &error), &error);
    rig_submit(&test->rig, test->requests);
    while (test->requests->generation.tokens.count < 2)
        engine_step(test->rig.engine);
    return test;
}

static void take_all_room(struct room_test *test)
{
    struct ledger *ledger = &test->rig.engine->ledger;
    for (uint64_t bytes = GIB; bytes; bytes /= 2)
        test->taken += ledger_charge(ledger, bytes, &(sl_error){0}) ? bytes : 0;
}

static void give_room_back(struct room_test *test)
{
    ledger_credit(&test->rig.engine->ledger, test->taken);
}

static void end(struct room_test *test)
{
    rig_close(&test->rig);
    free(test);
}

static void a_reply_that_cannot_grow_fails_and_keeps_its_text(void **state)
{
    struct room_test *test = begin(*state);
    take_all_room(test);
    rig_drain(&test->rig);
    assert_failed(false, rig_check(test->requests), SL_ERROR_BUDGET, "cut short after 9 tokens");
    assert_int_equal(test->requests->generation.result.finish, SL_FINISH_BUDGET_FULL);
    give_room_back(test);
    end(test);
}

static void scratch_that_a_wider_pass_left_is_no_reason_to_fail(void **state)
{
    struct room_test *test = begin(*state);
    struct model *model = test->rig.engine->model;
    sl_error error;
    assert_ok(
        model_fit_scratch(model, model->device_scratch.size + 256 * KIB, model->host_scratch.size, &error),
        &error);
    take_all_room(test);
    rig_drain(&test->rig);
    assert_null(rig_check(test->requests));
    give_room_back(test);
    end(test);
}

static void a_reply_waits_for_memory_that_is_held_briefly(void **state)
{
    struct room_test *test = begin(*state);
    struct engine *engine = test->rig.engine;
    take_all_room(test);
    engine->scheduler.held_briefly = true;
    while (engine_step(engine)) {
    }
    assert_non_null(engine->scheduler.requests);
    give_room_back(test);
    engine->scheduler.held_briefly = false;
    rig_drain(&test->rig);
    assert_null(rig_check(test->requests));
    end(test);
}

static void release_with_the_request(void *context)
{
    give_room_back(context);
}

static void a_reply_lets_those_pass_that_hold_its_memory(void **state)
{
    struct room_test *test = begin(*state);
    struct generation *queued = &test->requests[1].generation;
    rig_submit(&test->rig, &test->requests[1]);
    queued->context = test;
    queued->on_progress = NULL; /* it would get the wrong context */
    queued->on_done = release_with_the_request;
    take_all_room(test);
    test->rig.engine->scheduler.held_for_requests = true;
    /* The room that the first leaves has scratch for one row. */
    test->rig.engine->scheduler.prefill_row_limit = 1;
    rig_drain(&test->rig);
    assert_null(rig_check(&test->requests[0]));
    assert_null(rig_check(&test->requests[1]));
    end(test);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reply_that_cannot_grow_fails_and_keeps_its_text),
        cmocka_unit_test(scratch_that_a_wider_pass_left_is_no_reason_to_fail),
        cmocka_unit_test(a_reply_waits_for_memory_that_is_held_briefly),
        cmocka_unit_test(a_reply_lets_those_pass_that_hold_its_memory),
    };
    return cmocka_run_group_tests(tests, rig_setup, rig_teardown);
}
