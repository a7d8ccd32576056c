/* Requests to the hub, on libcurl: redirects, the token, stalls, and retries that resume. */
#pragma once

#include "hub/environment.h"
#include "hub/reply.h"

#define NOT_A_HUB "check HF_ENDPOINT and any proxy"

struct http;

struct http_request {
    const char *path; /* below the endpoint, not yet escaped */
    const char *item; /* what messages and progress call it */
    /* Takes the body, in order but for a return to position 0. NULL makes this a HEAD request. */
    bool (*store)(void *context, uint64_t position, const char *bytes, size_t length, sl_error *error);
    void *context;
    /* For a file that the hub has described. Only such a request resumes. */
    const char *hash;
    uint64_t size;
    uint64_t position; /* the bytes stored so far */
    uint64_t end;      /* if not zero, the bytes from here on are not wanted */
};

/* The environment and the observer must outlive it. */
struct http *http_open(const struct environment *environment, const sl_observer *observer, sl_error *error);
void http_close(struct http *http);

bool http_has_token(const struct http *http);

/* True once there is a final answer, whatever its status. A body is stored only if the status is a success
 * and the file is still the one that was asked for. */
bool http_fetch(struct http *http, struct http_request *request, struct reply *reply, sl_error *error);

/* Whether the answer is for another version of the file. */
bool http_file_changed(const struct http_request *request, const struct reply *reply);

/* Sleeps, giving the observer the chance to cancel. */
bool http_pause(const sl_observer *observer, sl_progress progress, unsigned milliseconds, sl_error *error);
