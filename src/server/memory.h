/* How the server keeps within the budget, beside the engine. It has three kinds of memory.
 *
 * Request memory is a fixed part of the budget for bodies, JSON and prompts. A request that finds it full is
 * told to try again.
 *
 * Reply memory holds a reply from its first token until the client has read it. It grows into the request
 * memory, and beyond that into the room of cached weights. If neither has room, the reply is paused until
 * others have left. It fails only if it would not fit alone, or if nobody ever leaves.
 *
 * Admin memory is for work such as reading another model's headers, and comes out of the cached weights. */
#pragma once

#include "server/http/error.h"

struct request_handle;
struct worker;

/* Request memory. Any thread may use it. */

struct request_memory {
    _Atomic uint64_t bytes; /* follows the budget of each model */
    _Atomic uint64_t held;
};

/* What requests get of a budget, or for zero of the default one. */
uint64_t request_memory_for(uint64_t budget);

/* `account` counts all that one request holds. A failure says whether the client should try again. */
bool request_memory_hold(struct request_memory *memory, _Atomic uint64_t *account, uint64_t bytes,
                         struct http_error *failure);
void request_memory_release(struct request_memory *memory, _Atomic uint64_t *account, uint64_t bytes);

/* Reply memory */

/* Finds memory for what the admitted requests have generated, pauses those that lack it, and finishes those
 * that have ended. The worker calls it between passes, with its lock. */
void reply_memory_update(struct worker *worker);

/* Admin memory. One thread has it at a time, and the model stays loaded meanwhile. */

struct admin_memory {
    bool in_use;
    uint64_t wanted;
    uint64_t download; /* wanted besides, and granted first */
    uint64_t granted;
    bool pending; /* the worker has yet to see what is wanted */
};

/* Waits until no other thread has it. After a success, call admin_memory_close. */
bool admin_memory_open(struct worker *worker, struct http_error *failure);
void admin_memory_close(struct worker *worker);

/* Asks for up to `bytes` in all, and returns what was granted. It waits for the end of a pass. */
uint64_t admin_memory_set(struct worker *worker, uint64_t bytes);

/* Asks the worker to set aside, or release, memory for a download. Does not block. Call it with the lock. */
void admin_memory_cover_download(struct worker *worker, bool downloading);

/* Grants what is wanted. The worker calls it between passes, with its lock. */
void admin_memory_update(struct worker *worker);
