/* Arrays, files, paths, shard names, and reading and writing JSON. */
#include "support.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/json/json.h"
#include "base/json/scan.h"
#include "base/json/write.h"
#include "base/shards.h"
#include "base/staged.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static struct text_span span(const char *text)
{
    return (struct text_span){text, text + strlen(text)};
}

static void assert_span(struct text_span actual, const char *expected)
{
    assert_int_equal(actual.end - actual.start, strlen(expected));
    assert_memory_equal(actual.start, expected, strlen(expected));
}

static void array_keeps_its_items_as_it_grows(void **state)
{
    (void)state;
    sl_error error;
    struct tokens tokens = {0};
    for (sl_token i = 0; i < 1000; i++)
        assert_ok(ARRAY_PUSH(&tokens, i * 3, &error), &error);
    assert_failed(ARRAY_RESERVE(&tokens, SIZE_MAX, &error), &error, SL_ERROR_MEMORY, "out of memory");
    assert_failed(ARRAY_RESERVE(&tokens, SIZE_MAX / 2, &error), &error, SL_ERROR_MEMORY, "out of memory");
    assert_int_equal(tokens.count, 1000);
    for (size_t i = 0; i < tokens.count; i++)
        assert_int_equal(tokens.items[i], i * 3);
    free(tokens.items);
}

static void string_is_always_terminated(void **state)
{
    (void)state;
    sl_error error;
    struct string string = {0};
    assert_ok(string_append(&string, NULL, 0, &error), &error);
    assert_string_equal(string.items, "");
    assert_ok(string_append(&string, "a\0b", 3, &error) && string_append(&string, "cd", 1, &error), &error);
    assert_failed(string_append(&string, "", SIZE_MAX, &error), &error, SL_ERROR_MEMORY, "out of memory");
    assert_int_equal(string.count, 4);
    assert_memory_equal(string.items, "a\0bc", 5);
    free(string.items);
}

static void file_is_appended_whole_or_refused(void **state)
{
    enum { SIZE = 2 * MIB + 5 };
    sl_error error;
    uint64_t seed = 1;
    char *bytes = test_malloc(SIZE);
    for (size_t i = 0; i < SIZE; i++)
        bytes[i] = (char)random_next(&seed);
    char *path = write_file(*state, "big", bytes, SIZE);

    struct string text = {0};
    assert_ok(string_append(&text, ">", 1, &error), &error);
    assert_failed(file_read(path, SIZE - 1, &text, &error), &error, SL_ERROR_FORMAT, "over the limit");
    assert_ok(file_read(path, SIZE, &text, &error), &error);
    assert_int_equal(text.count, SIZE + 1);
    assert_memory_equal(text.items + 1, bytes, SIZE);
    assert_int_equal(text.items[text.count], 0);

    uint64_t size;
    int fd = file_open(path, &size, &error);
    assert_int_equal(size, SIZE);
    assert_failed(file_read_at(fd, path, SIZE - 2, bytes, 3, &error), &error, SL_ERROR_IO, "ends early");
    close(fd);
    free(text.items);
    free(path);
    test_free(bytes);
}

static void file_open_says_what_is_there_instead(void **state)
{
    sl_error error;
    uint64_t size;
    char *path = strdup(path_join(*state, "entry").text);
    assert_failed(file_open(path, &size, &error) >= 0, &error, SL_ERROR_NOT_FOUND, "No such file");
    assert_failed(file_open(*state, &size, &error) >= 0, &error, SL_ERROR_IO, "not a regular file");
    assert_true(file_is_folder(*state));

    assert_int_equal(symlink("gone", path), 0);
    assert_failed(file_open(path, &size, &error) >= 0, &error, SL_ERROR_NOT_FOUND, "is a link to gone");
    assert_false(file_exists(path));
    assert_true(path_is_in(*state, "entry"));

    assert_int_equal(unlink(path) | mkfifo(path, 0600), 0);
    assert_failed(file_open(path, &size, &error) >= 0, &error, SL_ERROR_IO, "not a regular file");
    free(path);
}

static void assert_holds(const char *path, const char *expected)
{
    sl_error error;
    struct string text = {0};
    assert_ok(file_read(path, KIB, &text, &error), &error);
    assert_string_equal(text.items, expected);
    free(text.items);
}

static void staged_file_appears_only_when_committed(void **state)
{
    sl_error error;
    struct staged file;
    char *path = write_file(*state, "staged", "old", 3);
    for (int replace = 0; replace < 2; replace++) {
        assert_ok(staged_open(&file, path, 3, &error) && staged_write(&file, 0, "new", 3, &error), &error);
        assert_holds(path, "old");
        assert_int_equal(staged_commit(&file, replace, &error), replace);
        staged_close(&file);
        assert_true(replace || errno == EEXIST);
    }
    assert_holds(path, "new");
    free(path);
}

static void staged_save_takes_a_mode_a_time_and_a_temporary_name(void **state)
{
    sl_error error;
    char *path = strdup(path_join(*state, "saved").text),
         *prefix = strdup(path_join(*state, "drafts/page-").text);
    struct staged_options options = {.mode = 0600,
                                     .temp_prefix = prefix,
                                     .temp_suffix = ".tmp",
                                     .skip_sync = true,
                                     .modified_us = 5000000};
    assert_false(staged_save(path, "abc", 3, options, &error));
    assert_int_equal(errno, ENOENT);

    assert_int_equal(path_make_parents(prefix, 0700), 0);
    assert_ok(staged_save(path, "abc", 3, options, &error), &error);
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    assert_int_equal(status.st_mode & 0777, 0600);
    assert_int_equal(status.st_mtime, 5);
    assert_holds(path, "abc");
    *strrchr(prefix, '/') = '\0';
    assert_int_equal(rmdir(prefix), 0); /* so nothing was left there */
    free(prefix);
    free(path);
}

static void write_fields(struct json_writer *json)
{
    json_print(json, "{");
    json_field_text(json, "text", "\"\n\033\xc2\x9b\xff\xc3\xa9");
    json_field_text(json, "none", NULL);
    json_field_count(json, "count", UINT64_MAX);
    json_field_number(json, "nan", NAN);
    json_print(json, ", 'list': [");
    for (int i = 0; i < 2; i++) {
        json_next(json);
        json_print(json, "{");
        json_field_bool(json, "last", i);
        json_print(json, "}");
    }
    json_print(json, "]}");
}

#define FIELDS(csi)                                                                                          \
    "{\"text\": \"\\\"\\n\\u001b" csi                                                                        \
    "\xef\xbf\xbd\xc3\xa9\", \"none\": null, \"count\": 18446744073709551615, \"nan\": null, \"list\": "     \
    "[{\"last\": false},{\"last\": true}]}"

static void json_goes_to_a_string_or_safely_to_a_stream(void **state)
{
    (void)state;
    struct json_writer held = {0};
    write_fields(&held);
    assert_string_equal(held.text.items, FIELDS("\xc2\x9b"));
    free(held.text.items);

    char printed[256] = "";
    struct json_writer streamed = {.stream = fmemopen(printed, sizeof printed, "w")};
    write_fields(&streamed);
    fclose(streamed.stream);
    assert_string_equal(printed, FIELDS("\\u009b"));
    assert_null(streamed.text.items);
}

static void json_object_is_parsed_with_its_members(void **state)
{
    static const char text[] = "\xef\xbb\xbf {\"s\": \"x\", \"n\": 1, \"z\": null, \"f\": Infinity} \r\n";
    sl_error error;
    char *path = write_file(*state, "a.json", text, sizeof text - 1);
    json_object *object = json_read_object(path, &error);
    assert_ok(object, &error);
    assert_string_equal(json_string(object, "s"), "x");
    assert_null(json_string(object, "n"));
    assert_null(json_member(object, "z"));
    assert_null(json_member(object, "absent"));
    assert_null(json_member(json_member(object, "n"), "s"));
    assert_null(json_member(NULL, "s"));
    assert_true(json_object_get_double(json_member(object, "f")) > 1e308);
    json_object_put(object);
    free(path);
}

static void json_that_is_not_one_object_is_refused(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "ends early"},        {"{\"a\": 1", "ends early"}, {"[1]", "another kind"},
        {"null ", "another kind"}, {"{} {}", "more text"},      {"{\"a\" 1}", "at byte 5"},
    };
    sl_error error;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_failed(json_parse_object(cases[i][0], strlen(cases[i][0]), "it", &error), &error,
                      SL_ERROR_FORMAT, cases[i][1]);
    assert_failed(json_parse_object("{}\0x", 4, "it", &error), &error, SL_ERROR_FORMAT, "more text");

    char deep[1000] = "{\"a\":";
    memset(deep + 5, '[', sizeof deep - 5);
    assert_failed(json_parse_object(deep, sizeof deep, "it", &error), &error, SL_ERROR_FORMAT, "too deep");
}

static void scan_delimits_members(void **state)
{
    (void)state;
    static const char *const members[][2] = {
        {"\"a\\\"\"", "[1, {\"]\": \"}\\\\\"}]"}, {"\"\"", "-1.5e3"}, {"\"c\"", "\"x, y\""}};
    struct json_scan scan = json_scan_start(
        span(" {\"a\\\"\" : [1, {\"]\": \"}\\\\\"}],\n\"\":-1.5e3 ,\"c\":\"x, y\"},\"d\":1}"), '{');
    struct text_span key, value;
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        assert_true(json_scan_next(&scan, &key, &value));
        assert_span(key, members[i][0]);
        assert_span(value, members[i][1]);
    }
    for (int again = 0; again < 2; again++)
        assert_false(json_scan_next(&scan, &key, &value) || scan.failed);
}

/* Scans a copy with no terminator, so that a sanitizer sees any read past the end. */
static bool scans_to_its_end(const char *text, size_t length, char opener)
{
    char *copy = malloc(MAX(length, 1));
    memcpy(copy, text, length);
    struct json_scan scan = json_scan_start((struct text_span){copy, copy + length}, opener);
    for (struct text_span key, value; json_scan_next(&scan, &key, &value);)
        assert_true(copy < value.start && value.start < value.end && value.end <= copy + length);
    free(copy);
    return !scan.failed;
}

static void scan_fails_on_broken_containers(void **state)
{
    (void)state;
    static const char *const broken[] = {"[1,]",       "[,1]",      "[1 2]", "[1}",      "[[1]",
                                         "{\"a\":1,}", "{\"a\" 1}", "{a:1}", "{\"a\":}", "{\"a\":1]"};
    for (size_t i = 0; i < COUNT_OF(broken); i++)
        assert_false(scans_to_its_end(broken[i], strlen(broken[i]), broken[i][0]));
    assert_false(scans_to_its_end("[]", 2, '{'));
    assert_true(scans_to_its_end("[ ]", 3, '['));

    static const char whole[] = "{\"a\\\\\":[1,{\"b\":\"\\\"}\"}],\"c\":true}";
    for (size_t length = 0; length < sizeof whole; length++)
        assert_int_equal(scans_to_its_end(whole, length, '{'), length == sizeof whole - 1);
}

static void scan_decodes_strings(void **state)
{
    (void)state;
    /* U+1D800 has a surrogate's low 16 bits, which some decoders trip over. */
    static const char expected[] = "plain\xc3\xa9\n\"\\/\0\xc3\xa9\xf0\x9f\x98\x80\xf0\x9d\xa0\x80"
                                   "\xef\xbf\xbdx\xef\xbf\xbd\xef\xbf\xbd\b\f\r\t";
    static const char *const good[] = {"\"\"",
                                       "\"plain\xc3\xa9\"",
                                       "\"\\n\\\"\\\\\\/\\u0000\\u00E9\"",
                                       "\"\\ud83d\\ude00\\ud836\\udc00\"",
                                       "\"\\ud83dx\\ude00\\ud83d\"",
                                       "\"\\b\\f\\r\\t\""};
    static const char *const bad[] = {"",       "1",       "\"",        "\"a\"\"b\"", "\"\\n\"x\"",
                                      "\"\\\"", "\"\\q\"", "\"\\u12\"", "\"\\u12g4\""};
    sl_error error;
    struct string text = {0};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_ok(json_scan_string(span(good[i]), &text, &error), &error);
    assert_int_equal(text.count, sizeof expected - 1);
    assert_memory_equal(text.items, expected, sizeof expected);
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_failed(json_scan_string(span(bad[i]), &text, &error), &error, SL_ERROR_FORMAT, "JSON string");
    free(text.items);

    assert_true(json_scan_is(span("\"ab\""), "ab"));
    assert_false(json_scan_is(span("\"ab\""), "a") || json_scan_is(span("\"abc"), "ab"));
}

static void scan_finds_the_last_member_of_a_name(void **state)
{
    (void)state;
    static const char *const without[] = {"", "{}", "[\"a\"]", "{\"b\": {\"a\": 1}}", "{\"a\": 1,"};
    assert_true(json_scan_is(json_scan_member(span("{\"a\": 1, \"a\": \"x\", \"ab\": 2}"), "a"), "x"));
    for (size_t i = 0; i < COUNT_OF(without); i++)
        assert_int_equal(span_length(json_scan_member(span(without[i]), "a")), 0);
}

static void scan_decodes_only_plain_integers(void **state)
{
    (void)state;
    static const char *const bad[] = {"", "-1", "1.0", "1e3", "\"1\"", "18446744073709551616"};
    uint64_t value;
    assert_true(json_scan_integer(span("18446744073709551615"), &value));
    assert_true(value == UINT64_MAX);
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(json_scan_integer(span(bad[i]), &value));
}

static void untrusted_names_stay_inside(void **state)
{
    (void)state;
    static const char *const inside[] = {"a", "a/b.c", "..a", "a..", ".a/..."};
    static const char *const outside[] = {"",     ".",    "..",        "/a",   "a/",
                                          "a//b", "../a", "a/../../b", "a\\b", "a\n"};
    for (size_t i = 0; i < COUNT_OF(inside); i++)
        assert_true(path_stays_inside(inside[i], strlen(inside[i])));
    for (size_t i = 0; i < COUNT_OF(outside); i++)
        assert_false(path_stays_inside(outside[i], strlen(outside[i])));
    assert_false(path_stays_inside("..\0a", 4));
}

static void shards_are_named_after_any_one(void **state)
{
    (void)state;
    static const char *const whole[] = {"m.gguf", "m-00003-of-00002.gguf", "m-00000-of-00002.gguf",
                                        "m-1-of-2.gguf", "m-00001-of-00002.d/m"};
    for (size_t i = 0; i < COUNT_OF(whole); i++)
        assert_int_equal(shards_parse(whole[i]).count, 1);

    sl_error error;
    struct names names = {0};
    assert_ok(shards_of("a.b/m-00002-of-00002.gguf", &names, &error), &error);
    assert_string_equal(names_summarize(&names).text, "a.b/m-00001-of-00002.gguf, a.b/m-00002-of-00002.gguf");
    assert_ok(shards_of("m-00001-of-00500.gguf", &names, &error), &error);
    assert_non_null(strstr(names_summarize(&names).text, "m-00011-of-00500.gguf and 489 more"));
    assert_failed(shards_of("m-00001-of-99999.gguf", &names, &error), &error, SL_ERROR_UNSUPPORTED,
                  "over 4096");
    names_free(&names);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(array_keeps_its_items_as_it_grows),
        cmocka_unit_test(string_is_always_terminated),
        cmocka_unit_test(file_is_appended_whole_or_refused),
        cmocka_unit_test(file_open_says_what_is_there_instead),
        cmocka_unit_test(staged_file_appears_only_when_committed),
        cmocka_unit_test(staged_save_takes_a_mode_a_time_and_a_temporary_name),
        cmocka_unit_test(json_goes_to_a_string_or_safely_to_a_stream),
        cmocka_unit_test(json_object_is_parsed_with_its_members),
        cmocka_unit_test(json_that_is_not_one_object_is_refused),
        cmocka_unit_test(scan_delimits_members),
        cmocka_unit_test(scan_fails_on_broken_containers),
        cmocka_unit_test(scan_decodes_strings),
        cmocka_unit_test(scan_finds_the_last_member_of_a_name),
        cmocka_unit_test(scan_decodes_only_plain_integers),
        cmocka_unit_test(untrusted_names_stay_inside),
        cmocka_unit_test(shards_are_named_after_any_one),
    };
    return cmocka_run_group_tests(tests, folder_setup, folder_teardown);
}
