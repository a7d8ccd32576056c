/* Sessions through the public API. What the program does with them is tested end to end. */
#include "support.h"
#include "tiny_model.h"

#include "base/arith.h"
#include "sluice_chat.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TURNS = 5, REPLY = 12 };

struct fixture {
    void *folder;
    sl_model *model;
    sl_session *session;
};

static sl_session *open_session(const sl_model *model, bool caches)
{
    sl_error error;
    sl_engine_options engine = {sizeof engine, .budget = 64 * MIB, .threads = 1, .mode = "baseline"};
    sl_session_options options = {sizeof options, .max_batch = 3, .no_prefix_cache = !caches};
    sl_session *session = sl_session_open(model, &engine, &options, &error);
    assert_ok(session, &error);
    return session;
}

static int setup(void **state)
{
    sl_error error;
    struct fixture *f = *state = calloc(1, sizeof *f);
    folder_setup(&f->folder);
    tiny_write(f->folder, (struct tiny_recipe){.kind = TINY_EXPERTS});
    f->model = sl_model_open(f->folder, NULL, &error);
    assert_ok(f->model, &error);
    f->session = open_session(f->model, true);
    return 0;
}

static int teardown(void **state)
{
    struct fixture *f = *state;
    sl_session_close(f->session);
    sl_model_close(f->model);
    folder_teardown(&f->folder);
    free(f);
    return 0;
}

static sl_request asking(const char *prompt)
{
    sl_request request = SL_REQUEST_INIT;
    request.prompt = prompt;
    request.prompt_length = prompt ? strlen(prompt) : 0;
    request.max_tokens = REPLY;
    request.temperature = 2;
    return request;
}

static const sl_reply *chat(sl_session *session, sl_turn turn)
{
    sl_error error;
    const sl_reply *reply = sl_chat(session, &turn, &error);
    assert_ok(reply, &error);
    return reply;
}

static void submit(sl_session *session, const sl_request *request)
{
    sl_error error;
    assert_ok(sl_session_submit(session, &(sl_turn){sizeof(sl_turn), .request = request}, &error), &error);
}

static void assert_prompt(const sl_reply *reply, const char *text)
{
    assert_int_equal(reply->result->prompt_count, strlen(text));
    for (size_t i = 0; text[i]; i++)
        assert_int_equal(reply->result->prompt_tokens[i], text[i] - 'A');
}

static void queued_turns_equal_those_run_alone(void **state)
{
    struct fixture *f = *state;
    sl_session *lone = open_session(f->model, false);
    char expected[TURNS][REPLY + 1];
    for (size_t i = 0; i < TURNS; i++) {
        /* Nothing of the caller's has to outlive the call. */
        char *prompt = strdup(&"Bridge"[i]), *stop = strdup("AAAA");
        sl_request request = asking(prompt);
        request.stop = &(const char *){stop};
        request.stop_count = 1;
        request.context = expected[i];
        snprintf(expected[i], sizeof expected[i], "%s", chat(lone, (sl_turn){.request = &request})->text);
        submit(f->session, &request);
        free(prompt);
        free(stop);
    }
    sl_session_close(lone);
    assert_string_not_equal(expected[0], expected[1]);

    sl_request between = asking("Dam");
    assert_prompt(chat(f->session, (sl_turn){.request = &between}), "UDamA");
    size_t count = 0;
    for (const sl_reply *reply; (reply = sl_session_next(f->session)); count++) {
        assert_null(reply->error);
        assert_string_equal(reply->text, reply->context);
    }
    assert_int_equal(count, TURNS);
}

static void a_history_is_rendered_in_order_and_reused(void **state)
{
    struct fixture *f = *state;
    sl_message history[] = {{sizeof(sl_message), SL_ROLE_USER, .text = "Hi"},
                            {sizeof(sl_message), SL_ROLE_ASSISTANT, "Ho", .reasoning = "Hm"}};
    sl_request request = asking(NULL);
    request.system = "Be";
    assert_prompt(chat(f->session, (sl_turn){.request = &request, history, 1}), "SBeUHiA");
    request = asking("Go");
    request.system = "Be";
    const sl_reply *reply = chat(f->session, (sl_turn){.request = &request, history, 2});
    assert_prompt(reply, "SBeUHiAHmHoUGoA");
    assert_true(reply->result->cached_tokens >= strlen("SBeUHiA"));
}

static void the_size_member_is_ignored(void **state)
{
    struct fixture *f = *state;
    sl_message history[] = {{0, SL_ROLE_USER, .text = "Hi"}, {SIZE_MAX, SL_ROLE_ASSISTANT, .text = "Ho"}};
    sl_request request = asking("Go");
    request.size = 1;
    assert_prompt(chat(f->session, (sl_turn){.request = &request, history, 2}), "UHiAHoUGoA");
}

static bool count_to_three(void *context, const char *text, size_t length)
{
    (void)text;
    return (*(size_t *)context += length) < 3;
}

static void a_callback_ends_its_own_turn_and_closing_calls_none(void **state)
{
    struct fixture *f = *state;
    size_t seen = 0;
    sl_request patient = asking("Dam"), hasty = patient;
    hasty.context = &seen;
    hasty.on_text = count_to_three;
    submit(f->session, &patient);
    const sl_reply *reply = chat(f->session, (sl_turn){.request = &hasty});
    assert_int_equal(reply->result->finish, SL_FINISH_CANCELLED);
    assert_int_equal(reply->text_length, 3);
    assert_int_equal(sl_session_next(f->session)->text_length, REPLY);

    seen = 0;
    submit(f->session, &hasty);
    sl_session_close(f->session);
    f->session = NULL;
    assert_int_equal(seen, 0);
}

static void refusals_leave_the_session_usable(void **state)
{
    struct fixture *f = *state;
    sl_error error;
    sl_request none = asking(NULL), raw = asking("Dam");
    raw.raw = true;
    sl_message textless = SL_MESSAGE_INIT;
    const struct {
        sl_turn turn;
        const char *words;
    } cases[] = {
        {{sizeof(sl_turn), .request = &none}, "no messages"},
        {{sizeof(sl_turn), &none, &textless, .history_count = 1}, "lacks"},
        {{sizeof(sl_turn), &raw, &textless, .history_count = 1}, "raw"},
        {{sizeof(sl_turn), &raw, .reasoning_effort = "heroic"}, "heroic"},
        {{0}, "no messages"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_failed(sl_chat(f->session, &cases[i].turn, &error), &error, SL_ERROR_ARGUMENT, cases[i].words);
    assert_failed(sl_session_submit_json(f->session, "{}", 2, NULL, &error), &error, SL_ERROR_ARGUMENT,
                  "body");
    assert_null(sl_session_next(f->session));

    const char line[] =
        "{\"body\": {\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}], \"max_tokens\": 2}}";
    assert_ok(sl_session_submit_json(f->session, line, strlen(line), NULL, &error), &error);
    assert_prompt(sl_session_next(f->session), "UHiA");
}

static void the_callers_memory_comes_out_of_the_budget(void **state)
{
    struct fixture *f = *state;
    sl_error error;
    char *prompt = memset(calloc(MIB / 2 + 1, 1), 'B', MIB / 2);
    sl_request request = asking(prompt);
    sl_turn turn = {sizeof turn, .request = &request};
    assert_failed(sl_session_reserve(f->session, 64 * MIB, &error), &error, SL_ERROR_BUDGET, "64M");
    assert_ok(sl_session_reserve(f->session, 24 * MIB, &error), &error);
    assert_failed(sl_chat(f->session, &turn, &error), &error, SL_ERROR_BUDGET, "to tokenize");
    assert_ok(sl_session_reserve(f->session, 0, &error), &error);
    assert_failed(sl_chat(f->session, &turn, &error), &error, SL_ERROR_CONTEXT, "context window");
    free(prompt);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(queued_turns_equal_those_run_alone, setup, teardown),
        cmocka_unit_test_setup_teardown(a_history_is_rendered_in_order_and_reused, setup, teardown),
        cmocka_unit_test_setup_teardown(the_size_member_is_ignored, setup, teardown),
        cmocka_unit_test_setup_teardown(a_callback_ends_its_own_turn_and_closing_calls_none, setup, teardown),
        cmocka_unit_test_setup_teardown(refusals_leave_the_session_usable, setup, teardown),
        cmocka_unit_test_setup_teardown(the_callers_memory_comes_out_of_the_budget, setup, teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
