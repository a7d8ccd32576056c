/* Ranking draft trees, drafting from n-grams, and learning acceptance rates and the cost of verifying. */
#include "support.h"

#include "spec/drafter.h"
#include "spec/latency_curve.h"

#include <math.h>
#include <string.h>

static struct draft draft;
static struct acceptance_model acceptance;

static node_id offer(node_id parent, sl_token token, double likelihood)
{
    return draft_offer(
        &draft, parent, token, ORIGIN_MODEL,
        (struct draft_features){.rank = RANK_LATER, .log_odds = (float)log(likelihood / (1 - likelihood))});
}

static void assert_rows(uint32_t size, const char *tokens, const int32_t *parents)
{
    struct row rows[8];
    draft_rows(&draft, size, NULL, rows);
    for (uint32_t i = 0; i <= size; i++) {
        assert_int_equal(rows[i].token, tokens[i]);
        assert_int_equal(rows[i].parent, parents[i]);
    }
}

static void rows_are_the_likeliest_paths_depth_first(void **state)
{
    (void)state;
    acceptance_init(&acceptance);
    draft_begin(&draft, &(sl_token){'r'}, 1, 3);
    node_id b = offer(ROOT, 'b', 0.3), a = offer(ROOT, 'a', 0.6);
    offer(ROOT, 'c', 0.05);
    offer(b, 'd', 0.9);
    node_id deepest = offer(offer(a, 'e', 0.4), 'f', 0.5);
    assert_int_equal(offer(deepest, 'g', 0.99), NO_NODE);
    assert_int_equal(offer(ROOT, 'a', 0.6), a);

    draft_rank(&draft, &acceptance, false);
    assert_rows(3, "rabd", (int32_t[]){COMMITTED, 0, 0, 2});
    assert_rows(5, "raefbd", (int32_t[]){COMMITTED, 0, 1, 2, 0, 4});
    draft_rank(&draft, &acceptance, true);
    assert_int_equal(draft.ranked_count, 4);
    assert_rows(3, "raef", (int32_t[]){COMMITTED, 0, 1, 2});
}

static void only_an_ngram_puts_a_later_choice_before_the_first(void **state)
{
    (void)state;
    acceptance_init(&acceptance);
    draft_begin(&draft, &(sl_token){'r'}, 1, 1);
    node_id first = draft_offer(&draft, ROOT, 'a', ORIGIN_MODEL, (struct draft_features){.rank = RANK_FIRST});
    node_id second =
        draft_offer(&draft, ROOT, 'b', ORIGIN_MODEL, (struct draft_features){.rank = RANK_SECOND});
    for (int i = 0; i < 20; i++) {
        acceptance_learn(&acceptance, draft.nodes[first].by_origin, false);
        acceptance_learn(&acceptance, draft.nodes[second].by_origin, true);
    }
    draft_rank(&draft, &acceptance, true);
    assert_rows(1, "ra", (int32_t[]){COMMITTED, 0});
    draft_offer(&draft, ROOT, 'b', ORIGIN_NGRAM, (struct draft_features){0});
    draft_rank(&draft, &acceptance, true);
    assert_rows(1, "rb", (int32_t[]){COMMITTED, 0});
}

/* Writes the likeliest chain, and returns how many of its tokens are expected to be accepted. */
static double draft_chain(struct ngram_drafter *ngram, const char *text, char *chain, uint32_t depth)
{
    sl_token tokens[256];
    for (size_t i = 0; text[i]; i++)
        tokens[i] = (unsigned char)text[i];
    acceptance_init(&acceptance);
    draft_begin(&draft, tokens, strlen(text), depth);
    ngram_propose(ngram, &draft);
    draft_rank(&draft, &acceptance, true);
    double expected = 0;
    for (uint32_t i = 1; i < draft.ranked_count; i++) {
        *chain++ = (char)draft.nodes[draft.ranking[i].id].token;
        expected += draft.ranking[i].chance;
    }
    *chain = '\0';
    return expected;
}

static void ngrams_follow_the_longest_match(void **state)
{
    (void)state;
    struct ngram_drafter ngram = {0};
    char chain[DRAFT_DEPTH_LIMIT + 1];
    assert_true(draft_chain(&ngram, "abcdef", chain, 4) == 0);
    double brief = draft_chain(&ngram, "abc123 bc456 c789 abc", chain, 3);
    assert_string_equal(chain, "123");
    assert_int_not_equal(draft_child(&draft, ROOT, '4'), NO_NODE);
    draft_chain(&ngram, "xabab", chain, 5);
    assert_string_equal(chain, "ababa");

    double lengthy =
        draft_chain(&ngram, "the quick brown fox jumps over; up; the quick brown fox ", chain, 3);
    assert_string_equal(chain, "jum");
    assert_true(lengthy > 2 * brief);
    /* After an edit it prefers the passage that was being copied to the latest one. */
    draft_chain(&ngram, "the quick brown fox jumps over; up; the quick brown fox Lu", chain, 3);
    assert_string_equal(chain, "mps");
    ngram = (struct ngram_drafter){0};
    draft_chain(&ngram, "the quick brown fox jumps over; up; the quick brown fox Lu", chain, 3);
    assert_string_equal(chain, "ick");
}

static void acceptance_corrects_an_overconfident_drafter(void **state)
{
    (void)state;
    static const double truths[] = {0.1, 0.75};
    struct draft_features by_origin[2][ORIGINS] = {{[ORIGIN_MODEL] = {true, RANK_FIRST, 8, 3}},
                                                   {[ORIGIN_MODEL] = {true, RANK_FIRST, 11, 3}}};
    uint64_t seed = 1;
    acceptance_init(&acceptance);
    for (int i = 0; i < 400; i++)
        acceptance_learn(&acceptance, by_origin[i % 2], (random_float(&seed) + 1) / 2 < truths[i % 2]);
    for (size_t i = 0; i < 2; i++)
        assert_true(fabs(acceptance_probability(&acceptance, by_origin[i]) - truths[i]) < 0.1);
}

static void assert_curve(const struct latency_curve *curve, struct latency_prior truth, double factor)
{
    double seconds[CURVE_ROW_LIMIT + 1];
    curve_predict(curve, 0, seconds);
    for (uint32_t rows = 1; rows <= 32; rows++)
        assert_true(fabs(seconds[rows] / (factor * latency_prior_seconds(truth, rows)) - 1) < 0.12);
}

static void a_curve_learns_another_shape_and_follows_drift(void **state)
{
    (void)state;
    struct latency_prior truth = {.busy = 0.5, .row_share = 0.6, .dense_reads = 3};
    struct latency_curve curve;
    curve_init(&curve, (struct latency_prior){.busy = 0.01, .row_share = 0.2, .dense_reads = 0.5});
    uint64_t seed = 1;
    for (int factor = 1; factor <= 2; factor++) {
        for (int pass = 0; pass < 100; pass++) {
            uint32_t rows = 1 + (uint32_t)(random_next(&seed) % (pass % 2 ? 32 : 6));
            double seconds = factor * latency_prior_seconds(truth, rows) * (1 + 0.1 * random_float(&seed));
            curve_observe(&curve, (struct pass_timing){rows, seconds, seconds / 2});
        }
        assert_curve(&curve, truth, factor);
    }
    curve_observe(&curve, (struct pass_timing){4, 1000, 0});
    assert_curve(&curve, truth, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_are_the_likeliest_paths_depth_first),
        cmocka_unit_test(only_an_ngram_puts_a_later_choice_before_the_first),
        cmocka_unit_test(ngrams_follow_the_longest_match),
        cmocka_unit_test(acceptance_corrects_an_overconfident_drafter),
        cmocka_unit_test(a_curve_learns_another_shape_and_follows_drift),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
