/* One request for a reply, from its JSON to its last byte. A dialect only translates: it reads the request
 * into an ask, and writes the reply's parts whole or as events. */
#pragma once

#include "protocol/request.h"
#include "server/handle.h"
#include "server/server.h"

enum ending { ENDING_TURN, ENDING_STOP, ENDING_CALLS, ENDING_LENGTH, ENDING_CONTEXT };

static inline bool ending_is_cut(enum ending ending)
{
    return ending == ENDING_LENGTH || ending == ENDING_CONTEXT;
}

struct exchange {
    struct http_request *request;
    struct loaded_model *loaded;
    struct api_request req;
    struct ticket ticket;
    /* What has been collected from the ticket. A stream drops the log probabilities that it has sent. */
    struct transcript transcript;
    struct logprobs logprobs;
    char id[17];
    size_t created;
    struct json_writer *out;

    /* Once the reply is over. */
    const sl_result *result;
    enum ending ending;
    const char *stop; /* that ended it, or NULL */

    /* How far a stream has come. */
    size_t part, part_sent, logprobs_sent, progress_sent, events;
    size_t content_index, content_width; /* on Responses: the open content part, and its bytes as JSON */
    bool part_open, over;
    size_t out_sent;
    double written_at;
};

struct protocol {
    void (*read)(struct api_request *req);
    void (*write_error)(const struct http_error *fault, struct json_writer *out);
    void (*write_reply)(struct exchange *x);

    void (*begin)(struct exchange *x);
    /* The first and the last may be NULL. */
    void (*open_part)(struct exchange *x, const struct part *part);
    void (*add)(struct exchange *x, const struct part *part, const char *text, size_t length);
    void (*close_part)(struct exchange *x, const struct part *part);
    /* Something that the client's timers count as life. */
    void (*beat)(struct exchange *x);
    void (*end)(struct exchange *x);
    void (*fail)(struct exchange *x, const struct http_error *fault);

    /* Clients know a prompt that is too long by these words, and then shorten it themselves. */
    void (*refuse_length)(size_t tokens, size_t limit, sl_error *error);
    bool refuses_length_in_stream;
    bool repeats_scores;  /* a stream ends with all its log probabilities */
    unsigned busy_status; /* in place of 429 */
};

extern const struct protocol openai_chat_protocol, openai_completions_protocol, openai_responses_protocol,
    anthropic_protocol;

/* Acquires the model and makes the prompt. Even if that fails, the request may have an exchange to free. */
struct exchange *exchange_prepare(struct http_request *request);

/* Waits for more of a stream. Zero is its end. */
size_t exchange_read(struct exchange *x, char *out, size_t size);

/* An exchange ends in two steps. It keeps the model until the second, so that a shutdown waits for its last
 * bytes. Between them it can only be read, and only if it is over. */
void exchange_settle(struct exchange *x);
void exchange_free(struct exchange *x);

/* For the dialects */

static inline size_t exchange_index(const struct exchange *x, const struct part *part)
{
    return (size_t)(part - x->transcript.parts.items);
}

/* A call that is not whole must never look ready to run. */
static inline bool part_is_whole(const struct part *part)
{
    return part->state == PART_DONE;
}

struct reply_id {
    char text[64];
};

/* Of the reply, or of one of its parts. */
struct reply_id exchange_id(const struct exchange *x, const char *prefix, const struct part *part);

/* By their share of the reply's bytes, since tokens do not end where parts do. */
size_t exchange_reasoning_tokens(const struct exchange *x);

/* Opens a server-sent event and its object, with its type in both. */
void exchange_open_event(struct exchange *x, const char *type);
void exchange_close_event(struct exchange *x);

/* The x_sluice member, after a comma. */
void exchange_write_figures(struct exchange *x);
