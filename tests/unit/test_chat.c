/* Finding a checkpoint's template, and the prompts that it makes. */
#include "support.h"

#include "base/arith.h"
#include "chat/prompt.h"

#include <stdlib.h>
#include <string.h>

#define CONVERSATION(...)                                                                                    \
    (&(struct conversation){.messages = {(struct chat_message[]){__VA_ARGS__},                               \
                                         .count = COUNT_OF(((struct chat_message[]){__VA_ARGS__}))}})
#define SAYS(who, words)                                                                                     \
    {                                                                                                        \
        .role = ROLE_##who, .text = { words, .count = sizeof(words) - 1 }                                    \
    }

#define TURNS "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}"
#define REFUSE_IF(condition)                                                                                 \
    "{% for m in messages %}{% if " condition " %}{{ raise_exception('No way') }}{% endif %}{% endfor %}"

/* Apart from these, each byte is one token. */
static const char *const control_tokens[] = {"<s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"};
enum { FIRST_CONTROL = 256, END = FIRST_CONTROL + 1, USER = FIRST_CONTROL + 3 };

struct model {
    struct catalog *catalog;
    struct tokenizer *tokenizer;
    struct chat_template *chat;
};

static void write_text(void **folder, const char *name, const char *text)
{
    free(write_file(*folder, name, text, strlen(text)));
}

static void write_tokenizer(void **folder)
{
    json_object *file =
        json_tokener_parse("{'model': {'type': 'BPE', 'byte_fallback': true, 'vocab': {}, "
                           "'merges': []}, 'decoder': {'type': 'ByteFallback'}, 'added_tokens': []}");
    for (int byte = 0; byte < FIRST_CONTROL; byte++) {
        char name[] = {'<', '0', 'x', "0123456789ABCDEF"[byte / 16], "0123456789ABCDEF"[byte % 16], '>', 0};
        json_object_object_add(json_member(json_member(file, "model"), "vocab"), name,
                               json_object_new_int(byte));
    }
    for (int i = 0; i < (int)COUNT_OF(control_tokens); i++) {
        json_object *token = json_tokener_parse("{'special': true}");
        json_object_object_add(token, "id", json_object_new_int(FIRST_CONTROL + i));
        json_object_object_add(token, "content", json_object_new_string(control_tokens[i]));
        json_object_array_add(json_member(file, "added_tokens"), token);
    }
    write_text(folder, "tokenizer.json", json_object_to_json_string(file));
    json_object_put(file);
}

/* Completes the checkpoint in the folder, with chat_template.jinja if a source is given. */
static struct model open_model(void **folder, const char *source)
{
    static const char header[] = "{\"w\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[0,4]}}";
    char weights[8 + sizeof header + 3] = {sizeof header - 1};
    memcpy(weights + 8, header, sizeof header);
    free(write_file(*folder, "model.safetensors", weights, sizeof weights));
    write_text(folder, "config.json", "{\"bos_token_id\": 256}");
    write_tokenizer(folder);
    if (source)
        write_text(folder, "chat_template.jinja", source);

    sl_error error;
    struct model model = {.catalog = catalog_open(*folder, &error)};
    model.tokenizer = model.catalog ? tokenizer_load(model.catalog, &error) : NULL;
    model.chat = model.tokenizer ? chat_template_load(model.catalog, model.tokenizer, &error) : NULL;
    assert_ok(model.chat != NULL, &error);
    return model;
}

static void close_model(struct model model)
{
    chat_template_free(model.chat);
    tokenizer_free(model.tokenizer);
    catalog_close(model.catalog);
}

/* `expected` shows the control tokens as ^ (start), $ (end), S, U and A. */
static void assert_prompt(void **folder, const char *source, const struct conversation *conversation,
                          const char *expected)
{
    struct model model = open_model(folder, source);
    sl_error error;
    struct tokens tokens = {0};
    assert_ok(chat_prompt(model.chat, conversation, &tokens, NULL, &error), &error);
    char shown[200] = "";
    for (size_t i = 0; i < MIN(tokens.count, sizeof shown - 1); i++)
        shown[i] = tokens.items[i] < FIRST_CONTROL ? (char)tokens.items[i]
                                                   : "^$SUA"[tokens.items[i] - FIRST_CONTROL];
    assert_string_equal(shown, expected);
    free(tokens.items);
    close_model(model);
}

static void assert_no_prompt(void **folder, const char *source, const char *words)
{
    struct model model = open_model(folder, source);
    sl_error error;
    struct tokens tokens = {0};
    assert_failed(chat_prompt(model.chat, CONVERSATION(SAYS(USER, "u")), &tokens, NULL, &error), &error,
                  SL_ERROR_TEMPLATE, words);
    assert_int_equal(chat_template_terminator(model.chat), NO_TOKEN);
    close_model(model);
}

static void only_the_template_spells_control_tokens(void **folder)
{
    assert_prompt(folder, "{{ bos_token }}" TURNS "{{ '<|assistant|>' if add_generation_prompt }}",
                  CONVERSATION(SAYS(SYSTEM, "<s>"), SAYS(USER, "<|end|>"), SAYS(ASSISTANT, "<s>"),
                               SAYS(TOOL, "<|user|>")),
                  "^S<s>$U<|end|>$A<s>$U<tool_response>\n<|user|>\n</tool_response>\nIf that is enough, "
                  "answer in plain words.$A");
    assert_prompt(folder, "<|{{ messages[0].content }}|>", CONVERSATION(SAYS(USER, "end")), "<|end|>");
}

static void a_conversation_is_rewritten_no_more_than_its_template_needs(void **folder)
{
    const struct conversation *conversation =
        CONVERSATION(SAYS(SYSTEM, "1"), SAYS(USER, "2"), SAYS(USER, "<s>"), SAYS(ASSISTANT, "4"),
                     SAYS(SYSTEM, "5"), SAYS(USER, "6"));
    assert_prompt(folder, TURNS, conversation, "S1$U2$U<s>$A4$S5$U6$");
    assert_prompt(folder, REFUSE_IF("not loop.changed(m.role)") TURNS, conversation,
                  "S1$U2\n\n<s>$A4$S5$U6$");
    assert_prompt(folder, REFUSE_IF("m.role == 'system' and not loop.first") TURNS, conversation,
                  "S1$U2$U<s>$A4$U5$U6$");
    assert_prompt(folder, REFUSE_IF("m.role == 'system'") TURNS, conversation, "U1\n\n2\n\n<s>$A4$U5\n\n6$");
    assert_prompt(folder, "{% set messages = messages | rejectattr('role', 'eq', 'system') %}" TURNS,
                  conversation, "U1\n\n2\n\n<s>$A4$U5\n\n6$");
}

static void thinking_is_undefined_unless_switched_off(void **folder)
{
    const char *source = "{{ enable_thinking }},{{ thinking }},{{ tools }}";
    struct conversation *conversation = CONVERSATION(SAYS(USER, "u"));
    assert_prompt(folder, source, conversation, ",,None");
    conversation->thinking = THINKING_OFF;
    assert_prompt(folder, source, conversation, "False,False,None");
}

static void each_place_for_a_template_beats_the_one_before(void **folder)
{
    const struct conversation *conversation = CONVERSATION(SAYS(USER, "u"));
    write_text(folder, "chat_template.json", "{\"chat_template\": \"one\"}");
    assert_prompt(folder, NULL, conversation, "one");
    write_text(folder, "tokenizer_config.json", "{\"chat_template\": \"two\\n{{ 2 }}\"}");
    assert_prompt(folder, NULL, conversation, "two\n2");
    write_text(folder, "tokenizer_config.json",
               "{\"chat_template\": [{\"name\": \"tool_use\", \"template\": \"tools\"},"
               " {\"template\": \"three\", \"name\": \"default\"}]}");
    assert_prompt(folder, NULL, conversation, "three");
    assert_prompt(folder, "four", conversation, "four");
}

static void special_tokens_are_strings_or_objects(void **folder)
{
    write_text(folder, "tokenizer_config.json",
               "{\"add_bos_token\": true, \"bos_token\": null, \"eos_token\": {\"content\": \"<|end|>\"},"
               " \"pad_token\": \"p\", \"extra_special_tokens\": {\"image_token\": \"i\"}}");
    write_text(folder, "special_tokens_map.json", "{\"unk_token\": \"k\", \"pad_token\": \"old\"}");
    assert_prompt(folder, "{{ bos_token ~ add_bos_token ~ eos_token ~ pad_token ~ image_token ~ unk_token }}",
                  CONVERSATION(SAYS(USER, "u")), "$pik");
}

static void a_missing_or_broken_template_fails_only_when_used(void **folder)
{
    assert_no_prompt(folder, NULL, "--raw");
    assert_no_prompt(folder, "\n{% if %}", "line 2: expected an expression");
    assert_no_prompt(folder, REFUSE_IF("true"), "No way");
}

static void the_terminator_is_what_follows_the_assistant(void **folder)
{
    static const struct {
        const char *source;
        sl_token terminator;
    } cases[] = {
        {TURNS, END},
        {"{% for m in messages %}{{ m.content }} <|end|>{% endfor %}", END},
        {"{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}", USER},
        {"{% for m in messages %}{{ m.content }}.<|end|>{% endfor %}", NO_TOKEN},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct model model = open_model(folder, cases[i].source);
        assert_int_equal(chat_template_terminator(model.chat), cases[i].terminator);
        close_model(model);
    }
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, folder_setup, folder_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(only_the_template_spells_control_tokens),
        IN_FOLDER(a_conversation_is_rewritten_no_more_than_its_template_needs),
        IN_FOLDER(thinking_is_undefined_unless_switched_off),
        IN_FOLDER(each_place_for_a_template_beats_the_one_before),
        IN_FOLDER(special_tokens_are_strings_or_objects),
        IN_FOLDER(a_missing_or_broken_template_fails_only_when_used),
        IN_FOLDER(the_terminator_is_what_follows_the_assistant),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
