/* The conversation type that every API is read into. A zeroed one is empty, and it owns all that it holds. */
#pragma once

#include "chat/tools.h"
#include "text/marked.h"

enum role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

struct tool_call {
    struct string id, name;
    struct string arguments; /* a JSON object, if the model wrote it well */
};

struct chat_message {
    enum role role;
    struct string text;
    struct string reasoning;
    struct ARRAY_OF(struct tool_call) calls; /* an assistant's, or the one that a tool's result answers */
    struct string name;                      /* of the participant, or empty */

    /* The ranges of an assistant's text that must not become control tokens. Only normalize.c sets them. */
    struct text_ranges literal_text, literal_reasoning;
};

enum thinking { THINKING_DEFAULT, THINKING_ON, THINKING_OFF };

enum reasoning_effort {
    EFFORT_DEFAULT,
    EFFORT_NONE,
    EFFORT_MINIMAL,
    EFFORT_LOW,
    EFFORT_MEDIUM,
    EFFORT_HIGH,
    EFFORT_XHIGH,
    EFFORT_MAX,
    EFFORTS
};
extern const char *const effort_names[EFFORTS];

enum tool_choice { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED };

struct conversation {
    struct ARRAY_OF(struct chat_message) messages;
    struct string reply_prefix;     /* the reply's prefix, which the model continues (Anthropic's prefill) */
    struct string reasoning_prefix; /* the reasoning before it; left open if that prefix is empty */
    json_object *tools;             /* see tools.h; or NULL */
    json_object *variables;         /* chat_template_kwargs, or NULL */
    bool no_generation_prompt;      /* the prompt ends with the last message */
    enum tool_choice tool_choice;
    struct string chosen_tool; /* with TOOLS_REQUIRED; empty for any */
    enum thinking thinking;
    enum reasoning_effort effort;
    uint64_t room; /* bytes that rendering may use; 0 for no limit */
};

void conversation_free(struct conversation *conversation);

/* Frees the messages, and keeps the tools and settings. */
void conversation_drop_messages(struct conversation *conversation);

/* Each appends an empty item and returns it, or NULL. The pointer is valid until the next item is added. */
struct chat_message *conversation_add(struct conversation *conversation, enum role role, sl_error *error);
struct tool_call *message_add_call(struct chat_message *message, sl_error *error);

/* NULL if there are no messages. */
struct chat_message *conversation_last(const struct conversation *conversation);

/* Turns the last message into the reply's prefix. */
void conversation_continue_last(struct conversation *conversation);

/* The description and the schema may be NULL. The caller keeps its reference to the schema. */
bool conversation_add_tool(struct conversation *conversation, const char *name, const char *description,
                           json_object *schema, sl_error *error);

/* A past call's arguments as a new object, or NULL when memory runs out. Text that is not a JSON object is
 * kept as a string under "arguments", since refusing it would break every later turn. */
json_object *call_arguments(const struct tool_call *call);

/* The tools that the model is offered, or NULL. */
static inline json_object *conversation_tools(const struct conversation *conversation)
{
    return conversation->tool_choice == TOOLS_NONE ? NULL : conversation->tools;
}

bool effort_parse(const char *name, enum reasoning_effort *effort, sl_error *error);
