/* Stop strings in the reply's parser. */
#include "support.h"

#include "base/arith.h"
#include "chat/reply/parser.h"

#include <stdlib.h>
#include <string.h>

struct example {
    const char *reply, *stops[2];
    const char *parts; /* joined by bars */
    const char *rest;  /* the reply's text after the stop string; NULL if no stop string ends it */
};

static void assert_stops(const struct example *example, const struct tool_format *format, size_t step)
{
    sl_error error;
    json_object *tools = json_tokener_parse("[{'function': {'name': 'f'}}]");
    struct reply_parser parser = {
        .format = format, .tools = tools, .stops = example->stops, .stop_count = example->stops[1] ? 2 : 1};
    for (size_t at = 0, length = strlen(example->reply); at < length; at += step) {
        size_t end = MIN(at + step, length);
        assert_ok(parser_add(&parser, example->reply + at, end - at, &error), &error);
        assert_int_equal(parser.stopped != NULL, example->rest && end >= length - strlen(example->rest));
    }
    assert_ok(parser_finish(&parser, parser.stopped != NULL, &error), &error);
    struct string joined = {0};
    for (size_t i = 0; i < parser.parts.count; i++) {
        const struct reply_part *part = &parser.parts.items[i];
        assert_int_equal(part->state, PART_DONE);
        assert_true(string_append(&joined, "|", i > 0, &error) &&
                    string_append(&joined, part->text.items, part->text.count, &error));
    }
    assert_string_equal(joined.count ? joined.items : "", example->parts);
    free(joined.items);
    parser_free(&parser);
    json_object_put(tools);
}

static void assert_stops_in_any_pieces(const struct example *example, const struct tool_format *format)
{
    for (size_t step = 1; step <= strlen(example->reply); step++)
        assert_stops(example, format, step);
}

static void stops_apply_to_all_of_a_raw_reply(void **state)
{
    (void)state;
    static const struct example examples[] = {
        {"<think>a\nNext: b", {"Next:"}, "<think>a\n", " b"},
        {"\nb", {"\n"}, "", "b"},
        {"aaab!", {"aab"}, "a", "!"},
        {"almost an en", {"an end"}, "almost an en", NULL},
        {"xabcd", {"abcd", "bc"}, "xa", "d"},
        {"xabcd", {"bc", "abc"}, "x", "d"},
    };
    for (size_t i = 0; i < COUNT_OF(examples); i++)
        assert_stops_in_any_pieces(&examples[i], NULL);
}

static void stops_apply_only_to_the_answer_of_a_chat_reply(void **state)
{
    (void)state;
    static const struct example examples[] = {
        {"<think>\nNext: add them.\n</think>\n\nNine.\nNext: more",
         {"Next:"},
         "Next: add them.|Nine.",
         " more"},
        {"<think>\na\nb\n</think>\n\nOne\nTwo", {"\n"}, "a\nb|One", "Two"},
        {"One two", {" "}, "One", "two"},
        {"One two", {"two"}, "One ", ""},
        {"<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"END\"}}\n</tool_call>\nOk END.",
         {"END", "\n"},
         "{\"a\": \"END\"}|Ok ",
         "."},
        {"An EN<tool_call>{\"name\": \"f\"}</tool_call>D", {"END"}, "An EN|{}|D", NULL},
        {"No EN \n", {"EN \n\n"}, "No EN \n", NULL},
    };
    for (size_t i = 0; i < COUNT_OF(examples); i++)
        assert_stops_in_any_pieces(&examples[i], &tool_format_hermes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stops_apply_to_all_of_a_raw_reply),
        cmocka_unit_test(stops_apply_only_to_the_answer_of_a_chat_reply),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
