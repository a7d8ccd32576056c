/* A request's handle carries its task from the connection's thread to the worker, and its reply back. The
 * engine never waits for a client: its output is buffered here until the connection collects it. */
#pragma once

#include "protocol/response.h"
#include "server/worker.h"

/* A stream is collected and written in slices of at most this much, however far behind its client is. */
enum { SLICE_BYTES = 4 * KIB, SLICE_LOGPROBS = 8 };

struct buffered_logprob {
    struct logprob logprob;
    size_t bytes_before; /* of the transcript, when its token came */
};

struct request_handle {
    /* Set these, call handle_init, and then prepare the task. */
    struct worker *worker;
    _Atomic uint64_t *account; /* the HTTP request's, of the request memory */
    const struct api_request *api;
    bool keeps_logprobs; /* they are written together at the end, and not as they come */
    struct task task;

    bool submitted;
    atomic_bool abandoned;
    _Atomic size_t progress; /* prompt tokens that are prefilled, plus tokens that are generated */

    /* The worker's, until it sets `done`. */
    struct request_handle *next;
    uint64_t logits_hash;
    bool paused; /* for lack of reply memory */
    bool ended;  /* the engine has let go of the task */

    /* Under the worker's lock. */
    pthread_cond_t updated;
    struct transcript transcript;
    struct ARRAY_OF(struct buffered_logprob) logprobs;
    size_t logprobs_collected;
    uint64_t from_requests, from_weights; /* its reply memory, by source */
    struct http_error failure;            /* why the reply could not be kept, if it has an error */
    bool done;                            /* the worker has let go of the handle */
};

void handle_init(struct request_handle *handle);

/* The caller has acquired the model. Fails if the queue is full. */
bool handle_submit(struct request_handle *handle, struct http_error *failure);

/* Waits up to `seconds` for output, and appends a slice of it to the response. Once *done, that was the last,
 * and the task is the caller's again. */
bool handle_collect(struct request_handle *handle, double seconds, struct api_response *res, bool *done,
                    struct http_error *failure);

/* Cancels the task unless it is done, and waits until the worker has let go, which takes at most a pass. The
 * reply memory stays held until the reply is sent. */
void handle_close(struct request_handle *handle);

/* Gives a handle whose task has ended back to its connection. The worker calls it, with its lock. */
void handle_finish(struct request_handle *handle);
