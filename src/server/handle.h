/* One task, between the connection's thread that wants it and the engine's. The engine never waits for a
 * client: what it makes is put by until it is collected. backlog.c finds the memory for that. */
#pragma once

#include "api/task.h"
#include "protocol/logprobs.h"
#include "protocol/transcript.h"
#include "server/worker.h"

/* A stream is collected and written in slices of at most this, however far behind its client is. */
enum { SLICE_BYTES = 4 * KIB, SLICE_SCORES = 8 };

struct score {
    struct logprob logprob;
    size_t bytes_before; /* of the transcript, when its token came */
};

struct ticket {
    /* Fill in these, and prepare the task. */
    struct worker *host;
    _Atomic uint64_t *account; /* the request's */
    struct task task;
    int top_logprobs;  /* for each token's log probability; negative for none at all */
    bool keeps_scores; /* they are written all together at the end, and not as they come */
    bool hashes_logits;
    bool is_mute; /* only its prompt is wanted, for the prefix cache */

    struct ticket *next;
    sl_observer observer;
    bool submitted;
    atomic_bool abandoned;
    _Atomic size_t progress; /* tokens of the prompt that are read, and then those generated too */
    uint64_t logits_hash;    /* of every token's, once it is done */

    /* Under the host's lock. */
    pthread_cond_t news;
    struct transcript transcript;
    struct ARRAY_OF(struct score) scores;
    size_t scores_collected;
    uint64_t held, borrowed; /* for its reply: of the share, and of the weights' room */
    struct http_error loss;  /* why the reply could not be kept, if it has an error */
    bool done;               /* the engine's thread has let go of it */

    bool ended; /* the engine has let go of the task; for its thread alone */
};

/* The caller has acquired the model. It fails if the queue is full. */
bool ticket_submit(struct ticket *ticket, struct http_error *fault);

/* Waits up to `seconds` for news, and appends a slice of it. Once *done, that was the last, and the task is
 * the caller's again. */
bool ticket_collect(struct ticket *ticket, double seconds, struct transcript *transcript,
                    struct logprobs *logprobs, bool *done, struct http_error *fault);

/* Cancels it unless it is done, and waits until the engine has let go, which takes at most a pass. The memory
 * for its reply stays held: see backlog_release. */
void ticket_close(struct ticket *ticket);

/* For the engine's thread */

void ticket_admit(struct ticket *ticket, sl_session *session);

/* Hands a ticket that has ended back to its connection. The lock is held. */
void ticket_finish(struct ticket *ticket);
