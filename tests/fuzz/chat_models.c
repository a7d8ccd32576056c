/* Models with no weights, whose chat templates differ in their capabilities. */
#include "fuzz.h"

#include "base/array.h"

#include <stdlib.h>
#include <string.h>

#define TOOLS "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
#define TURNS(turn) "{% for m in messages %}<s>{{ m.role }}" turn "</s>{% endfor %}<s>assistant\n"
#define CALLS(list)                                                                                          \
    "{% for c in " list " %}{{ c.id, c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
#define REFUSE_IF(condition) "{% if " condition " %}{{ raise_exception('No') }}{% endif %}"

static const char *const templates[CHAT_MODELS] = {
    TOOLS "<tool_call>{{ reasoning_effort }}" TURNS("{{ m.reasoning_content }}{{ m.content | trim }}" CALLS(
        "m.tool_calls")) "{{ '<think>\n' if enable_thinking }}",
    TURNS(REFUSE_IF("(m.role == 'user') != loop.index is odd") "{{ m.content }}"),
    TOOLS "<|channel|>" TURNS(
        REFUSE_IF("m.content and m.thinking") "{{ m.content }}" CALLS("(m.tool_calls or [])[:1]")),
    "List of tools: " TOOLS TURNS("{{ m.content if m.role != 'system' }}"),
    TOOLS "[TOOL_CALLS]" TURNS(
        CALLS("m.tool_calls") "{{ m.content if not m.tool_calls }}") "{{ messages | selectattr('tool_calls') "
                                                                     "| join(attribute='content') }}",
};

static const char tokenizer[] = "{\"model\": {\"vocab\": {\"?\": 0, \"a\": 1, \"t\": 2, \"at\": 3}, "
                                "\"merges\": [\"a t\"], \"unk_token\": \"?\", "
                                "\"fuse_unk\": true}, \"added_tokens\": [{\"id\": 4, \"content\": \"<s>\", "
                                "\"special\": true}, {\"id\": 5, "
                                "\"content\": \"</s>\", \"special\": true}]}";

const sl_model *chat_model(size_t index)
{
    static sl_model *models[CHAT_MODELS];
    if (models[index])
        return models[index];
    sl_error error;
    char *files =
        string_format(&error, "tokenizer.json\n%s\fchat_template.jinja\n%s", tokenizer, templates[index]);
    REQUIRE(files);
    models[index] = sl_model_open(unpack((struct text_span){files, files + strlen(files)}), NULL, &error);
    REQUIRE(models[index]);
    free(files);
    return models[index];
}
