/* Any mix of settings, neighbours, cancellations and cache restores gives the baseline engine's logits.
 *
 * A seed decides all but the timing. SLUICE_SEEDS=100-199 runs those, and each is printed as it starts. */
#include "rig.h"
#include "support.h"

#include "base/file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef SLUICE_SANITIZED
enum { USUAL_SEEDS = 1 };
#else
enum { USUAL_SEEDS = 12 };
#endif
enum { ENOUGH_SEEDS = 12, REQUESTS = 6, TEXT_LIMIT = RIG_PROMPT + RIG_REPLY };

/* What the seeds came to exercise. */
struct tally {
    uint64_t requests, tokens, cancelled, cached, accepted, engines, spills, shared_passes, damaged;
};

struct mix {
    uint64_t random;
    struct rig_models *models;
    struct tally *tally;
    struct tiny_recipe recipe;
    uint32_t kv_bits;
    enum rig_drafter drafter;
    struct rig rig;
    struct rig_request requests[REQUESTS];
};

static uint32_t below(struct mix *mix, uint64_t limit)
{
    return (uint32_t)(random_next(&mix->random) % limit);
}

static bool one_in(struct mix *mix, uint32_t count)
{
    return below(mix, count) == 0;
}

#define PICK(mix, type, ...) ((type[]){__VA_ARGS__})[below(mix, COUNT_OF(((type[]){__VA_ARGS__})))]

/* Mistakes gather at the edges of pages. */
static size_t some_length(struct mix *mix, size_t most)
{
    size_t length = below(mix, most + 1);
    if (one_in(mix, 3))
        length = saturating_sub(round_down(length, PAGE_TOKENS) + below(mix, 3), 1);
    return MIN(length, most);
}

/* Most prompts start like an earlier text, and some repeat themselves so that lookup has work. */
static void compose(void *context, struct rig_request *requests, size_t index)
{
    struct mix *mix = context;
    struct rig_request *req = &requests[index];
    size_t length = 0, longest = mix->recipe.large ? RIG_PROMPT / 4 : RIG_PROMPT;
    if (index && !one_in(mix, 5)) {
        const struct rig_request *earlier = &requests[below(mix, index)];
        size_t whole = MIN(earlier->prompt_count + earlier->request.max_tokens, longest);
        length = PICK(mix, size_t, whole, earlier->prompt_count, SIZE_MAX);
        length = length == SIZE_MAX ? some_length(mix, whole) : length;
        memcpy(req->text, earlier->text, length * sizeof *req->text);
    }
    size_t added = index && one_in(mix, 4) ? 0 : some_length(mix, longest - length);
    size_t period = PICK(mix, size_t, 3, 11, SIZE_MAX);
    for (req->prompt_count = MAX(length + added, 1); length < req->prompt_count; length++)
        req->text[length] = length >= period && !one_in(mix, 8) ? req->text[length - period]
                                                                : (sl_token)below(mix, TINY_VOCABULARY);

    sl_request *request = &req->request;
    request->max_tokens = 1 + below(mix, RIG_REPLY);
    request->seed = mix->random;
    request->temperature = PICK(mix, float, 0, 0.7F, 2);
    request->top_k = PICK(mix, int32_t, 0, 5);
    request->top_p = PICK(mix, float, 1, 0.8F);
    request->repetition_penalty = PICK(mix, float, 1, 1, 1.3F);
    request->frequency_penalty = PICK(mix, float, 0, 0, 0.5F);
}

static void open_engine(struct mix *mix)
{
    sl_error error;
    struct rig_options options = {SL_ENGINE_OPTIONS_INIT, .tokens = TEXT_LIMIT};
    sl_engine_options *engine = &options.engine;
    options.max_batch = PICK(mix, uint32_t, 1, 2, 8);
    options.caches = !one_in(mix, 4);
    options.prefix_folder = one_in(mix, 3) ? NULL : mix->models->prefix_folder;
    engine->budget = PICK(mix, uint64_t, 0, 0, MIB / 2, 2 * MIB, 64 * MIB);
    engine->kv_budget = PICK(mix, uint64_t, 0, 0, 1, 100 * KIB);
    engine->kv_bits = mix->kv_bits;
    engine->threads = PICK(mix, uint32_t, 1, 1, 1, 2, 3);
    engine->prefill_chunk = PICK(mix, uint32_t, 0, 0, 7, 16, 65);
    engine->kernels = !mix->recipe.large && one_in(mix, 40) ? "reference" : NULL;
    engine->io = PICK(mix, const char *, "uring", "threads", "uring-buffered", "threads-buffered");
    engine->mode = PICK(mix, const char *, "auto", "auto", "auto", "lookup", "baseline");
    engine->drafter = mix->drafter ? rig_model(mix->models, mix->recipe, mix->drafter) : NULL;
    engine->max_draft = PICK(mix, int32_t, 0, 1, 3, 9);
    engine->tree = PICK(mix, int32_t, 0, SL_OFF, 5, 24);
    engine->no_lookup_drafts = one_in(mix, 4);
    engine->drafter_window = PICK(mix, uint32_t, 0, 70);

    const sl_model *model = rig_model(mix->models, mix->recipe, RIG_NO_DRAFTER);
    rig_add_smallest_budgets(model, &options);
    assert_ok(rig_open(&mix->rig, model, &options, &error), &error);
    mix->tally->engines++;
}

static void close_engine(struct mix *mix)
{
    rig_drain(&mix->rig);
    mix->tally->spills += mix->rig.engine->model->kv.spill != NULL;
    rig_close(&mix->rig);
}

/* Changes a byte of a page on disk, cuts it short or removes it. */
static void damage_a_page(struct mix *mix)
{
    struct names names = {0};
    path_list(mix->models->prefix_folder, &names, &(sl_error){0});
    uint32_t which = below(mix, UINT32_MAX), place = below(mix, 4 * KIB), harm = below(mix, 4);
    if (names.count) {
        char *path = strdup(path_join(mix->models->prefix_folder, names.items[which % names.count]).text),
             byte = 0;
        int fd = open(path, O_RDWR);
        bool has_it = pread(fd, &byte, 1, place) == 1;
        byte ^= 0x40;
        if (!has_it || !harm)
            assert_int_equal(unlink(path), 0);
        else if (harm == 1)
            assert_int_equal(ftruncate(fd, place), 0);
        else
            assert_int_equal(pwrite(fd, &byte, 1, place), 1);
        close(fd);
        free(path);
        mix->tally->damaged++;
    }
    names_free(&names);
}

static void disturb_engine(struct mix *mix)
{
    struct engine *engine = mix->rig.engine;
    if (one_in(mix, 8))
        ledger_withhold(&engine->ledger, 2 * MIB);
    if (one_in(mix, 8))
        ledger_restore(&engine->ledger, GIB);
    if (one_in(mix, 3) && engine->prefix_cache)
        prefix_cache_drop_idle(engine->prefix_cache);
    if (one_in(mix, 4))
        damage_a_page(mix);
}

static void count(struct tally *tally, const struct rig_request *req)
{
    const sl_result *result = &req->generation.result;
    tally->requests++;
    tally->tokens += result->count;
    tally->cancelled += result->finish == SL_FINISH_CANCELLED;
    tally->cached += result->cached_tokens;
    tally->accepted += saturating_sub(result->count, result->decode_passes + 1);
}

/* Each request joins after some steps: none, a few, or all that the others need. */
static void run_requests(struct mix *mix, bool cancels)
{
    for (struct rig_request *req = mix->requests; req < mix->requests + REQUESTS; req++) {
        if (cancels && !req->cancel_at)
            req->cancel_at = one_in(mix, 3) ? 1 + below(mix, 80) : 0;
        else if (!req->cancel_at)
            continue;
        else
            req->cancel_at = 0;
        disturb_engine(mix);
        req->withholds_memory = (req - mix->requests) % 3 == 0;
        rig_submit(&mix->rig, req);
        for (uint32_t steps = PICK(mix, uint32_t, 0, 0, 1, 4, 12, UINT32_MAX);
             steps && mix->rig.engine->scheduler.requests; steps--) {
            engine_step(mix->rig.engine);
            mix->tally->shared_passes += engine_running(mix->rig.engine) > 1;
        }
        if (one_in(mix, 6)) {
            close_engine(mix);
            open_engine(mix);
        }
    }
    rig_drain(&mix->rig);
    for (struct rig_request *req = mix->requests; req < mix->requests + REQUESTS; req++)
        if (req->generation.params) {
            const sl_error *failure = rig_check(req);
            assert_ok(!failure, failure);
            count(mix->tally, req);
            req->generation.params = NULL;
        }
}

static void run_seed(struct rig_models *models, uint64_t seed, struct tally *tally)
{
    struct mix mix = {seed, models, tally, .recipe.kind = seed % TINY_KINDS};
    mix.recipe.large = one_in(&mix, 4);
    mix.kv_bits = PICK(&mix, uint32_t, 16, 16, 8, 4);
    mix.drafter =
        PICK(&mix, enum rig_drafter, RIG_NO_DRAFTER, RIG_DRAFT_MODEL, RIG_DRAFT_MODEL, RIG_DFLASH, RIG_EAGLE);
    rig_run_baseline(rig_model(models, mix.recipe, RIG_NO_DRAFTER), mix.kv_bits, mix.requests, REQUESTS,
                     compose, &mix);
    open_engine(&mix);
    run_requests(&mix, true);
    run_requests(&mix, false); /* those that were cancelled try again */
    close_engine(&mix);
    remove_folder(models->prefix_folder);
}

static void any_mix_gives_the_same_bits(void **state)
{
    const char *range = getenv("SLUICE_SEEDS");
    char *rest = NULL;
    uint64_t first = range ? strtoull(range, &rest, 10) : 0;
    uint64_t last = !range ? USUAL_SEEDS - 1 : *rest ? strtoull(rest + 1, NULL, 10) : first;
    struct tally t = {0};
    for (uint64_t seed = first; seed <= last; seed++) {
        print_message("seed %" PRIu64 "\n", seed);
        run_seed(*state, seed, &t);
    }
    print_message("%" PRIu64 " requests (%" PRIu64 " cancelled) on %" PRIu64 " engines (%" PRIu64
                  " spilled): %" PRIu64 " tokens, %" PRIu64 " of them drafted; %" PRIu64 " cached, %" PRIu64
                  " shared passes, %" PRIu64 " pages damaged\n",
                  t.requests, t.cancelled, t.engines, t.spills, t.tokens, t.accepted, t.cached,
                  t.shared_passes, t.damaged);
    assert_true(last - first + 1 < ENOUGH_SEEDS ||
                (t.cancelled && t.spills && t.accepted && t.cached && t.shared_passes && t.damaged));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(any_mix_gives_the_same_bits, rig_setup, rig_teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
