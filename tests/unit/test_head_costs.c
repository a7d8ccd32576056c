/* The speculation controller with a trained head, on a simulated clock. A pass of one row takes a second. */
#include "spec/controller.h"
#include "support.h"

enum { REPLY = 1000, DEPTH = 7 };

static const struct latency_prior TARGET = {.busy = 1, .row_share = 0.05};
static const double STEP_SECONDS = 0.005;

static double now;

struct fake_head {
    struct drafter drafter;
    double first_step_seconds;
    uint32_t wrong_every, first_steps;
};

static double read_clock(void)
{
    return now;
}

static void begin(struct drafter *drafter, const struct draft_request *request)
{
    (void)drafter, (void)request;
}

static bool wake(struct drafter *drafter, const struct draft *draft, sl_error *error)
{
    (void)error;
    drafter->seen = draft->length;
    return drafter->awake = true;
}

/* The true text is all zeros. */
static bool propose(struct drafter *drafter, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error)
{
    (void)error;
    struct fake_head *head = (struct fake_head *)drafter;
    head->first_steps += *ids == ROOT;
    now += *ids == ROOT ? head->first_step_seconds : STEP_SECONDS;
    for (const node_id *id = ids; id < ids + count; id++) {
        assert_in_range(draft->nodes[*id].depth, 0, DEPTH - 1);
        sl_token token = (draft->length + draft->nodes[*id].depth) % head->wrong_every == 0;
        draft_offer(draft, *id, token, ORIGIN_MODEL,
                    (struct draft_features){.level = FEATURE_LEVELS / 2, .log_odds = 1});
    }
    return true;
}

static bool accept_path(struct drafter *drafter, const struct draft *draft, node_id last, sl_error *error)
{
    (void)drafter, (void)draft, (void)last, (void)error;
    return true;
}

struct outcome {
    double speedup;
    uint32_t first_steps;
};

/* The prior always expects a cheap head. */
static struct outcome play(double first_step_seconds, uint32_t wrong_every)
{
    static sl_token zeros[REPLY + 2];
    static struct spec_stats spec_stats;
    static struct spec_controller s;
    struct fake_head head = {{.context = SIZE_MAX,
                              .window = 4096,
                              .depth = DEPTH,
                              .begin = begin,
                              .propose = propose,
                              .accept = accept_path,
                              .wake = wake},
                             first_step_seconds,
                             wrong_every,
                             0};
    struct spec_prior prior = {
        TARGET, {.busy = STEP_SECONDS}, .first_step = {.busy = 0.2}, .first_step_rows = DEPTH};
    sl_error error;
    spec_stats_init(&spec_stats);
    s = (struct spec_controller){{.depth_limit = DRAFT_DEPTH_LIMIT},
                                 .model = &head.drafter,
                                 .clock = read_clock,
                                 .spec_stats = &spec_stats};
    const struct draft_request request = {.size_limit = 32};
    spec_begin(&s, &request, prior, false);
    now = 0;
    for (struct tokens text = {zeros, .count = 1}; text.count <= REPLY;) {
        assert_ok(spec_propose(&s, &text, text.count, REPLY + 1 - text.count, &error), &error);
        struct row rows[DRAFT_SIZE_LIMIT + 1];
        draft_rows(&s.draft, s.size, NULL, rows);
        struct pass_timing timing = {s.size + 1, latency_prior_seconds(TARGET, s.size + 1), 0};
        now += timing.seconds;
        spec_time(&s, timing);
        node_id last = ROOT;
        for (node_id next;
             (next = draft_child(&s.draft, last, 0)) != NO_NODE && s.draft.nodes[next].row >= 0;)
            last = next;
        assert_ok(spec_accept(&s, last, 0, &error), &error);
        text.count += s.draft.nodes[last].depth + 1U;
    }
    spec_end(&s);
    s.model = NULL;
    return (struct outcome){REPLY / now, head.first_steps};
}

/* Five tokens for a pass of five rows and a block would be 3.4 times as fast. */
static void a_block_is_paid_for_once_a_round(void **state)
{
    (void)state;
    assert_true(play(0.25, 5).speedup > 2.9);
    assert_true(play(1.5, 5).speedup > 1.5);
}

static void a_head_that_is_too_slow_or_never_right_is_parked(void **state)
{
    (void)state;
    const struct outcome outcomes[] = {play(8, 5), play(0.25, 1)};
    for (size_t i = 0; i < COUNT_OF(outcomes); i++) {
        assert_true(outcomes[i].speedup > 0.9);
        assert_in_range(outcomes[i].first_steps, 1, REPLY / 20);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_block_is_paid_for_once_a_round),
        cmocka_unit_test(a_head_that_is_too_slow_or_never_right_is_parked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
