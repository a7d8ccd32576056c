#include "server/request_memory.h"

#include "base/arith.h"
#include "base/ledger.h"
#include "base/os/os.h"

#include <stdatomic.h>

uint64_t share_of(uint64_t budget)
{
    enum { PARTS = 64, LEAST = 11 * MIB, MOST = 384 * MIB };
    budget = budget ? budget : os_available_memory();
    return MIN(MAX(budget / PARTS, LEAST), MOST);
}

static bool add_within(_Atomic uint64_t *total, uint64_t bytes, uint64_t limit)
{
    uint64_t before = *total;
    do {
        if (before + bytes > limit)
            return false;
    } while (!atomic_compare_exchange_weak(total, &before, before + bytes));
    return true;
}

/* The account grows first and shrinks last, so a request that is alone never finds the share busy. */
bool share_hold(struct request_memory *share, _Atomic uint64_t *account, uint64_t bytes,
                struct http_error *fault)
{
    uint64_t room = share->bytes;
    if (!add_within(account, bytes, room))
        return REFUSE(fault, HTTP_TOO_LARGE,
                      "the request needs more than the %s of the budget that requests share; send less, or "
                      "raise the budget",
                      size_text(room).text);
    if (!add_within(&share->held, bytes, room)) {
        *account -= bytes;
        return REFUSE(fault, HTTP_BUSY,
                      "other requests hold the memory that this one needs; try again later");
    }
    return true;
}

void share_let_go(struct request_memory *share, _Atomic uint64_t *account, uint64_t bytes)
{
    share->held -= bytes;
    *account -= bytes;
}
