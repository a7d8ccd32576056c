/* However rows are batched, branched and committed, a row's logits are those of a prefill of its own path. */
#include "model/families/family.h"
#include "support.h"
#include "tiny_model.h"

#include <string.h>

enum { TEXT_LIMIT = 256, TREE_ROWS = 12, LOGIT_BYTES = TINY_VOCABULARY * sizeof(float) };

struct text {
    sl_token tokens[TEXT_LIMIT];
    uint32_t length;
};

/* A sequence, with its committed text and the text that leads to each of its tentative rows. */
struct tracked_sequence {
    struct sequence *sequence;
    struct text committed, paths[TREE_ROWS];
    int32_t tentative;
};

static struct sequence *new_sequence(struct model *model, uint32_t draft_limit)
{
    sl_error error;
    struct sequence *sequence = sequence_create(&model->kv, draft_limit, &error);
    assert_ok(sequence, &error);
    return sequence;
}

static bool run_chain(struct model *model, struct sequence *sequence, const sl_token *tokens, uint32_t count,
                      const struct layer_callback *on_layer, float *last_logits, sl_error *error)
{
    struct row rows[TEXT_LIMIT];
    for (uint32_t i = 0; i < count; i++)
        rows[i] = (struct row){sequence, tokens[i], (int32_t)i - 1, i + 1 == count};
    if (!forward(model, rows, count, on_layer, error))
        return false;
    memcpy(last_logits, forward_logits(model, 0), LOGIT_BYTES);
    return forward_commit(model, sequence, (int32_t)count - 1, error);
}

static void assert_logits_of(struct model *model, const struct text *text, const float *actual)
{
    sl_error error;
    float expected[TINY_VOCABULARY];
    struct sequence *plain = new_sequence(model, 0);
    assert_ok(run_chain(model, plain, text->tokens, text->length, NULL, expected, &error), &error);
    assert_memory_equal(actual, expected, LOGIT_BYTES);
    sequence_free(plain);
}

/* Adds a few rows to the trees of two sequences in one pass. */
static void grow_trees(struct model *model, struct tracked_sequence *tracked, uint64_t *seed)
{
    enum { COUNT = TREE_ROWS / 2 };
    struct row rows[COUNT];
    const struct text *paths[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        struct tracked_sequence *s = &tracked[random_next(seed) % 2];
        int32_t parent =
            (random_next(seed) % 2 ? s->tentative : (int32_t)(random_next(seed) % (s->tentative + 1U))) - 1;
        rows[i] = (struct row){s->sequence, (sl_token)(random_next(seed) % TINY_VOCABULARY), parent,
                               random_next(seed) % 4 != 0};
        struct text *path = &s->paths[s->tentative++];
        *path = parent == COMMITTED ? s->committed : s->paths[parent];
        path->tokens[path->length++] = rows[i].token;
        paths[i] = path;
    }
    sl_error error;
    assert_ok(forward(model, rows, COUNT, NULL, &error), &error);
    float kept[COUNT][TINY_VOCABULARY];
    for (size_t i = 0, wanted = 0; i < COUNT; i++)
        if (rows[i].wants_logits)
            memcpy(kept[i], forward_logits(model, (uint32_t)wanted++), LOGIT_BYTES);
    for (size_t i = 0; i < COUNT; i++)
        if (rows[i].wants_logits)
            assert_logits_of(model, paths[i], kept[i]);
}

static void trees_and_batches_match_a_prefill(void **state)
{
    for (enum tiny_kind kind = 0; kind < TINY_KINDS; kind++) {
        struct tiny_model *tiny = tiny_open(*state, kind);
        struct tracked_sequence tracked[2] = {{.sequence = new_sequence(tiny->model, TREE_ROWS)},
                                              {.sequence = new_sequence(tiny->model, TREE_ROWS)}};
        uint64_t seed = kind;
        while (MIN(tracked[0].committed.length, tracked[1].committed.length) < PAGE_TOKENS + 16) {
            grow_trees(tiny->model, tracked, &seed);
            grow_trees(tiny->model, tracked, &seed);
            for (struct tracked_sequence *s = tracked; s < tracked + 2; s++) {
                sl_error error;
                int32_t last = (int32_t)(random_next(&seed) % (s->tentative + 1U)) - 1;
                assert_ok(forward_commit(tiny->model, s->sequence, last, &error), &error);
                if (last != COMMITTED)
                    s->committed = s->paths[last];
                s->tentative = 0;
                assert_int_equal(s->sequence->length, s->committed.length);
            }
        }
        sequence_free(tracked[0].sequence);
        sequence_free(tracked[1].sequence);
        tiny_close(tiny);
    }
}

static bool stop_at(void *context, uint32_t layers_done, sl_error *error)
{
    return layers_done != *(uint32_t *)context || FAIL(error, SL_ERROR_CANCELLED, "cancelled");
}

static void failed_passes_commit_nothing(void **state)
{
    static const struct text text = {{3, 1, 4, 1, 5, 9, 2, 6, 5, 35, 8, 9, 7, 9, 32, 38}, 16};
    for (enum tiny_kind kind = 0; kind < TINY_KINDS; kind++) {
        struct tiny_model *tiny = tiny_open(*state, kind);
        struct sequence *sequence = new_sequence(tiny->model, 0);
        sl_error error;
        float logits[TINY_VOCABULARY];
        /* Fail a later read each time, until loading gets through. */
        unsigned failures = 0;
        for (;; failures++) {
            tiny->mock.failing = tiny->mock.started + 1 + 3 * failures;
            if (run_chain(tiny->model, sequence, text.tokens, 10, NULL, logits, &error))
                break;
            assert_failed(false, &error, SL_ERROR_IO, "injected");
        }
        assert_true(failures > 3);
        tiny->mock.failing = 0;
        for (uint32_t layer = 0; layer < tiny->model->config->layer_count; layer++)
            assert_failed(run_chain(tiny->model, sequence, text.tokens, 7,
                                    &(struct layer_callback){stop_at, &layer}, logits, &error),
                          &error, SL_ERROR_CANCELLED, "cancelled");
        assert_ok(run_chain(tiny->model, sequence, text.tokens + 10, 6, NULL, logits, &error), &error);
        assert_logits_of(tiny->model, &text, logits);
        sequence_free(sequence);
        tiny_close(tiny);
    }
}

static void bad_rows_are_refused(void **state)
{
    struct tiny_model *tiny = tiny_open(*state, TINY_RECURRENT);
    struct sequence *s = new_sequence(tiny->model, 2);
    sl_error error;
    struct row orphan[] = {{s, 1, COMMITTED, true}, {s, 1, 1, true}};
    assert_failed(forward(tiny->model, orphan, 2, NULL, &error), &error, SL_ERROR_ARGUMENT, "parent");
    struct row bush[] = {{s, 1, COMMITTED, true}, {s, 1, 0, true}, {s, 1, 0, true}};
    assert_failed(forward(tiny->model, bush, 3, NULL, &error), &error, SL_ERROR_ARGUMENT, "tree");
    assert_int_equal(s->tentative.count, 0);
    bush[2].parent = 1;
    assert_ok(forward(tiny->model, bush, 3, NULL, &error), &error);
    assert_failed(forward_commit(tiny->model, s, 1, &error), &error, SL_ERROR_ARGUMENT,
                  "cannot be committed");
    sequence_free(s);
    tiny_close(tiny);
}

static void sequences_stay_within_their_plan(void **state)
{
    static const struct text text = {{0}, 100};
    for (enum tiny_kind kind = 0; kind < TINY_KINDS; kind++) {
        struct tiny_model *tiny = tiny_open(*state, kind);
        tiny->ledger.budget = tiny->ledger.used + forward_bytes(tiny->layout, text.length, 1) +
                              sequence_bytes(&tiny->layout->kv, 8 * text.length, text.length, 0);
        struct sequence *sequence = new_sequence(tiny->model, 0);
        sl_error error;
        float logits[TINY_VOCABULARY];
        while (run_chain(tiny->model, sequence, text.tokens, text.length, NULL, logits, &error))
            continue;
        assert_failed(false, &error, SL_ERROR_BUDGET, "no room");
        assert_in_range(sequence->length, 8 * text.length, 9 * text.length);
        sequence_free(sequence);
        tiny_close(tiny);
    }
}

/* A trained head's reader makes layers slide after config_read has checked them. */
static void a_layer_that_slides_later_is_checked(void **state)
{
    struct tiny_model *tiny = tiny_open(*state, TINY_WINDOWED);
    struct model_config config = tiny->layout->config;
    struct layer_config layer = config.layers[1];
    sl_error error;
    struct settings meta = {.catalog = tiny->catalog, .error = &error};
    config.sliding.head_dim = config.sliding.rope.dims = 2 * HEAD_DIM_LIMIT;
    layer_slide(&meta, &config, &layer);
    assert_failed(!meta.failed, &error, SL_ERROR_UNSUPPORTED, "heads of size");
    tiny_close(tiny);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(trees_and_batches_match_a_prefill),
        cmocka_unit_test(failed_passes_commit_nothing),
        cmocka_unit_test(a_layer_that_slides_later_is_checked),
        cmocka_unit_test(bad_rows_are_refused),
        cmocka_unit_test(sequences_stay_within_their_plan),
    };
    return cmocka_run_group_tests(tests, folder_setup, folder_teardown);
}
