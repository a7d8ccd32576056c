/* What clients see of the library's messages. */
#include "support.h"

#include "base/arith.h"
#include "server/http/error.h"

#include <stdio.h>

static void assert_redacted(const char *message, const char *expected)
{
    char line[256];
    snprintf(line, sizeof line, "%s", message);
    redact_paths(line);
    assert_string_equal(line, expected);
}

static void paths_keep_only_their_last_name(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"/home/me/m.gguf changed; load it again", "m.gguf changed; load it again"},
        {"cannot read /home/me/My Models/a b/m.gguf: Input/output error",
         "cannot read m.gguf: Input/output error"},
        {"/a/b/: /a/b/config.json is empty; see /v1/models", "b/: config.json is empty; see /v1/models"},
        {"the folder '/a/b' is full; empty it (../c/d)", "the folder 'b' is full; empty it (d)"},
        {"./a: b/c.gguf: d/e/f: ~/g", "a: c.gguf: f: g"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_redacted(cases[i][0], cases[i][1]);
}

static void other_words_with_a_slash_stay(void **state)
{
    (void)state;
    static const char *const messages[] = {
        "",
        "/",
        "no model is loaded; POST one to /admin/load",
        "try again when /health says ready",
        "'sluice pull org/Qwen2.5-7B' gets it, for 3 tok/s / more",
        "the type 'image/png' is not supported",
    };
    for (size_t i = 0; i < COUNT_OF(messages); i++)
        assert_redacted(messages[i], messages[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(paths_keep_only_their_last_name),
        cmocka_unit_test(other_words_with_a_slash_stay),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
