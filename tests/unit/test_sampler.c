/* Picks follow the filtered distribution, and replies come out in whole characters up to a stop string. */
#include "support.h"

#include "base/arith.h"
#include "base/os/thread.h"
#include "engine/utf8.h"
#include "sample/penalties.h"
#include "sample/softmax.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TOKENS = 8, DRAWS = 40000 };
static const double chances[TOKENS] = {0.05, 0.3, 0.02, 0.2, 0.13, 0.01, 0.25, 0.04};

static sl_token pick(const struct sampling *sampling, const float *logits, uint32_t vocab_size,
                     uint32_t position, struct candidate *candidates)
{
    struct scored_token best;
    struct shortlist row = {logits, NULL, vocab_size};
    return sampler_rank(NULL, sampling, row, position, candidates, &best, 1) ? best.token : -1;
}

/* `allowed` has a bit for each token that the filters should leave. */
static void check_distribution(struct sampling sampling, unsigned allowed, bool vary_seed)
{
    float logits[TOKENS];
    double counts[TOKENS] = {0}, total = 0, chi_squared = 0;
    struct candidate candidates[TOKENS];
    for (size_t t = 0; t < TOKENS; t++) {
        logits[t] = (float)log(chances[t]) * sampling.temperature + 7;
        total += allowed >> t & 1 ? chances[t] : 0;
    }
    for (uint32_t draw = 0; draw < DRAWS; draw++) {
        sampling.seed = vary_seed ? draw : 5;
        counts[pick(&sampling, logits, TOKENS, vary_seed ? 5 : draw, candidates)]++;
    }
    for (size_t t = 0; t < TOKENS; t++) {
        double expected = DRAWS * chances[t] / total;
        if (allowed >> t & 1)
            chi_squared += (counts[t] - expected) * (counts[t] - expected) / expected;
        else
            assert_true(counts[t] == 0);
    }
    assert_true(chi_squared < 24.3); /* p = 0.001 at seven degrees of freedom */
}

static void picks_follow_the_distribution(void **state)
{
    (void)state;
    for (int vary_seed = 0; vary_seed < 2; vary_seed++) {
        check_distribution((struct sampling){1, .top_p = 1}, 0xff, vary_seed);
        check_distribution((struct sampling){0.6F, .top_k = 3, .top_p = 1}, 0x4a, vary_seed);
        check_distribution((struct sampling){2, .top_p = 0.8F}, 0x5a, vary_seed);
        check_distribution((struct sampling){1, .top_p = 1, .min_p = 0.15F}, 0x5b, vary_seed);
        check_distribution((struct sampling){1, .top_k = 3, .top_p = 0.7F}, 0x42, vary_seed);
        check_distribution((struct sampling){1, .top_p = 0}, 0x02, vary_seed);
    }
}

static void greedy_takes_the_first_best_and_refuses_nonsense(void **state)
{
    (void)state;
    struct sampling greedy = {.top_p = 1};
    float logits[100] = {[37] = 3, [90] = 3};
    assert_int_equal(pick(&greedy, logits, COUNT_OF(logits), 0, NULL), 37);
    for (size_t i = 0; i < COUNT_OF(logits); i++) {
        logits[i] = i % 2 ? NAN : INFINITY;
        assert_true(pick(&greedy, logits, COUNT_OF(logits), 0, NULL) < 0);
        logits[i] = 0;
    }
}

/* As on a GPU, which hands over only the largest logits. */
static void suppressed_tokens_are_passed_over_in_a_shortlist_too(void **state)
{
    (void)state;
    static const float row[] = {1, 9, 2, 8, 3, 4, 0, 5}, without[] = {1, -99, 2, -99, 3, 4, 0, 5};
    static const float largest[] = {9, 8, 3, 4, 5};
    static const sl_token their_tokens[] = {1, 3, 4, 5, 7};
    for (uint32_t position = 0; position < 100; position++) {
        struct sampling plain = {position ? 2 : 0, .top_k = 2, .top_p = 1, .repetition_penalty = 1},
                        strict = plain;
        strict.suppressed = (struct tokens){(sl_token[]){1, 3}, .count = 2};
        struct candidate candidates[COUNT_OF(row)];
        struct scored_token listed;
        assert_int_equal(sampler_needs(&strict, 1), position ? COUNT_OF(largest) : 3);
        sampler_rank(NULL, &strict, (struct shortlist){largest, their_tokens, COUNT_OF(largest)}, position,
                     candidates, &listed, 1);
        assert_int_equal(listed.token, pick(&plain, without, COUNT_OF(row), position, candidates));
        assert_int_equal(listed.token, pick(&strict, row, COUNT_OF(row), position, candidates));
    }
}

/* A vocabulary that threads share, and that ends inside a block. */
enum { LARGE = 50021, RANKED = 6 };

struct large_row {
    struct pool *pool;
    float logits[LARGE], penalized[LARGE];
    struct candidate candidates[LARGE];
};

/* The logits have a long tail, and many ties. */
static int large_row_setup(void **state)
{
    sl_error error;
    struct large_row *row = *state = calloc(1, sizeof *row);
    uint64_t seed = 1;
    for (size_t i = 0; i < LARGE; i++)
        row->logits[i] = (float)__builtin_ctzll(random_next(&seed)) + roundf(random_float(&seed) * 4) / 8;
    row->logits[LARGE - 1] = 14;
    row->logits[100] = -INFINITY;
    row->pool = pool_create(3, &error);
    return !row->pool;
}

static int large_row_teardown(void **state)
{
    struct large_row *row = *state;
    pool_destroy(row->pool);
    free(row);
    return 0;
}

/* A hash of the ranked tokens at several positions. */
static uint32_t hash_picks(struct large_row *row, struct pool *pool, const struct sampling *sampling)
{
    static const sl_token text[] = {LARGE - 1, 7};
    struct penalty_history history = {&(struct token_counts){0}, text, .depth = COUNT_OF(text)};
    uint32_t hash = 0;
    for (uint32_t position = 0; position < 8; position++) {
        struct scored_token best[RANKED];
        memset(row->penalized, 0, sizeof row->penalized);
        const float *logits = penalties_apply(pool, sampling, history, row->logits, LARGE, row->penalized);
        uint32_t count = sampler_rank(pool, sampling, (struct shortlist){logits, NULL, LARGE}, position,
                                      row->candidates, best, position % 2 ? RANKED : 1);
        for (uint32_t i = 0; i < count; i++)
            hash = hash * 31 + (uint32_t)best[i].token;
    }
    return hash;
}

/* Users rely on a seed's text, so the hashes must never change. */
static void seeded_picks_are_fixed_with_any_threads(void **state)
{
    const struct tokens banned = {(sl_token[]){3, 20000, LARGE - 1}, .count = 3};
    const struct {
        struct sampling sampling;
        uint32_t hash;
    } cases[] = {
        {{0, .top_p = 1, .repetition_penalty = 1}, 0x96ba1440},
        {{0, .top_p = 1, .repetition_penalty = 0.5F}, 0xf6f53440},
        {{0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F, .repetition_penalty = 1}, 0xdf0d98c0},
        {{3, .top_k = 20, .top_p = 1, .repetition_penalty = 1, .suppressed = banned}, 0x5f9f588f},
        {{2, .top_k = 3000, .top_p = 0.9F, .repetition_penalty = 1}, 0xfddc3fe5},
        {{1, .top_p = 0.9F, .seed = 9, .repetition_penalty = 1.1F}, 0xcddb126a},
        {{1.5F, .top_p = 1, .repetition_penalty = 1, .suppressed = banned}, 0x8b11718d},
        {{1, .top_p = 1, .min_p = 0.01F, .repetition_penalty = 1}, 0x03b0e874},
    };
    struct large_row *row = *state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(hash_picks(row, NULL, &cases[i].sampling), cases[i].hash);
        assert_int_equal(hash_picks(row, row->pool, &cases[i].sampling), cases[i].hash);
    }
    row->logits[LARGE / 2] = NAN;
    assert_int_equal(hash_picks(row, row->pool, &cases[0].sampling), 0);
}

static void log_probabilities_match_doubles_with_any_threads(void **state)
{
    struct large_row *row = *state;
    struct logprob alone = softmax_logprob(NULL, 5, row->logits, LARGE, TOP_LOGPROB_LIMIT);
    struct logprob shared = softmax_logprob(row->pool, 5, row->logits, LARGE, TOP_LOGPROB_LIMIT);
    assert_memory_equal(&alone, &shared, sizeof alone);
    assert_int_equal(softmax_logprob(row->pool, 5, row->logits, LARGE, 0).top_count, 0);
    assert_int_equal(alone.top_count, TOP_LOGPROB_LIMIT);
    double sum = 0;
    for (size_t i = 0; i < LARGE; i++)
        sum += exp((double)row->logits[i]);
    assert_true(fabs(alone.chosen.logprob - (row->logits[5] - log(sum))) < 1e-5);
    for (size_t place = 0; place < TOP_LOGPROB_LIMIT; place++) {
        sl_token best = 0;
        for (sl_token token = 0; token < LARGE; token++)
            best = row->logits[token] > row->logits[best] ? token : best;
        assert_int_equal(alone.top[place].token, best);
        assert_true(fabs(alone.top[place].logprob - (row->logits[best] - log(sum))) < 1e-5);
        row->logits[best] = -INFINITY;
    }
}

/* Bars separate the pieces that go in, and those that come out. */
static void check_characters(const char *pieces, const char *expected)
{
    struct utf8_stream stream = {0};
    struct string shown = {0};
    sl_error error;
    for (size_t length; *pieces; pieces += length + (pieces[length] == '|')) {
        length = strcspn(pieces, "|");
        assert_true(utf8_stream_add(&stream, pieces, length, &error));
        assert_true(string_append(&shown, stream.text.items, stream.text.count, &error) &&
                    string_append(&shown, "|", 1, &error));
    }
    assert_true(utf8_stream_finish(&stream, &error) &&
                string_append(&shown, stream.text.items, stream.text.count, &error));
    assert_string_equal(shown.items, expected);
    free(shown.items);
    free(stream.text.items);
}

static void replies_hold_back_what_is_unfinished(void **state)
{
    (void)state;
    check_characters("a\xf0\x9f|\x98|\x80!", "a||\U0001f600!|");
    check_characters("\xe2\x82|x\x80|\xed\xa0\x80|\xc3", "|\ufffdx\ufffd|\ufffd\ufffd\ufffd||\ufffd");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(picks_follow_the_distribution),
        cmocka_unit_test(greedy_takes_the_first_best_and_refuses_nonsense),
        cmocka_unit_test(suppressed_tokens_are_passed_over_in_a_shortlist_too),
        cmocka_unit_test_setup_teardown(seeded_picks_are_fixed_with_any_threads, large_row_setup,
                                        large_row_teardown),
        cmocka_unit_test_setup_teardown(log_probabilities_match_doubles_with_any_threads, large_row_setup,
                                        large_row_teardown),
        cmocka_unit_test(replies_hold_back_what_is_unfinished),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
