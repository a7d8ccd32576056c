/* The part of the budget that requests share. Any thread may use it. */
#pragma once

#include "server/http/error.h"

struct request_memory {
    _Atomic uint64_t bytes; /* it follows the budget of each model */
    _Atomic uint64_t held;
};

/* What requests get of a budget, or of the default one for zero. */
uint64_t share_of(uint64_t budget);

/* Adds to an account, which is all that one request holds, or says whether to try again. */
bool share_hold(struct request_memory *share, _Atomic uint64_t *account, uint64_t bytes,
                struct http_error *fault);
void share_let_go(struct request_memory *share, _Atomic uint64_t *account, uint64_t bytes);
