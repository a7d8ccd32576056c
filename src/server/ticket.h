/* One generation, between the connection's thread that wants it and the engine's. The engine never waits for
 * a client: what it makes is put by until it is collected. */
#pragma once

#include "server/host.h"
#include "server/logprobs.h"

struct ticket {
    /* Fill in these, and what is the caller's of the generation but its callbacks. */
    struct host *host;
    _Atomic uint64_t *account; /* the request's, which pays for what is put by */
    sl_request request;
    int rivals; /* for each token's log probability; negative for none at all */
    bool hashes_logits;
    struct generation generation;

    struct ticket *next;
    sl_observer observer;
    bool submitted;
    atomic_bool abandoned;
    _Atomic size_t progress; /* tokens of the prompt that are read, and then those generated too */
    uint64_t logits_hash;    /* of every token's, once it is done */

    /* Under the host's lock. */
    pthread_cond_t news;
    struct string text;
    struct logprobs logprobs;
    uint64_t held;     /* in the account, for those two: a client may be slow to read */
    struct fault loss; /* why some of them could not be kept, if it has an error */
    bool done;
};

/* The caller has acquired the model. It fails if the queue is full. */
bool ticket_submit(struct ticket *ticket, struct fault *fault);

/* For the engine's thread. */
void ticket_admit(struct ticket *ticket, struct engine *engine);

/* Waits up to `seconds` for news, and appends it. Once *done, the generation is the caller's again. */
bool ticket_collect(struct ticket *ticket, double seconds, struct string *text, struct logprobs *logprobs,
                    bool *done, struct fault *fault);

/* Cancels it unless it is done, and waits until the engine has let go, which takes at most a pass. */
void ticket_close(struct ticket *ticket);
