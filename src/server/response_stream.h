/* The connection's side of a request for a reply, from its JSON to its last byte: it makes the prompt,
 * submits the task, collects what the worker generates, and has the protocol write that, whole or as events.
 */
#pragma once

#include "server/handle.h"
#include "server/server.h"

struct response_stream {
    struct http_request *http;
    struct loaded_model *model;
    struct api_request api;
    struct api_response response;
    struct request_handle handle;
    sl_result result; /* the response's */

    size_t progress_sent, bytes_sent; /* the second counts within the HTTP request's `reply` */
    double written_at;
    bool over;
};

/* Waits for more events. Zero is the end. */
size_t response_stream_read(struct response_stream *stream, char *out, size_t size);

/* A stream ends in two steps, and keeps the model until the second, so that a shutdown waits for its last
 * bytes. Between the steps it can only be read, and only if it is over. */
void response_stream_finish(struct response_stream *stream);
void response_stream_free(struct response_stream *stream);
