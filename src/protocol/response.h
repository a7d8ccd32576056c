/* A response in progress, and the interface of a protocol: the adapter for one API, such as OpenAI's Chat
 * Completions. A protocol only translates. It reads JSON into an api_request, and writes an api_response
 * either whole or as server-sent events (SSE). */
#pragma once

#include "protocol/logprobs.h"
#include "protocol/request.h"
#include "protocol/transcript.h"

enum stop_reason { STOP_END_TURN, STOP_SEQUENCE, STOP_TOOL_CALLS, STOP_MAX_TOKENS, STOP_CONTEXT_FULL };

static inline bool stop_reason_is_limit(enum stop_reason reason)
{
    return reason == STOP_MAX_TOKENS || reason == STOP_CONTEXT_FULL;
}

struct api_response {
    const struct api_request *request;
    const char *model;
    const struct tokenizer *tokenizer;
    size_t prompt_count;
    char id[17];
    size_t created;
    struct json_writer *out;

    /* The reply so far. A stream drops the log probabilities that it has sent. */
    struct transcript transcript;
    struct logprobs logprobs;

    /* Set once the reply is over. */
    const sl_result *result;
    enum stop_reason stop_reason;
    const char *stop;       /* the stop string that ended it, or NULL */
    size_t generated_bytes; /* with the markup that no part has */
    uint64_t logits_hash;

    /* How far a stream has come. */
    size_t part, part_sent;
    bool part_open;
    size_t events, content_index, content_start, content_width; /* on Responses: see content_from */
};

enum api_error_kind {
    API_INVALID_REQUEST,
    API_PROMPT_TOO_LONG,
    API_UNAUTHORIZED,
    API_FORBIDDEN,
    API_NOT_FOUND,
    API_TOO_LARGE,
    API_BUSY,
    API_SERVER_ERROR,
};

struct api_error {
    enum api_error_kind kind;
    const char *message;
};

struct protocol {
    void (*read)(struct api_request *api);
    void (*write_error)(const struct api_error *error, struct json_writer *out);
    void (*write_reply)(struct api_response *res);

    /* A stream. open_part and close_part may be NULL. */
    void (*begin)(struct api_response *res);
    void (*open_part)(struct api_response *res, const struct reply_part *part);
    void (*add)(struct api_response *res, const struct reply_part *part, const char *text, size_t length);
    void (*close_part)(struct api_response *res, const struct reply_part *part);
    /* Ends the stream if the reply is over. Until then it is the heartbeat, which must be a real event, since
     * clients' timers ignore comments. */
    void (*write_status)(struct api_response *res);
    void (*fail)(struct api_response *res, const struct api_error *error);

    /* Clients recognise a prompt that is too long by the API's own words, and then shorten it themselves. */
    void (*refuse_length)(size_t tokens, size_t limit, sl_error *error);
    bool refuses_length_in_stream;
    bool repeats_logprobs; /* a stream ends with all its log probabilities */
};

extern const struct protocol openai_chat_protocol, openai_completions_protocol, openai_responses_protocol,
    anthropic_protocol;

/* Marks the reply as over. The result must outlive the response. */
void api_response_finish(struct api_response *res, const sl_result *result,
                         const struct reply_parser *parser);

/* Writes the events for all of the transcript that the stream has not sent yet. A custom tool's text can
 * be taken from its arguments only when they are whole, so it goes out then. */
void api_response_write_deltas(struct api_response *res, const struct protocol *protocol);

/* For the protocols */

static inline size_t api_response_part_index(const struct api_response *res, const struct reply_part *part)
{
    return (size_t)(part - res->transcript.parts.items);
}

/* A call that is not whole must never look ready to run. */
static inline bool part_is_whole(const struct reply_part *part)
{
    return part->state == PART_DONE;
}

/* How many parts of this kind come before `end`, or for NULL how many there are. */
size_t api_response_count_parts(const struct api_response *res, enum part_kind kind,
                                const struct reply_part *end);

/* A member of the alias of the tool that a part calls, or NULL. */
const char *api_response_alias(const struct api_response *res, const struct reply_part *part,
                               const char *key);
bool api_response_is_custom_call(const struct api_response *res, const struct reply_part *part);

/* The text of a whole custom call, as a string that the caller releases. */
json_object *api_response_custom_input(struct api_response *res, const struct reply_part *part);

/* The id of one part, or for NULL of the whole response. */
struct phrase api_response_id(const struct api_response *res, const char *prefix,
                              const struct reply_part *part);

/* Writes the x_sluice member, after a comma. */
void api_response_write_x_sluice(struct api_response *res);

/* Opens a server-sent event and its object, with its type in both. */
void sse_open_event(struct json_writer *out, const char *type);
void sse_close_event(struct json_writer *out);

/* Common line readers refuse lines over 64 KiB, so the next two keep a stream's lines shorter. */

/* How many bytes of the text, in whole characters, may still go in one string of an event. `width` is what
 * that string takes as JSON, and grows by them. */
size_t sse_text_that_fits(const char *text, size_t length, size_t *width);

/* Breaks the open event's data, if it is long, into several `data:` lines between JSON values. Clients join
 * the lines with newlines. */
void sse_fold_data(struct json_writer *out);
