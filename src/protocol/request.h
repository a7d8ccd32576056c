/* A request in a form that all APIs share, and the steps of reading one that the protocols have in common. */
#pragma once

#include "base/json/write.h"
#include "chat/conversation.h"
#include "protocol/fields.h"

#include <string.h>

enum { MAX_STOPS = 64 };

/* Models know only plain functions. So a tool in a namespace gets a longer name, and a custom tool, which
 * takes free text, gets this one parameter for it. */
#define CUSTOM_PARAMETER "input"

/* The caller sets the members down to `params`, which holds the defaults. The rest point into the body. */
struct api_request {
    struct fields fields;
    json_object *body;
    /* Either callback may be NULL. `warn` logs a line, and `hold` sets memory aside for a tool. */
    void (*warn)(void *log, const char *line);
    void *log;
    bool (*hold)(void *payer, uint64_t bytes);
    void *payer;
    int top_logprobs; /* the alternatives for each token; negative, as at first, for no log probabilities */
    sl_request params;

    struct conversation conversation;
    json_object *raw_prompt; /* in place of a conversation: a string, or an array of token ids */
    json_object *aliases; /* from the name that the model sees to a tool's "type", "name" and "namespace" */
    const char *stops[MAX_STOPS];
    bool streams, streams_usage, one_call;
    bool prefill_only;          /* only fill the prefix cache */
    bool sets_seed, sets_limit; /* the body gives these itself, under any of their names */
    bool continues;             /* by default, the reply continues a last message of the assistant's */
    bool no_drafts, hashes_logits, streams_progress; /* from x_sluice */

    struct json_writer warnings; /* items of an array */
    size_t warning_count;
};

void api_request_free(struct api_request *api);

/* Notes that something was left out. Both the response and the log say so. */
void api_request_warn(struct api_request *api, const char *what, const char *name);

/* Replaces with spaces whatever could start a new line, steer a terminal or reverse the text, since clients
 * choose some words of the log. Bytes that are not UTF-8 go too: a terminal may take one for a C1 control. */
void text_blank_controls(char *line);

/* Holds memory for a tool that is about to be added, with that much text of its own. */
bool api_request_hold_tool(struct api_request *api, size_t text_bytes);

/* Refuses a member that is set and would change the reply. */
void api_request_refuse_if(struct api_request *api, bool is_set, const char *name);

/* Refuses the members in which other APIs carry a conversation. The keys end with NULL. */
void api_request_refuse_foreign(struct api_request *api, const char *const *keys, const char *own);

/* Forces a call of the tool with this name, or for an empty name of any tool. */
void api_request_choose_tool(struct api_request *api, const char *name);

enum role api_request_read_role(struct api_request *api, const json_object *message);

/* Returns a message's content. A message with none is refused, since it would be answered as if empty. */
json_object *api_request_read_content(struct api_request *api, const json_object *message, enum role role);

void api_request_append(struct api_request *api, struct string *to, const char *text);

/* After an error the functions below do nothing and return NULL, and they accept such a NULL as `message`. */
struct chat_message *api_request_add_message(struct api_request *api, enum role role);
void api_request_add_tool(struct api_request *api, const char *name, const json_object *tool,
                          const char *schema_key);

/* Content is a string or an array of parts. A part that is not text becomes a note, since refusing it would
 * break every later turn. */
void api_request_add_content(struct api_request *api, struct chat_message *message, json_object *content);
void api_request_add_part(struct api_request *api, struct chat_message *message, json_object *part);

void api_request_add_reasoning(struct api_request *api, struct chat_message *message, json_object *string);

/* Arguments are a string of JSON, or JSON itself. */
void api_request_add_call(struct api_request *api, struct chat_message *message, const char *id,
                          const char *name, json_object *arguments);

/* Adds an empty tool message that answers the call with that id. */
struct chat_message *api_request_add_result(struct api_request *api, const char *id);

/* settings.c */

/* Reads the members beside the conversation. Call it after the messages or the raw prompt are read. */
void settings_read(struct api_request *api);

/* Reads enable_thinking and reasoning_effort. A setting that the object lacks is left as it is. */
void settings_read_thinking(struct fields *f, const json_object *object, enum thinking *thinking,
                            enum reasoning_effort *effort);
