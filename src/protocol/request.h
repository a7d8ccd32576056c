/* What a request asks for, in no dialect, and the parts of reading it that the dialects share. */
#pragma once

#include "api/task.h"
#include "protocol/fields.h"
#include "server/log.h"

#include <string.h>

enum { STOP_LIMIT = 64 };

/* It points into the body. */
struct api_request {
    struct fields fields;
    json_object *body;
    struct server_log *log;
    /* Holds memory for the tools, at the expense of `payer`. It may be NULL. */
    bool (*hold)(void *payer, uint64_t bytes);
    void *payer;

    struct conversation conversation;
    json_object *raw_prompt; /* in its place: a string, or an array of token ids */
    json_object *aliases;    /* the request's own tools, by the names that the model knows them by */
    sl_request params;
    const char *stops[STOP_LIMIT];
    bool streams, streams_usage, one_call, wants_no_reply;
    bool sets_seed, sets_limit; /* the request's own, under any of their names */
    bool continues;             /* a last message of the assistant's, unless the request says otherwise */
    bool plain, hashes_logits, streams_progress; /* from x_sluice */
    int top_logprobs;                            /* see struct ticket */

    struct json_writer warnings; /* items of an array */
    size_t warning_count;
};

void api_request_free(struct api_request *req);

/* Moves what was asked into a task, which then points into the ask and its body. `thinking` and `effort` are
 * for a request that sets neither. Token ids are left to the caller. */
void api_request_move_to_task(struct api_request *req, enum thinking thinking, enum effort effort,
                              struct task *task);

/* For something that is left out. The reply and the log both say so. */
void api_request_warn(struct api_request *req, const char *what, const char *name);

/* Holds memory for a tool that is about to be added, with that much text of its own. */
bool api_request_hold_tool(struct api_request *req, size_t text_bytes);

/* Refuses a member that is set and would change the reply. */
void api_request_refuse_if(struct api_request *req, bool is_set, const char *name);

/* Refuses the members in which other APIs carry a conversation. The keys end with NULL. */
void api_request_refuse_foreign(struct api_request *req, const char *const *keys, const char *own);

/* Each setting is left as it is unless the object has the key. The last reads enable_thinking and
 * reasoning_effort. */
void api_request_read_switch(struct fields *f, const json_object *object, const char *key,
                             enum thinking *thinking);
void api_request_read_effort(struct fields *f, const json_object *object, const char *key,
                             enum effort *effort);
void api_request_read_thinking(struct fields *f, const json_object *object, enum thinking *thinking,
                               enum effort *effort);

/* "auto", "none", "required", or an object that names a tool. */
void api_request_read_tool_choice(struct api_request *req);
void api_request_choose_tool(struct api_request *req, const char *name);

enum role api_request_read_role(struct api_request *req, const json_object *message);

/* Refuses a message that has none, which would be answered as if it were empty. */
json_object *api_request_read_content(struct api_request *req, const json_object *message, enum role role);

void api_request_append(struct api_request *req, struct string *to, const char *text);

/* These do nothing after a mistake, and then return NULL. A NULL argument is taken for one. */
struct message *api_request_add_message(struct api_request *req, enum role role);
void api_request_add_tool(struct api_request *req, const char *name, const json_object *tool,
                          const char *schema_key);

/* A string, or an array of parts. What is not text leaves a note in its place, since refusing it would break
 * every later turn. */
void api_request_add_content(struct api_request *req, struct message *message, json_object *content);
void api_request_add_part(struct api_request *req, struct message *message, json_object *part);

void api_request_add_reasoning(struct api_request *req, struct message *message, json_object *string);

/* Arguments are a string of JSON, or JSON itself. */
void api_request_add_call(struct api_request *req, struct message *message, const char *id, const char *name,
                          json_object *arguments);

/* An empty result of the call with that id. */
struct message *api_request_add_result(struct api_request *req, const char *id);

static inline bool is(const char *text, const char *word)
{
    return strcmp(text, word) == 0;
}
