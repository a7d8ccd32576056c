#include "chat/template/past_calls.h"

#include "base/arith.h"
#include "base/json/write.h"

#include <string.h>

static void write_words(struct json_writer *text, const char *words)
{
    json_raw(text, words, strlen(words));
}

static void write_json(struct json_writer *text, const struct call *call, json_object *arguments)
{
    json_print(text, "{'name': %.*s, 'arguments': ", JSON_TEXT(call->name));
    json_write_value(text, arguments);
    write_words(text, "}");
}

static void write_lines(struct json_writer *text, const struct call *call, json_object *arguments)
{
    json_raw(text, call->name.items, call->name.count);
    write_words(text, "\n");
    json_write_value(text, arguments);
}

static void write_python(struct json_writer *text, const struct call *call, json_object *arguments)
{
    const char *separator = "";
    json_raw(text, call->name.items, call->name.count);
    write_words(text, "(");
    json_object_object_foreach(arguments, key, member)
    {
        write_words(text, separator);
        write_words(text, key);
        write_words(text, "=");
        json_write_value(text, member);
        separator = ", ";
    }
    write_words(text, ")");
}

/* The first is also for any syntax that is not listed. */
static const struct form {
    const char *syntax;
    const char *after_text, *open, *between, *close;
    void (*write)(struct json_writer *text, const struct call *call, json_object *arguments);
} forms[] = {
    {"hermes", "\n", "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", write_json},
    {"granite", "", "<|tool_call|>[", ", ", "]", write_json},
    {"glm4", "<|assistant|>", "", "<|assistant|>", "", write_lines},
    {"lfm2", "", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>", write_python},
};

static const struct form *form_of(const struct tool_format *format)
{
    for (size_t i = 0; i < COUNT_OF(forms); i++)
        if (strcmp(forms[i].syntax, format->name) == 0)
            return &forms[i];
    return forms;
}

bool past_calls_write(const struct tool_format *format, const struct call *calls, size_t count,
                      struct message *message, sl_error *error)
{
    const struct form *form = form_of(format);
    struct json_writer writer = {.text = message->text};
    write_words(&writer, writer.text.count ? form->after_text : "");
    for (size_t i = 0; i < count && !writer.failed; i++) {
        write_words(&writer, i ? form->between : form->open);
        size_t start = writer.text.count;
        json_object *arguments = call_arguments(&calls[i]);
        if (arguments)
            form->write(&writer, &calls[i], arguments);
        struct text_range written = {start, writer.text.count};
        writer.failed |= !arguments || !ARRAY_PUSH(&message->literal_text, written, error);
        json_object_put(arguments);
    }
    write_words(&writer, form->close);
    message->text = writer.text;
    return !writer.failed || FAIL_MEMORY(error);
}
