#include "chat/syntax.h"

#include "base/arith.h"
#include "chat/tagged.h"

#include <stdlib.h>
#include <string.h>

static void read_name(struct scanner *s)
{
    struct json_span name = scan_word(s, " \t\r\n\"'<>(){}[],");
    if (!s->state)
        s->name = name;
}

static void skip_value(struct scanner *s)
{
    struct json_writer *out = s->out;
    s->out = NULL;
    scan_value(s);
    s->out = out;
}

/* Some models write the arguments as a string of JSON, as the APIs do. */
static void read_quoted_arguments(struct scanner *s)
{
    struct json_writer quoted = {0}, object = {0};
    struct string text = {0};
    const char *start = s->at;
    skip_value(s);
    if (!s->state && scan_text((struct json_span){start, s->at}, &quoted) &&
        json_scan_string(string_span(&quoted.text), &text, &(sl_error){0}) &&
        scan_text(string_span(&text), &object) && *object.text.items == '{')
        scan_emit(s, object.text.items);
    else
        scan_fail(s);
    free(object.text.items);
    free(text.items);
    free(quoted.text.items);
}

static void read_arguments(struct scanner *s)
{
    scan_space(s);
    if (scan_accept(s, "{"))
        scan_members(s, ":", "}");
    else if (scan_accept(s, "null"))
        scan_emit(s, "{}");
    else if (scan_sees(s, "\""))
        read_quoted_arguments(s);
    else
        scan_fail(s);
}

static void expect_quote(struct scanner *s)
{
    if (!scan_accept(s, "'"))
        scan_expect(s, "\"");
}

/* {"name": ..., "arguments": ...} in any order. Models often forget the last brace. */
static void read_json(struct scanner *s)
{
    bool has_arguments = false;
    scan_expect(s, "{");
    do {
        scan_space(s);
        expect_quote(s);
        struct json_span key = scan_word(s, "\"'");
        expect_quote(s);
        scan_space(s);
        scan_expect(s, ":");
        scan_space(s);
        if (span_is(key, "name") && !s->name.start) {
            expect_quote(s);
            read_name(s);
            expect_quote(s);
        } else if ((span_is(key, "arguments") || span_is(key, "parameters")) && !has_arguments) {
            read_arguments(s);
            has_arguments = true;
        } else {
            skip_value(s);
        }
        scan_space(s);
    } while (scan_accept(s, ","));
    if (!s->name.start || !(scan_accept(s, "}") || (has_arguments && (scan_sees(s, "<") || scan_ended(s)))))
        scan_fail(s);
    scan_emit(s, has_arguments ? "" : "{}");
}

/* Nothing but the name tells a call from an answer in JSON. */
static void read_llama(struct scanner *s)
{
    read_json(s);
    char *name = s->name.start ? strndup(s->name.start, span_length(s->name)) : NULL;
    if (name && !tools_find(s->tools, name))
        *s = (struct scanner){s->name.end, s->end, .state = SCAN_BAD};
    free(name);
}

static void read_mistral(struct scanner *s)
{
    if (scan_sees(s, "{")) {
        read_json(s);
        return;
    }
    read_name(s);
    if (scan_accept(s, "[CALL_ID]"))
        scan_word(s, "[");
    scan_expect(s, "[ARGS]");
    read_arguments(s);
}

static void read_xml(struct scanner *s)
{
    static const struct tags tags = {"<parameter=", ">", NULL, "</parameter>", "</function>", true};
    if (scan_sees(s, "{")) {
        read_json(s);
        return;
    }
    scan_expect(s, "<function=");
    read_name(s);
    scan_expect(s, ">");
    scan_tagged(s, &tags);
}

static void read_glm(struct scanner *s)
{
    static const struct tags tags = {"<arg_key>",    "</arg_key>",   "<arg_value>",
                                     "</arg_value>", "</tool_call>", false};
    read_name(s);
    scan_tagged(s, &tags);
}

static void read_python(struct scanner *s)
{
    if (scan_sees(s, "{")) {
        read_json(s);
        return;
    }
    s->python = true;
    read_name(s);
    scan_expect(s, "(");
    scan_members(s, "=", ")");
}

static void read_gemma(struct scanner *s)
{
    scan_expect(s, "call:");
    read_name(s);
    read_arguments(s);
}

static void read_harmony(struct scanner *s)
{
    scan_past(s, "to=");
    scan_accept(s, "functions.");
    read_name(s);
    scan_past(s, "<|message|>");
    read_arguments(s);
}

json_object *call_arguments(const struct call *call)
{
    const struct string *text = &call->arguments;
    if (!text->count)
        return json_object_new_object();
    sl_error cause;
    json_object *object = json_parse_object(text->items, text->count, "", &cause);
    if (object || cause.status == SL_ERROR_MEMORY)
        return object;
    object = json_object_new_object();
    if (object &&
        json_add(object, "arguments", json_object_new_string_len(text->items, (int)text->count), &cause))
        return object;
    json_object_put(object);
    return NULL;
}

static void write_words(struct json_writer *text, const char *words)
{
    json_raw(text, words, strlen(words));
}

static void write_json_call(struct json_writer *text, const struct call *call)
{
    json_object *arguments = call_arguments(call);
    text->failed |= !arguments;
    json_print(text, "{'name': %.*s, 'arguments': ", JSON_TEXT(call->name));
    json_write_value(text, arguments);
    write_words(text, "}");
    json_object_put(arguments);
}

static void write_hermes(struct json_writer *text, const struct call *calls, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        write_words(text, text->text.count ? "\n<tool_call>\n" : "<tool_call>\n");
        write_json_call(text, &calls[i]);
        write_words(text, "\n</tool_call>");
    }
}

static void write_granite(struct json_writer *text, const struct call *calls, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        write_words(text, i ? ", " : "<|tool_call|>[");
        write_json_call(text, &calls[i]);
    }
    write_words(text, "]");
}

static void write_python(struct json_writer *text, const struct call *calls, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        write_words(text, i ? ", " : "<|tool_call_start|>[");
        json_raw(text, calls[i].name.items, calls[i].name.count);
        json_object *arguments = call_arguments(&calls[i]);
        text->failed |= !arguments;
        const char *separator = "";
        write_words(text, "(");
        for (struct lh_entry *entry = arguments ? json_object_get_object(arguments)->head : NULL; entry;
             entry = entry->next) {
            write_words(text, separator);
            write_words(text, lh_entry_k(entry));
            write_words(text, "=");
            json_write_value(text, lh_entry_v(entry));
            separator = ", ";
        }
        write_words(text, ")");
        json_object_put(arguments);
    }
    write_words(text, "]<|tool_call_end|>");
}

#define THINK .think_open = "<think>", .think_close = "</think>"
#define TOOL_CALL .open = "<tool_call>", .close = "</tool_call>"
#define USUAL_MARKUP "<think></think><tool_call></tool_call>"
#define MISTRAL                                                                                              \
    .think_open = "[THINK]", .think_close = "[/THINK]", .open = "[TOOL_CALLS]", .read = read_mistral,        \
    .markup = "[THINK][/THINK][TOOL_CALLS][CALL_ID][ARGS]", .id_length = 9

const struct syntax syntax_hermes = {"hermes",
                                     "<tool_call>",
                                     THINK,
                                     TOOL_CALL,
                                     .read = read_json,
                                     .write = write_hermes,
                                     .before_name = "<tool_call>\n{\"name\": \"",
                                     .after_name = "\", \"arguments\":",
                                     .markup = USUAL_MARKUP};

/* The first whose sign is found counts. */
static const struct syntax others[] = {
    {"harmony", "<|channel|>", .think_close = "<|end|>", .close = "<|end|>", .header_close = "<|message|>",
     .read = read_harmony, .before_name = "<|channel|>commentary to=functions.",
     .after_name = " <|constrain|>json<|message|>",
     .markup = "<|start|><|channel|><|constrain|><|message|><|end|>"},
    {"gemma4", "<|tool_call>", .think_open = "<|channel>thought", .think_close = "<channel|>",
     .open = "<|tool_call>", .close = "<tool_call|>", .read = read_gemma,
     .before_name = "<|tool_call>call:", .after_name = "{",
     .markup = "<|channel><channel|><|tool_call><tool_call|><|\"|>", .enders = "<|tool_response>"},
    {"xml", "<function=", THINK, TOOL_CALL, .bare = "<function=", .read = read_xml,
     .before_name = "<tool_call>\n<function=", .after_name = ">\n", .markup = USUAL_MARKUP},
    {"glm", "<arg_key>", THINK, .open = "<tool_call>", .read = read_glm, .before_name = "<tool_call>",
     .after_name = "\n", .markup = USUAL_MARKUP "<arg_key></arg_key><arg_value></arg_value>",
     .enders = "<|observation|>"},
    {"lfm2", "List of tools: ", THINK, .open = "<|tool_call_start|>", .close = "<|tool_call_end|>",
     .read = read_python, .write = write_python, .before_name = "<|tool_call_start|>[", .after_name = "(",
     .markup = "<think></think><|tool_call_start|><|tool_call_end|>"},
    {"mistral", "[ARGS]", MISTRAL, .before_name = "[TOOL_CALLS]", .after_name = "[ARGS]"},
    {"mistral", "[TOOL_CALLS]", MISTRAL, .before_name = "[TOOL_CALLS][{\"name\": \"",
     .after_name = "\", \"arguments\":"},
    {"granite", "<|tool_call|>", THINK, .open = "<|tool_call|>", .read = read_json, .write = write_granite,
     .before_name = "<|tool_call|>[{\"name\": \"",
     .after_name = "\", \"arguments\":", .markup = "<think></think><|tool_call|>"},
    {"llama3", "ipython", THINK, .open = "<|python_tag|>", .bare_reply = "{", .read = read_llama,
     .before_name = "{\"name\": \"",
     .after_name = "\", \"parameters\":", .markup = "<think></think><|python_tag|>"},
};

const struct syntax *syntax_find(const char *source)
{
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (strstr(source, others[i].sign))
            return &others[i];
    return strstr(source, syntax_hermes.sign) ? &syntax_hermes : NULL;
}
