/* Whichever call goes wrong, the work either gives the usual bits or fails with the cause, and then the same
 * objects give the usual bits. Nothing leaks, and no damaged file is used.
 *
 * It tries a spread of the calls, or with SLUICE_EVERY_FAULT set every one. An argument is a pattern for the
 * names of the tests to run. */
#include "injection.h"
#include "rig.h"
#include "support.h"

#include "base/cache_file.h"
#include "base/file.h"
#include "sluice_chat.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MEMORY_SPREAD = 3, HARMLESS_PERIOD = 7, REPLY = 6, REQUESTS = 3 };

static const struct {
    const char *name;
    const char *cause; /* that a failure must name; NULL if nothing may fail */
} faults[FAULTS] = {
    [FAULT_MEMORY] = {"memory", "memory"},
    [FAULT_OPEN] = {"open", "Too many open files"},
    [FAULT_READ] = {"read", "Input/output error"},
    [FAULT_WRITE] = {"write", "No space left"},
    [FAULT_SHORT] = {"short", NULL},
    [FAULT_SIGNAL] = {"signal", NULL},
    [FAULT_KILL] = {"kill", NULL},
};

struct trial {
    struct rig_models *models;
    void (*work)(struct trial *); /* which must come out right in the end */
    bool writes;
    enum fault fault;
    uint64_t failures;

    /* The work's own. */
    const sl_model *model;
    bool streams;
    struct rig_options options;
    struct rig_request requests[REQUESTS];
    char *path;
    struct string expected;
};

/* Whether to try again, after a step that gave this error or NULL. */
static bool failed(struct trial *t, const sl_error *error)
{
    if (!error)
        return false;
    const char *cause = faults[t->fault].cause;
    if (!fault_heal() || !cause || !strstr(error->message, cause))
        fail_msg("%s", error->message);
    t->fault = FAULT_NONE;
    t->failures++;
    return true;
}

#define RETRY(t, error, step)                                                                                \
    while (failed(t, (step) ? NULL : (error))) {                                                             \
    }

/* The first run, which has no fault, sets what is expected. */
static void expect(struct trial *t, const void *bytes, size_t length)
{
    if (!t->expected.items)
        assert_true(string_append(&t->expected, bytes, length, &(sl_error){0}));
    if (!bytes || !t->expected.items || length != t->expected.count ||
        memcmp(bytes, t->expected.items, length) != 0)
        fail_msg("the result is not the usual one: %.*s", (int)MIN(length, KIB), (const char *)bytes);
}

/* Trying each fault */

static size_t count_entries(const char *folder, const char *part)
{
    struct names names = {0};
    size_t count = 0;
    path_list(folder, &names, &(sl_error){0});
    for (size_t i = 0; i < names.count; i++)
        count += strstr(names.items[i], part) != NULL;
    names_free(&names);
    return count;
}

static void die_at(struct trial *t, uint64_t nth)
{
    int status;
    pid_t child = fork();
    if (!child) {
        setenv("CMOCKA_TEST_ABORT", "1", true);
        fault_arm(FAULT_KILL, nth, 0);
        t->work(t);
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(!status || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    t->failures += status != 0;
    struct path_text caches;
    assert_true(path_user_folder(USER_CACHE, &caches, &(sl_error){0}));
    assert_int_equal(count_entries(caches.text, ""), count_entries(caches.text, "costs-"));
}

/* After a kill, the work is done again on what is left. */
static void try_one(struct trial *t, enum fault fault, uint64_t nth, uint64_t period)
{
    size_t descriptors = count_entries("/proc/self/fd", "");
    int64_t mapped = mapped_bytes();
    remove_folder(t->models->prefix_folder);
    t->fault = fault;
    if (fault == FAULT_KILL)
        die_at(t, nth);
    else
        fault_arm(fault, nth, period);
    t->work(t);
    fault_arm(FAULT_NONE, 0, 0);
    assert_int_equal(count_entries("/proc/self/fd", ""), descriptors);
    assert_int_equal(mapped_bytes(), mapped);
}

/* A fault comes once or lasts. Those that are harmless come again and again, so a few runs try every call. */
static void try_kind(struct trial *t, enum fault fault, uint64_t calls, uint64_t *random)
{
    bool harmless = fault == FAULT_SHORT || fault == FAULT_SIGNAL, may_last = faults[fault].cause;
    bool every = getenv("SLUICE_EVERY_FAULT");
    uint64_t end = harmless ? MIN(calls, HARMLESS_PERIOD) : calls;
    uint64_t stride = every ? 1 : divide_up(end, fault == FAULT_MEMORY ? MEMORY_SPREAD : 1);
    uint64_t tries = t->failures = 0;
    for (uint64_t start = 1; start <= end; start += stride) {
        uint64_t nth = start + random_next(random) % MAX(MIN(stride, end + 1 - start), 1);
        for (int variant = 0; variant < (every && may_last ? 2 : 1); variant++, tries++) {
            uint64_t period = harmless ? HARMLESS_PERIOD : may_last && (tries + !every * nth) % 2;
            print_message("%s %" PRIu64 "%s\n", faults[fault].name, nth, period ? " and on" : "");
            try_one(t, fault, nth, period);
        }
    }
    print_message("total %s: %" PRIu64 " calls, %" PRIu64 " tries, %" PRIu64 " failures\n",
                  faults[fault].name, calls, tries, t->failures);
}

static void try_all(struct trial *t)
{
    uint64_t random = 1, calls[FAULTS];
    remove_folder(t->models->prefix_folder);
    fault_arm(FAULT_NONE, 0, 0);
    t->work(t);
    for (enum fault fault = FAULT_NONE; fault < FAULTS; fault++)
        calls[fault] = fault_calls(fault);
    for (enum fault fault = FAULT_MEMORY; fault < (t->writes ? FAULTS : FAULT_KILL); fault++)
        try_kind(t, fault, calls[fault], &random);
    free(t->expected.items);
    free(t->path);
}

/* Engines */

static void compose(void *context, struct rig_request *requests, size_t index)
{
    const struct tiny_recipe *recipe = context;
    struct rig_request *req = &requests[index];
    req->prompt_count = (recipe->large ? 4 : 2 * PAGE_TOKENS) + 3 * index;
    for (size_t i = 0; i < req->prompt_count; i++)
        req->text[i] = (sl_token)(i * i % 23 + (i + 2 > req->prompt_count ? index : 0));
    req->request.max_tokens = recipe->large ? REPLY / 2 : REPLY;
    req->request.temperature = 1;
}

/* Together, in one batch. Each that fails must name the cause. */
static const sl_error *run_requests(struct trial *t, struct rig *rig, size_t first, size_t end)
{
    const sl_error *failure = NULL;
    for (size_t i = first; i < end; i++)
        rig_submit(rig, &t->requests[i]);
    rig_drain(rig);
    for (size_t i = first; i < end; i++) {
        const sl_error *own = rig_check(&t->requests[i]);
        if (own && failure)
            assert_int_equal(own->status, failure->status);
        failure = own ? own : failure;
    }
    return failure;
}

static void run_engine(struct trial *t, size_t first, size_t end)
{
    sl_error error;
    struct rig rig;
    RETRY(t, &error, rig_open(&rig, t->model, &t->options, &error));
    while (failed(t, run_requests(t, &rig, first, end))) {
    }
    const struct model *model = rig.engine->model;
    struct residency residency = store_view(model->store).residency;
    assert_true(!t->streams || residency.streamed ||
                residency.cache < weight_index_totals(&model->layout->weight_index).expert_bytes);
    assert_true(!t->options.engine.kv_budget || model->kv.spill || first);
    /* A fault that failed nothing may still have left something wrong behind. */
    if (fault_heal())
        assert_null(run_requests(t, &rig, 0, 1));
    rig_close(&rig);
}

/* The second engine finds the first one's pages on disk. */
static void run_engines(struct trial *t)
{
    run_engine(t, 0, 2);
    if (!t->options.prefix_folder)
        return;
    run_engine(t, 2, 3);
    assert_true(t->fault || t->failures || t->requests[2].generation.result.cached_tokens >= PAGE_TOKENS);
}

static void try_engine(struct rig_models *models, struct tiny_recipe recipe, enum rig_drafter drafter,
                       struct rig_options options)
{
    options.engine.threads = MAX(options.engine.threads, 1);
    options.engine.drafter = drafter ? rig_model(models, recipe, drafter) : NULL;
    options.engine.tree = drafter ? 4 : 0;
    options.engine.mode = drafter ? NULL : "baseline";
    options.tokens = recipe.large ? 16 : 3 * PAGE_TOKENS;
    options.max_batch = 2;
    options.caches = options.prefix_folder;
    struct trial t = {models,
                      run_engines,
                      .writes = options.prefix_folder || options.engine.kv_budget,
                      .model = rig_model(models, recipe, RIG_NO_DRAFTER),
                      .streams = recipe.large,
                      .options = options};
    rig_add_smallest_budgets(t.model, &t.options);
    rig_run_baseline(t.model, 16, t.requests, REQUESTS, compose, &recipe);
    try_all(&t);
}

static void dense_weights_by_uring(void **state)
{
    try_engine(*state, (struct tiny_recipe){TINY_DENSE, .large = true}, RIG_NO_DRAFTER,
               (struct rig_options){.engine = {.budget = MIB / 2, .io = "uring"}});
}

static void experts_by_threads(void **state)
{
    try_engine(*state, (struct tiny_recipe){TINY_EXPERTS, .large = true}, RIG_NO_DRAFTER,
               (struct rig_options){.engine = {.budget = MIB / 2, .threads = 2, .io = "threads"}});
}

static void a_recurrence_with_a_draft_model_and_a_disk_cache(void **state)
{
    struct rig_models *models = *state;
    try_engine(
        models, (struct tiny_recipe){.kind = TINY_RECURRENT}, RIG_DRAFT_MODEL,
        (struct rig_options){{.budget = 8 * MIB, .io = "uring"}, .prefix_folder = models->prefix_folder});
}

static void windows_that_spill_with_a_head_and_a_disk_cache(void **state)
{
    struct rig_models *models = *state;
    try_engine(models, (struct tiny_recipe){.kind = TINY_WINDOWED}, RIG_DFLASH,
               (struct rig_options){{.budget = 8 * MIB, .io = "uring", .kv_budget = 1},
                                    .prefix_folder = models->prefix_folder});
}

static void experts_that_spill_through_the_page_cache_with_a_head(void **state)
{
    try_engine(*state, (struct tiny_recipe){.kind = TINY_EXPERTS}, RIG_EAGLE,
               (struct rig_options){.engine = {.budget = 8 * MIB, .io = "threads-buffered", .kv_budget = 1}});
}

/* Costs and speeds are kept like this. A save that goes wrong leaves the earlier one. */
static void save_a_cache_file(struct trial *t)
{
    struct cache_file spec = {"costs", "TEST", 1, sizeof(uint64_t[KIB]), 0};
    uint64_t saved[KIB], loaded[KIB];
    bool first = !t->expected.items;
    for (size_t i = 0; i < KIB; i++)
        saved[i] = i;
    /* Before the save, for what a kill has left, and after it. */
    for (int step = first ? 1 : 0; step < 2; step++) {
        if (step)
            cache_file_save(spec, saved);
        assert_true(cache_file_load(spec, loaded) ||
                    (faults[t->fault].cause && fault_heal() && cache_file_load(spec, loaded)));
        expect(t, loaded, sizeof loaded);
    }
}

static void cache_files(void **state)
{
    try_all(&(struct trial){*state, save_a_cache_file, .writes = true});
}

/* The public interface */

static const sl_engine_options small_engine = {sizeof small_engine, 64 * MIB, .threads = 1, .max_draft = 2};

static const sl_model *usual_model(struct rig_models *models)
{
    return rig_model(models, (struct tiny_recipe){.kind = TINY_DENSE}, RIG_NO_DRAFTER);
}

static sl_request usual_request(void)
{
    sl_request request = SL_REQUEST_INIT;
    request.system = "Be";
    request.prompt = "Bridge";
    request.prompt_length = strlen(request.prompt);
    request.max_tokens = REPLY;
    request.temperature = 1;
    return request;
}

static void open_and_generate(struct trial *t)
{
    sl_error error;
    sl_model *model;
    sl_engine *engine;
    const sl_result *result;
    sl_request request = usual_request();
    RETRY(t, &error, model = sl_model_open(t->path, NULL, &error));
    RETRY(t, &error, engine = sl_engine_open(model, &small_engine, &error));
    RETRY(t, &error, result = sl_generate(engine, &request, &error));
    expect(t, result->tokens, result->count * sizeof *result->tokens);
    sl_engine_close(engine);
    sl_model_close(model);
}

static void a_checkpoint_from_opening_to_closing(void **state)
{
    try_all(&(struct trial){*state, open_and_generate, .path = strdup(usual_model(*state)->catalog->path)});
}

static char *gguf_path(const struct rig_models *models)
{
    return strdup(path_join(models->folder, "packed.gguf").text);
}

static const sl_pack_options packing = {sizeof packing, .threads = 1, .replace = true};

static void a_gguf_file_from_opening_to_closing(void **state)
{
    sl_error error;
    struct trial t = {*state, open_and_generate, .path = gguf_path(*state)};
    assert_ok(sl_pack(usual_model(*state), t.path, &packing, &error), &error);
    try_all(&t);
}

/* By stdio, which is not wrapped. */
static void expect_file(struct trial *t)
{
    static char bytes[MIB];
    FILE *file = fopen(t->path, "rb");
    assert_non_null(file);
    expect(t, bytes, fread(bytes, 1, sizeof bytes, file));
    fclose(file);
}

static void pack_whole_or_not_at_all(struct trial *t)
{
    sl_error error;
    if (file_exists(t->path))
        expect_file(t);
    unlink(t->path);
    while (failed(t, sl_pack(t->model, t->path, &packing, &error) ? NULL : &error))
        assert_false(file_exists(t->path));
    expect_file(t);
    unlink(t->path);
}

static void packing_a_checkpoint(void **state)
{
    try_all(&(struct trial){*state, pack_whole_or_not_at_all, true, .model = usual_model(*state),
                            .path = gguf_path(*state)});
}

static void chat_twice(struct trial *t)
{
    sl_error error;
    sl_session *session;
    const sl_reply *reply;
    sl_request request = usual_request();
    request.stop = &(const char *){"AAAA"};
    request.stop_count = 1;
    sl_message history[] = {{sizeof(sl_message), SL_ROLE_USER, .text = "Hi"},
                            {sizeof(sl_message), SL_ROLE_ASSISTANT, "Ho", .reasoning = "Hm"}};
    sl_turn turn = {sizeof turn, &request, history, .history_count = COUNT_OF(history)};
    RETRY(t, &error, session = sl_session_open(t->model, &small_engine, NULL, &error));
    for (int i = 0; i < 2; i++) {
        RETRY(t, &error, reply = sl_chat(session, &turn, &error));
        expect(t, reply->text, reply->text_length);
    }
    sl_session_close(session);
}

static void a_session(void **state)
{
    try_all(&(struct trial){*state, chat_twice, .model = usual_model(*state)});
}

static size_t keep_answer(char *bytes, size_t size, size_t count, void *answer)
{
    strncat(answer, bytes, MIN(size * count, 4 * KIB - 1 - strlen(answer)));
    return size * count;
}

/* A server with no memory for an answer may hang up. */
static bool post(struct trial *t, const sl_server *server, sl_error *error)
{
    char body[] =
        "{'messages':[{'role':'user','content':'Dam'},{'role':'assistant','tool_calls':[{'id':'a',"
        "'function':{'name':'gate','arguments':'{}'}}]},{'role':'tool','tool_call_id':'a','content':'Open'}],"
        "'tools':[{'type':'function','function':{'name':'gate','parameters':{'type':'object'}}}],"
        "'stop':['AAAA'],'max_tokens':4,'temperature':1,'seed':1,'logprobs':true}";
    for (char *quote; (quote = strchr(body, '\''));)
        *quote = '"';
    char url[256], answer[4 * KIB] = "";
    long status = 0;
    snprintf(url, sizeof url, "%s/v1/chat/completions", sl_server_url(server));
    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, keep_answer);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, (void *)answer);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_cleanup(curl);
    if (code != CURLE_OK)
        return FAIL(error, SL_ERROR_NETWORK, "%s, as for lack of memory", curl_easy_strerror(code));
    if (status >= 500)
        return FAIL(error, SL_ERROR_NETWORK, "%s", answer);
    const char *choices = strstr(answer, "\"choices\""), *end = strstr(answer, "\"finish_reason\"");
    if (!choices || end < choices)
        fail_msg("%ld: %s", status, answer);
    expect(t, choices, (size_t)(end - choices));
    return true;
}

static void serve_twice(struct trial *t)
{
    sl_error error;
    sl_server *server;
    sl_server_options options = {sizeof options, .max_queue = 1, .cache_dir = t->models->prefix_folder};
    sl_engine_options engine = small_engine;
    engine.budget = 128 * MIB;
    RETRY(t, &error, server = sl_server_start(&options, &engine, &error));
    RETRY(t, &error, sl_server_load(server, t->model->catalog->path, NULL, &error));
    for (int i = 0; i < 2; i++)
        RETRY(t, &error, post(t, server, &error));
    sl_server_close(server);
}

static void a_server(void **state)
{
    try_all(&(struct trial){*state, serve_twice, .model = usual_model(*state)});
}

/* A test that fails leaves its fault behind. */
static int disarm(void **state)
{
    (void)state;
    fault_arm(FAULT_NONE, 0, 0);
    return 0;
}

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(dense_weights_by_uring, disarm),
        cmocka_unit_test_teardown(experts_by_threads, disarm),
        cmocka_unit_test_teardown(a_recurrence_with_a_draft_model_and_a_disk_cache, disarm),
        cmocka_unit_test_teardown(windows_that_spill_with_a_head_and_a_disk_cache, disarm),
        cmocka_unit_test_teardown(experts_that_spill_through_the_page_cache_with_a_head, disarm),
        cmocka_unit_test_teardown(cache_files, disarm),
        cmocka_unit_test_teardown(a_checkpoint_from_opening_to_closing, disarm),
        cmocka_unit_test_teardown(a_gguf_file_from_opening_to_closing, disarm),
        cmocka_unit_test_teardown(packing_a_checkpoint, disarm),
        cmocka_unit_test_teardown(a_session, disarm),
        cmocka_unit_test_teardown(a_server, disarm),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, rig_setup, rig_teardown);
}
