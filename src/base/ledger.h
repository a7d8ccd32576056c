/* The account of a memory budget: the host's, or a GPU's. Whatever holds memory charges it here first.
 *
 * Weights take all that nobody else wants, and give it back through `reclaim` when a charge would not fit.
 * One thread uses a ledger. */
#pragma once

#include "sluice.h"

/* Frees one thing that is only cached, and says whether there was one. */
struct evictor {
    bool (*evict)(void *context);
    void *context;
};

static inline bool evict_one(struct evictor evictor)
{
    return evictor.evict && evictor.evict(evictor.context);
}

struct ledger {
    uint64_t budget, used;
    /* Asked to credit at least `bytes`. It credits nothing if it cannot. */
    void (*reclaim)(void *context, uint64_t bytes);
    void *reclaim_context;
    /* When the weights have no more to give, these two are tried. */
    struct evictor evictor;
    uint64_t withheld; /* the part of `used` that is left to other programs */
    bool of_gpu;
};

/* Fails with SL_ERROR_BUDGET. */
bool ledger_charge(struct ledger *ledger, uint64_t bytes, sl_error *error);
void ledger_credit(struct ledger *ledger, uint64_t bytes);

/* Takes up to `bytes` from the weights and keeps it from them, or lets them have that much again. */
void ledger_withhold(struct ledger *ledger, uint64_t bytes);
void ledger_restore(struct ledger *ledger, uint64_t bytes);

static inline uint64_t ledger_room(const struct ledger *ledger)
{
    return ledger->budget - ledger->used;
}

/* Charged, zeroed pages of their own, so that unmapping them really lowers the process's size. */
void *ledger_map(struct ledger *ledger, uint64_t bytes, sl_error *error);
void ledger_unmap(struct ledger *ledger, void *memory, uint64_t bytes);

/* What ledger_map charges for `bytes`: whole pages, and their share of the kernel's page tables. */
uint64_t ledger_cost(uint64_t bytes);

/* Sizes for messages, rounded up, in the form that --budget takes: "1.21G". */
struct size_text {
    char text[24];
};
struct size_text size_text(uint64_t bytes);
