/* HTTP requests to the hub, on libcurl. The client follows redirects, sends the token only to the hub,
 * notices stalls, and retries from where a download broke off. One thread at a time may use a client. */
#pragma once

#include "hub/environment.h"
#include "hub/hf_cache.h"

#include <curl/curl.h>

/* The remedy for an answer that the real hub would not give. */
#define NOT_A_HUB "check HF_ENDPOINT and any proxy"

/* The caller sets the environment and the observer, and zeroes the rest. The first request opens it. */
struct hub_client {
    const struct hf_environment *environment;
    const sl_observer *observer;
    CURL *curl;
    char *origin; /* of the endpoint */
    struct curl_slist *anonymous_headers, *hub_headers;
    bool has_token;
    bool answered; /* before any answer, a failure to connect means no network, and is not retried */
    char detail[CURL_ERROR_SIZE];
};

struct hub_file {
    const char *name;
    char hash[SHA256_DIGITS + 1]; /* SHA-256 for a file in LFS, and git's SHA-1 for any other */
    uint64_t size;
};

struct hub_request {
    const char *path;            /* relative to the endpoint, and not yet escaped */
    const char *item;            /* the name for messages and progress */
    const struct hub_file *file; /* set when a described file is downloaded; only such a request resumes */
    /* Receives the body in order, except that a retry may return to position 0. NULL makes a HEAD request. */
    bool (*store)(void *context, uint64_t position, const char *bytes, size_t length, sl_error *error);
    void *context;
    uint64_t position; /* the bytes stored so far */
    uint64_t end;      /* where to stop, or 0 for the end of the file */
};

/* The response headers that matter, gathered over all redirects. The hub describes a file in X-Linked-*
 * headers and redirects to storage, whose own ETag is not the file's hash. A mirror may answer directly, and
 * then the plain ETag and Content-Length count. */
struct hub_response {
    long status;
    /* These two are lower-case hexadecimal or empty, and so are safe in paths. */
    char commit[SHA1_DIGITS + 1];
    char hash[SHA256_DIGITS + 1];
    uint64_t size, range_start; /* or SIZE_UNKNOWN */
    unsigned wait_seconds;      /* from Retry-After or RateLimit */
    bool linked_hash, linked_size;
    bool gated;
    bool file_changed; /* the hash is not that of the request's file */
};

void hub_client_close(struct hub_client *client);

/* Returns true once there is a final response, whatever its status. The body is stored only if the status is
 * a success and the file has not changed. */
bool hub_client_fetch(struct hub_client *client, struct hub_request *request, struct hub_response *response,
                      sl_error *error);

/* Sleeps, reporting `progress` so that the observer can cancel. */
bool hub_client_pause(const sl_observer *observer, sl_progress progress, unsigned milliseconds,
                      sl_error *error);
