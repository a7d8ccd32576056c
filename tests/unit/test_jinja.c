/* What a comparison with Jinja2 cannot check: literal marks, limits and damaged templates. */
#include "support.h"

#include "base/arith.h"
#include "base/file.h"
#include "text/jinja.h"

#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* `u` and `t` are literal. */
static const char variables_json[] =
    "{\"u\": \" a<b>\xc3\xa9\\nc \", \"t\": {\"K\": [\"v\\\"\", 1.5]}, \"role\": \"user\", \"bos_token\": "
    "\"<s>\","
    " \"eos_token\": \"</s>\", \"add_generation_prompt\": true,"
    " \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", \"description\": \"d\","
    "   \"parameters\": {\"type\": \"object\", \"properties\": {\"p\": {\"type\": \"string\"}}}}}],"
    " \"messages\": [{\"role\": \"system\", \"content\": \"S\"}, {\"role\": \"user\", \"content\": "
    "\"\xc3\xa9\"},"
    "   {\"role\": \"assistant\", \"content\": \"<think>x</think>\", \"tool_calls\": [{\"id\": \"123456789\","
    "     \"type\": \"function\", \"function\": {\"name\": \"f\", \"arguments\": {\"p\": [1]}}}]},"
    "   {\"role\": \"tool\", \"content\": \"r\", \"tool_call_id\": \"123456789\"}]}";

static int load_variables(void **state)
{
    sl_error error;
    json_object *variables = json_parse_object(variables_json, strlen(variables_json), "variables", &error);
    jinja_literal(json_member(variables, "u"));
    jinja_literal(json_member(variables, "t"));
    *state = variables;
    return !variables;
}

static int free_variables(void **state)
{
    json_object_put(*state);
    return 0;
}

static bool render(void **state, const char *source, uint64_t step_limit, struct jinja_output *out,
                   sl_error *error)
{
    struct jinja_input job = {
        .source = source, .length = strlen(source), .variables = *state, .step_limit = step_limit};
    return jinja_render(&job, out, error);
}

static void append(struct string *text, const char *bytes, size_t length)
{
    sl_error error;
    assert_ok(string_append(text, bytes, length, &error), &error);
}

/* In `expected`, backticks enclose the literal text. */
static void assert_marks(void **state, const char *source, const char *expected)
{
    sl_error error;
    struct jinja_output out;
    assert_ok(render(state, source, 0, &out, &error), &error);
    struct string shown = {0};
    size_t at = 0;
    for (size_t i = 0; i < 2 * out.literal.count; i++) {
        size_t border = i % 2 ? out.literal.items[i / 2].end : out.literal.items[i / 2].start;
        append(&shown, out.text.items + at, border - at);
        append(&shown, "`", 1);
        at = border;
    }
    append(&shown, out.text.items + at, out.text.count - at);
    assert_string_equal(shown.items, expected);
    free(shown.items);
    jinja_output_free(&out);
}

static void marks_follow_text(void **state)
{
    static const char *const cases[][2] = {
        {"{{ bos_token }}{{ '<|' + role + '|>' + u ~ 1 }}", "<s><|user|>` a<b>é\nc `1"},
        {"{{ ('x' ~ u ~ 'y')[::-2] }}|{{ ('é' ~ u)[:3] }}|{{ u[5] }}", "y`céba`x|é` a`|`é`"},
        {"{{ (u ~ 'x y').split() | join('-') }}", "`a<b>é`-`c`-x-y"},
        {"{{ u.replace('<b>', '[]') | trim }}{{ 'xyx' | replace('y', u[1]) }}", "`a`[]`é\nc`x`a`x"},
        {"{{ ('x' ~ u[1:3]).partition('<') | join('|') }}", "x`a`|`<`|"},
        {"{{ ('ß' ~ u ~ 'x') | upper }}{{ ('X' ~ t | first) | lower }}", "SS` A<B>É\nC `Xx`k`"},
        {"{{ t | tojson }}", "{\"`K`\": [\"`v\\\"`\", 1.5]}"},
        {"{{ ('é' ~ u[5:7]) | tojson(ensure_ascii=true) }}", "\"\\u00e9`\\u00e9\\n`\""},
        {"{{ t | string }}{{ [u[6]] }}", "{'`K`': ['`v\"`', 1.5]}['`\\n`']"},
        {"{% for k, v in dict(t, z='w') | dictsort %}{{ k }}={{ v[0] }};{% endfor %}", "`K`=`v\"`;z=w;"},
        {"{{ '%3s%%%c' % (u[1], 60) }}{{ '{:-<2}{!r}'.format(u[1], u[3]) }}", "  `a`%`<a`-'`b`'"},
        {"{{ (u[1] ~ '{}').format('x') }}{{ (u[1] ~ '%s') % 'x' }}", "`a`x`a`x"},
        {"{{ '<' | safe + u[2] + '<' }}{{ u[1] * 2 }}{{ u[1].center(3) }}", "<`&lt;`&lt;`aa` `a` "},
        {"{{ (u[5:8] ~ '\nx') | indent(1) }}{{ strftime_now(u[1] ~ '%%') }}", "`é\n` `c`\n x`a`%"},
        {"{% macro m(a) %}({{ a }}){% endmacro %}{% set x | upper %}{{ m(u[1]) }}{% endset %}{{ x }}",
         "(`A`)"},
        {"{{ {'a': 'mine'}[u[1]] }}{{ u | length }}{% for c in u[1:3] %}{{ c }},{% endfor %}",
         "mine9`a`,`<`,"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_marks(state, cases[i][0], cases[i][1]);
}

/* Marks are packed bits, so copy runs of every length between all bit positions. */
static void marks_survive_any_alignment(void **state)
{
    sl_error error;
    struct jinja_output out;
    const char *source =
        "{% set s = (u[1] ~ 'xx' ~ u[1] * 3 ~ 'x') * 9 %}"
        "{% for i in range(20) %}{% for n in range(40) %}{{ s[i:i + n] }}{% endfor %}{% endfor %}";
    assert_ok(render(state, source, 0, &out, &error), &error);
    assert_int_equal(out.text.count, 20 * 780);
    for (size_t i = 0; i < out.literal.count; i++)
        for (size_t at = out.literal.items[i].start; at < out.literal.items[i].end; at++)
            out.text.items[at] += 'x' - 'a';
    assert_int_equal(strspn(out.text.items, "x"), out.text.count);
    jinja_output_free(&out);
}

static void assert_stopped(void **state, const char *source, const char *words)
{
    sl_error error;
    struct jinja_output out;
    assert_failed(render(state, source, 5 * MIB, &out, &error), &error, SL_ERROR_TEMPLATE, words);
    assert_true(out.peak_bytes < 33 * MIB);
    jinja_output_free(&out);
}

#define REPEAT(times, start, body)                                                                           \
    "{% set ns = namespace(v=" start ") %}{% for i in range(" #times ") %}{% set ns.v = " body               \
    " %}{% endfor %}"

static void runaway_templates_are_stopped(void **state)
{
    static const char *const cases[][2] = {
        {"{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "steps"},
        {REPEAT(60, "[]", "[ns.v, ns.v]") "{{ ns.v | tojson }}", "steps"},
        {REPEAT(60, "[[], []]", "[[ns.v[0]] * 2, [ns.v[1]] * 2]") "{{ ns.v[0] == ns.v[1] }}", "steps"},
        {"{{ ('a' * 99999).rfind('a' * 50000 ~ 'b') }}", "steps"},
        {"{% set s = 'a' * 99999 %}" REPEAT(200, "0", "s in s"), "steps"},
        {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deeply"},
        {"{% macro m(a=m()) %}{% endmacro %}{{ m() }}", "deeply"},
        {"{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}", "deeply"},
        {REPEAT(50000, "[]", "[ns.v]") "{{ ns.v }}", "deeply"},
        {REPEAT(1, "0", "ns") "{{ ns }}", "deeply"},
        {REPEAT(60, "'x'", "ns.v ~ ns.v"), "memory"},
        {REPEAT(60, "[1]", "ns.v + ns.v"), "memory"},
        {"{% set s = 'x' * 9999 %}{% for i in range(99999) %}{{ s }}{% endfor %}", "memory"},
        {"{{ 'x' * 9223372036854775807 }}", "too long"},
        {"{{ '%2000000000s' % 1 }}", "too long"},
        {"{{ range(100001) | length }}", "range"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_stopped(state, cases[i][0], cases[i][1]);
}

/* 50,000 levels exceed the stack limit even where a level is a single 32-byte frame. */
static void deep_syntax_is_stopped(void **state)
{
    static const char *const cases[][3] = {
        {"{{ ", "(", ""},        {"{{ ", "[", ""},         {"{{ ", "-", ""},
        {"{{ ", "not ", ""},     {"{{ ", "f(", ""},        {"{{ ", "1 is f [", ""},
        {"{{ ", "1 + ", "1 }}"}, {"{{ u", "|trim", " }}"}, {"{{ ", "1 if 0 else ", ""},
        {"{% set ", "(", ""},    {"", "{% if 1 %}", ""},   {"{% if 0 %}", "{% elif 0 %}", "{% endif %}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct string source = {0};
        append(&source, cases[i][0], strlen(cases[i][0]));
        for (int level = 0; level < 50000; level++)
            append(&source, cases[i][1], strlen(cases[i][1]));
        append(&source, cases[i][2], strlen(cases[i][2]));
        assert_stopped(state, source.items, "deeply");
        free(source.items);
    }
}

static void a_template_may_have_a_mebibyte(void **state)
{
    char *source = test_calloc(MIB + 2, 1);
    memset(source, 'x', MIB);
    sl_error error;
    struct jinja_output out;
    assert_ok(render(state, source, 0, &out, &error), &error);
    jinja_output_free(&out);
    source[MIB] = 'x';
    assert_stopped(state, source, "over the limit");
    test_free(source);
}

static void *recurse_without_end(void *error)
{
    const char *source = "{% macro m(a=m()) %}{% endmacro %}{{ m() }}";
    struct jinja_output out;
    bool ok = jinja_render(&(struct jinja_input){.source = source, .length = strlen(source)}, &out, error);
    jinja_output_free(&out);
    return ok ? NULL : error;
}

static void a_small_stack_is_enough(void **state)
{
    (void)state;
#ifdef __SANITIZE_ADDRESS__
    skip();
#endif
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 * KIB);
    pthread_t thread;
    sl_error error;
    void *failure;
    assert_int_equal(pthread_create(&thread, &attributes, recurse_without_end, &error), 0);
    pthread_join(thread, &failure);
    pthread_attr_destroy(&attributes);
    assert_failed(!failure, &error, SL_ERROR_TEMPLATE, "deeply");
}

static void growing_a_string_takes_linear_time_and_memory(void **state)
{
    sl_error error;
    struct jinja_output out;
    const char *source = "{% set piece = u * 10 %}" REPEAT(20000, "''", "ns.v + piece + '\n'") "{{ ns.v }}";
    assert_ok(render(state, source, 0, &out, &error), &error);
    assert_int_equal(out.text.count, 20000 * 101);
    assert_int_equal(out.literal.count, 20000);
    assert_true(out.steps < 20000 * 50);
    assert_true(out.peak_bytes < 4 * out.text.count);
    jinja_output_free(&out);
}

/* churn() drops the last variable that refers to a value still in use, then forces a collection. */
static void values_in_use_outlive_collections(void **state)
{
    assert_marks(
        state,
        "{% set ns = namespace(v=[u[1] ~ 'x']) %}{% macro churn() %}{% set ns.v = 0 %}"
        "{% for i in range(99) %}{% set waste = 'y' * 20000 %}{% endfor %}-{% endmacro %}"
        "{{ [ns.v, 'a' ~ 'b', churn()] }}"
        "{% for x in [u[1] ~ 1, u[1] ~ 2] if churn() %}{{ x }}{{ loop.last }}{{ churn() }}{% endfor %}",
        "[['`a`x'], 'ab', '-']`a`1False-`a`2True-");
}

/* Overwrites part of the source with another part, so that most of the damage still parses as tags. */
static void mutate(struct string *source, uint64_t *seed)
{
    size_t to = random_next(seed) % source->count, from = random_next(seed) % source->count;
    if (random_next(seed) % 4 == 0) {
        source->items[to] = (char)random_next(seed);
        return;
    }
    char *target = memchr(source->items + to, source->items[from], source->count - to);
    to = target ? (size_t)(target - source->items) : to;
    size_t length = 1 + random_next(seed) % 12;
    memmove(source->items + to, source->items + from, MIN(length, source->count - MAX(to, from)));
}

static void damaged_templates_render_or_fail_cleanly(void **state)
{
    const char *folder = getenv("SLUICE_TEST_DATA"), *rounds_text = getenv("SLUICE_FUZZ_ROUNDS");
    if (!folder)
        skip();
    long rounds = rounds_text ? strtol(rounds_text, NULL, 10) : 40;
    char pattern[4096];
    snprintf(pattern, sizeof pattern, "%s/chat-templates/*.jinja", folder);
    glob_t paths;
    assert_int_equal(glob(pattern, 0, NULL, &paths), 0);

    size_t rendered = 0, total = paths.gl_pathc * (size_t)rounds;
    for (uint64_t i = 0, seed = 1; i < total; i++) {
        sl_error error;
        struct string source = {0};
        assert_ok(file_read(paths.gl_pathv[i % paths.gl_pathc], MIB, &source, &error), &error);
        for (uint64_t count = 1 + random_next(&seed) % 3; count; count--)
            mutate(&source, &seed);
        struct jinja_output out;
        struct jinja_input job = {
            .source = source.items, .length = source.count, .variables = *state, .step_limit = MIB};
        bool ok = jinja_render(&job, &out, &error);
        if (!ok)
            assert_failed(ok, &error, SL_ERROR_TEMPLATE, "template line ");
        rendered += ok;
        jinja_output_free(&out);
        free(source.items);
    }
    globfree(&paths);
    assert_in_range(rendered, total / 10, total - total / 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(marks_follow_text),
        cmocka_unit_test(marks_survive_any_alignment),
        cmocka_unit_test(runaway_templates_are_stopped),
        cmocka_unit_test(deep_syntax_is_stopped),
        cmocka_unit_test(a_template_may_have_a_mebibyte),
        cmocka_unit_test(a_small_stack_is_enough),
        cmocka_unit_test(growing_a_string_takes_linear_time_and_memory),
        cmocka_unit_test(values_in_use_outlive_collections),
        cmocka_unit_test(damaged_templates_render_or_fail_cleanly),
    };
    return cmocka_run_group_tests(tests, load_variables, free_variables);
}
