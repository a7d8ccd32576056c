/* The one conversation type, whatever API it came by. A zeroed one is empty, and it owns all that it holds.
 */
#pragma once

#include "base/array.h"
#include "base/json/json.h"
#include "base/json/scan.h"
#include "text/marked.h"

enum role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

struct call {
    struct string id, name;
    struct string arguments; /* a JSON object, if the model wrote it well */
};

struct message {
    enum role role;
    struct string text;
    struct string reasoning;
    struct ARRAY_OF(struct call) calls; /* the assistant's; a tool's result has the one that it answers */
    struct string name;                 /* of the participant, or empty */

    /* What may not spell control tokens in an assistant's message. Only normalize_messages sets them. */
    struct text_ranges literal_text, literal_reasoning;
};

enum thinking { THINKING_DEFAULT, THINKING_ON, THINKING_OFF };

enum effort {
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
    struct ARRAY_OF(struct message) messages;
    struct string opening;           /* words that the reply must go on from */
    struct string opening_reasoning; /* the reasoning before them, which is still open if there are none */
    json_object *tools;              /* an array, as templates take it, or NULL */
    json_object *variables;          /* more for the template, as an object, or NULL */
    bool no_generation_prompt;       /* the prompt ends with the last message */
    enum tool_choice tool_choice;
    struct string chosen_tool; /* with TOOLS_REQUIRED; empty for any */
    enum thinking thinking;
    enum effort effort;
    uint64_t room; /* for making its prompt, as in jinja_job */
};

void conversation_free(struct conversation *conversation);

/* Frees all but its tools and settings. */
void conversation_drop_messages(struct conversation *conversation);

/* These return an empty one, which stays in place until the next is added, or NULL. */
struct message *conversation_add(struct conversation *conversation, enum role role, sl_error *error);
struct call *message_add_call(struct message *message, sl_error *error);

/* NULL if there is none. */
struct message *conversation_last(const struct conversation *conversation);

/* Makes the last message the start of the reply. */
void conversation_continue_last(struct conversation *conversation);

/* The description and the schema may be NULL. The schema is shared, and not taken over. */
bool conversation_add_tool(struct conversation *conversation, const char *name, const char *description,
                           json_object *schema, sl_error *error);

/* A tool's name, description and parameters, or NULL. */
json_object *tool_at(const json_object *tools, size_t index);
json_object *tool_named(const json_object *tools, struct text_span name);
json_object *tools_find(const json_object *tools, const char *name);

/* The tools that the model is offered, or NULL. */
static inline json_object *conversation_tools(const struct conversation *conversation)
{
    return conversation->tool_choice == TOOLS_NONE ? NULL : conversation->tools;
}

bool effort_parse(const char *name, enum effort *effort, sl_error *error);
