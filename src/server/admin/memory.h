/* Memory for work beside the engine, such as reading another model's headers. It comes out of the weights'
 * room, so that the budget holds. There is one loan at a time, and the model stays for as long as it lasts.
 */
#pragma once

#include "server/http/error.h"

struct worker;

/* Under the host's lock. */
struct loan {
    bool out;
    uint64_t wanted, lent;
    uint64_t download; /* lent beside that, and first */
    bool due;          /* the engine's thread has yet to see what is wanted */
};

/* Waits for its turn. After a success, call loan_close. */
bool loan_open(struct worker *host, struct http_error *fault);
void loan_close(struct worker *host);

/* Asks for up to `bytes` in all, and returns what it got. It waits for the end of a pass. */
uint64_t loan_set(struct worker *host, uint64_t bytes);

/* Has the same done for a download, without waiting for a turn or a pass. The lock is held. */
void loan_cover_download(struct worker *host, bool downloading);

/* For the engine's thread, between passes and with the lock. */
void loan_settle(struct worker *host);
