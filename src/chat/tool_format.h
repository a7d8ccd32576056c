/* The marks that models put around their reasoning and their tool calls. docs/tool-calls.md has examples. */
#pragma once

#include "chat/conversation.h"
#include "chat/reply/partial_json.h"

struct thinking_marks {
    const char *open, *close;
    const char *before, *after; /* the same as a template writes them around a thought */
};

/* The tags of a call whose values are bare text. */
struct tags {
    const char *call_open, *call_close; /* NULL if the call starts with its name and ends with a closer */
    const char *key_open;
    const char *key_close, *value_open; /* NULL if the key is an attribute of the value's tag */
    const char *value_close;
    bool framed; /* a value has a newline of the format's own on each side */
};

enum { FORMAT_LIST = 6 }; /* the room in each list below, which ends with NULL */

struct tool_format {
    const char *name;
    const char *signs[2]; /* its templates contain both, or the first if there is no second */
    const struct thinking_marks *thinking;
    const char *answer_open, *answer_close; /* around an answer that follows reasoning; or NULL */
    /* Marks that are dropped from an answer. If there are any, reasoning may also start within one. */
    const char *strays[FORMAT_LIST];

    /* A run of openers starts a call or a list of them, and a run of closers ends it. */
    const char *openers[FORMAT_LIST], *closers[FORMAT_LIST];
    const struct tags *tags; /* if set, its `call_open` needs no opener before it */
    bool unmarked_calls;     /* a reply that starts with a call needs no opener */

    /* If set, a reply is a series of messages, each after a header that ends with this and that names the
     * tool, if it is for one. `thinking` has the header of reasoning, and the end of every message. */
    const char *header_close;
    const char *answer_header;

    /* The words before and after a tool's name that make the model call it. Where those would let it do
     * something else, `before_choice` makes it call a tool of its choice. */
    const char *before_name, *after_name, *before_choice;

    const char *markup, *enders; /* see struct generation */
    size_t id_length;            /* that the template insists on, in letters and digits; or 0 */
    bool numbers_ids;            /* the history names its calls functions.NAME:INDEX */
};

/* Also for templates of no known syntax. Every syntax without headers reads its marks too. */
extern const struct tool_format tool_format_hermes;

/* Those of Qwen3-Coder and of GLM. Other models slip into them, so they are read after any opener. */
extern const struct tags tags_xml, tags_glm;

/* NULL if the template's is none that we know. */
const struct tool_format *tool_format_find(const char *source);

/* Each syntax in turn, and then NULL. */
const struct tool_format *tool_format_at(size_t index);

/* A past call's arguments as a new object. Those that are not one are kept as text under "arguments", since
 * refusing them would break every later turn. NULL when memory runs out. */
json_object *call_arguments(const struct call *call);
