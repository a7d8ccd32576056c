#include "chat/tool_format.h"

#include "base/arith.h"

#include <string.h>

static const struct thinking_marks think_lines = {"<think>", "</think>", "<think>\n", "\n</think>\n\n"};
static const struct thinking_marks think_tight = {"<think>", "</think>", "<think>", "</think>"};

#define THINKING(...) (&(const struct thinking_marks){__VA_ARGS__})
#define TIGHT(open, close) THINKING(open, close, open, close)
#define MESSAGE(header, end) THINKING(header, end, header, end "<|start|>assistant")

const struct tags tags_xml = {"<function=", "</function>", "<parameter", .value_close = "</parameter>",
                              .framed = true};
const struct tags tags_glm = {.key_open = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"};
static const struct tags tags_seed = {"<function=", "</function>", "<parameter",
                                      .value_close = "</parameter>"};
static const struct tags tags_atem = {"<atem:invoke", "</atem:invoke>", "<atem:parameter",
                                      .value_close = "</atem:parameter>"};

#define OPENERS(...) .openers = {"<tool_call>", __VA_ARGS__}
#define CLOSERS(...) .closers = {"</tool_call>", __VA_ARGS__}
#define MARKUP(own) .markup = "<think></think><tool_call></tool_call>" own
#define JSON_CALL(start) .before_name = start "{\"name\": \"", .after_name = "\", \"arguments\":"

#define DEEPSEEK_CALLS "<｜tool▁calls▁begin｜>"
#define DEEPSEEK_CALL "<｜tool▁call▁begin｜>"
#define DEEPSEEK_SEPARATOR "<｜tool▁sep｜>"
/* The distilled models have no tokens for these marks, and misspell the first. */
#define DEEPSEEK                                                                                             \
    OPENERS(DEEPSEEK_CALLS, DEEPSEEK_CALL, "<｜tool_calls_begin｜>", "<｜tool calls begin｜>"),              \
        CLOSERS("<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"),                                              \
        MARKUP(DEEPSEEK_CALLS DEEPSEEK_CALL DEEPSEEK_SEPARATOR "<｜tool▁call▁end｜><｜tool▁calls▁end｜>")

#define MISTRAL                                                                                              \
    TIGHT("[THINK]", "[/THINK]"), OPENERS("[TOOL_CALLS]"), CLOSERS(),                                        \
        MARKUP("[THINK][/THINK][TOOL_CALLS][CALL_ID][ARGS]"), .id_length = 9

#define HUNYUAN                                                                                              \
    &think_lines, "<answer>", "</answer>", OPENERS("<tool_calls>"), CLOSERS("</tool_calls>"),                \
        MARKUP("<answer></answer><tool_calls></tool_calls><tool_sep>")

/* InternLM and some of Mistral's models have calls of their own, and templates that show no sign of them. */
const struct tool_format tool_format_hermes = {
    "hermes",
    {"<tool_call>"},
    &think_lines,
    OPENERS("<|action_start|>", "<|plugin|>", "[TOOL_CALLS]"),
    CLOSERS("<|action_end|>"),
    JSON_CALL("<tool_call>\n"),
    MARKUP("<|action_start|><|plugin|><|action_end|>[TOOL_CALLS][CALL_ID][ARGS]"),
};

/* The first whose signs are found counts. */
static const struct tool_format others[] = {
    {"harmony",
     {"<|channel|>"},
     MESSAGE("<|channel|>analysis<|message|>", "<|end|>"),
     .header_close = "<|message|>",
     .answer_header = "<|channel|>final<|message|>",
     .before_name = "<|channel|>commentary to=functions.",
     .after_name = " <|constrain|>json<|message|>",
     .markup = "<|start|><|channel|><|constrain|><|message|><|end|>"},
    {"muse",
     {"<atem:invoke"},
     MESSAGE(" to=self<|message|>", "<|eom|>"),
     .openers = {"<atem:function_calls>"},
     .closers = {"</atem:function_calls>"},
     .tags = &tags_atem,
     .header_close = "<|message|>",
     .answer_header = " to=user<|message|>",
     .before_name = " to=",
     .after_name = "<|message|><atem:function_calls>\n",
     .before_choice = "<|message|><atem:function_calls>\n<atem:invoke name=\"",
     .markup = "<|start|><|message|><|eom|><atem:function_calls></atem:function_calls><atem:invoke></"
               "atem:invoke><atem:parameter></atem:parameter>"},
    {"gemma4",
     {"<|tool_call>"},
     THINKING("<|channel>thought", "<channel|>", "<|channel>thought\n", "\n<channel|>"),
     .strays = {"<|channel>", "<channel|>"},
     OPENERS("<|tool_call>"),
     CLOSERS("<tool_call|>"),
     .before_name = "<|tool_call>call:",
     .after_name = "{",
     MARKUP("<|channel><channel|><|tool_call><tool_call|><|\"|>"),
     .enders = "<|tool_response>"},
    {"gemma3",
     {"<start_of_turn>"},
     &think_lines,
     OPENERS("```tool_call", "```tool_code"),
     CLOSERS("```"),
     JSON_CALL("<tool_call>\n"),
     MARKUP()},
    {"seed",
     {"<seed:think>"},
     THINKING("<seed:think>", "</seed:think>", "<seed:think>", "</seed:think>\n"),
     OPENERS("<seed:tool_call>"),
     CLOSERS("</seed:tool_call>"),
     .tags = &tags_seed,
     .before_name = "<seed:tool_call>\n<function=",
     .after_name = ">\n",
     MARKUP("<seed:think></seed:think><seed:tool_call></seed:tool_call>")},
    {"xml",
     {"<function="},
     &think_lines,
     OPENERS(),
     CLOSERS(),
     .tags = &tags_xml,
     .before_name = "<tool_call>\n<function=",
     .after_name = ">\n",
     MARKUP()},
    {"glm",
     {"<arg_key>"},
     &think_tight,
     OPENERS(),
     CLOSERS(),
     .before_name = "<tool_call>",
     .after_name = "\n",
     MARKUP("<arg_key></arg_key><arg_value></arg_value>"),
     .enders = "<|observation|>"},
    {"glm4",
     {"[gMASK]"},
     &think_lines,
     OPENERS("<|assistant|>"),
     CLOSERS(),
     .unmarked_calls = true,
     .before_name = "",
     .after_name = "\n{",
     .before_choice = "<tool_call>\n{\"name\": \"",
     MARKUP("<|assistant|>"),
     .enders = "<|observation|>"},
    {"kimi",
     {"<|tool_call_begin|>"},
     &think_tight,
     OPENERS("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
     CLOSERS("<|tool_call_end|>", "<|tool_calls_section_end|>"),
     .before_name = "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
     .after_name = ":",
     MARKUP("<|tool_calls_section_begin|><|tool_call_begin|><|tool_call_argument_begin|><|tool_call_end|><|"
            "tool_calls_section_end|>"),
     .numbers_ids = true},
    {"deepseek-v3",
     {DEEPSEEK_SEPARATOR, "```json"},
     &think_lines,
     DEEPSEEK,
     .before_name = DEEPSEEK_CALLS DEEPSEEK_CALL "function" DEEPSEEK_SEPARATOR,
     .after_name = "\n```json\n"},
    {"deepseek-v3.1",
     {DEEPSEEK_SEPARATOR},
     &think_tight,
     DEEPSEEK,
     .before_name = DEEPSEEK_CALLS DEEPSEEK_CALL,
     .after_name = DEEPSEEK_SEPARATOR},
    {"lfm2",
     {"List of tools: "},
     &think_tight,
     OPENERS("<|tool_call_start|>"),
     CLOSERS("<|tool_call_end|>"),
     .unmarked_calls = true,
     .before_name = "<|tool_call_start|>[",
     .after_name = "(",
     MARKUP("<|tool_call_start|><|tool_call_end|>")},
    {"mistral", {"[ARGS]"}, MISTRAL, .before_name = "[TOOL_CALLS]", .after_name = "[ARGS]"},
    {"mistral", {"[TOOL_CALLS]"}, MISTRAL, JSON_CALL("[TOOL_CALLS][")},
    {"nemotron",
     {"<TOOLCALL>"},
     &think_lines,
     OPENERS("<TOOLCALL>"),
     CLOSERS("</TOOLCALL>"),
     JSON_CALL("<TOOLCALL>["),
     MARKUP("<TOOLCALL></TOOLCALL>")},
    {"apertus",
     {"<|tools_prefix|>"},
     TIGHT("<|inner_prefix|>", "<|inner_suffix|>"),
     OPENERS("<|tools_prefix|>"),
     CLOSERS("<|tools_suffix|>"),
     .before_name = "<|tools_prefix|>[{\"",
     .after_name = "\":",
     MARKUP("<|inner_prefix|><|inner_suffix|><|tools_prefix|>"),
     .enders = "<|tools_suffix|>"},
    {"hunyuan",
     {"<｜hy_Assistant｜>"},
     HUNYUAN,
     .before_name = "<tool_calls><tool_call>",
     .after_name = "\n```json\n"},
    {"hunyuan", {"<|extra_0|>"}, HUNYUAN, JSON_CALL("<tool_calls>[")},
    {"ernie",
     {"<global_setting>"},
     &think_lines,
     "<response>",
     "</response>",
     OPENERS(),
     CLOSERS(),
     JSON_CALL("<tool_call>\n"),
     MARKUP("<response></response>")},
    {"phi4",
     {"<|/tool|>"},
     &think_lines,
     OPENERS("<|tool_call|>", "functools["),
     CLOSERS("<|/tool_call|>"),
     .unmarked_calls = true,
     JSON_CALL("<|tool_call|>["),
     MARKUP("<|tool_call|><|/tool_call|>")},
    {"granite",
     {"<|tool_call|>"},
     &think_tight,
     "<response>",
     "</response>",
     OPENERS("<|tool_call|>"),
     CLOSERS(),
     .unmarked_calls = true,
     JSON_CALL("<|tool_call|>["),
     MARKUP("<response></response><|tool_call|>")},
    {"llama3",
     {"ipython"},
     &think_lines,
     OPENERS("<|python_tag|>"),
     CLOSERS(),
     .tags = &tags_xml,
     .unmarked_calls = true,
     .before_name = "{\"name\": \"",
     .after_name = "\", \"parameters\":",
     MARKUP("<|python_tag|>")},
};

const struct tool_format *tool_format_at(size_t index)
{
    return index < COUNT_OF(others) ? &others[index] : index == COUNT_OF(others) ? &tool_format_hermes : NULL;
}

const struct tool_format *tool_format_find(const char *source)
{
    const struct tool_format *format;
    for (size_t i = 0; (format = tool_format_at(i)); i++)
        if (strstr(source, format->signs[0]) && (!format->signs[1] || strstr(source, format->signs[1])))
            break;
    return format;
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
