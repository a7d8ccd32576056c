/* Accounting for a memory budget, the host's or a GPU's. Code charges the ledger before it allocates.
 *
 * The weight cache takes all the memory that nothing else has charged. When a charge does not fit, the ledger
 * first reclaims from the weight cache, then releases what it has withheld, and last asks the evictor.
 *
 * A ledger has no lock: only one thread may use it. */
#pragma once

#include "base/error.h"

/* `evict` frees one cached item, and returns false if there is none. */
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
    /* Shrinks the weight cache and credits at least `bytes`, or else credits nothing. */
    void (*reclaim)(void *context, uint64_t bytes);
    void *reclaim_context;
    struct evictor evictor;
    uint64_t withheld; /* the part of `used` that is left to other programs */
    bool is_gpu;
};

/* Fails with SL_ERROR_BUDGET. */
bool ledger_charge(struct ledger *ledger, uint64_t bytes, sl_error *error);
void ledger_credit(struct ledger *ledger, uint64_t bytes);

/* Under memory pressure, ledger_withhold shrinks the weight cache by up to `bytes`, and withholds that and
 * all free room. ledger_restore releases up to `bytes` of what is withheld. */
void ledger_withhold(struct ledger *ledger, uint64_t bytes);
void ledger_restore(struct ledger *ledger, uint64_t bytes);

static inline uint64_t ledger_room(const struct ledger *ledger)
{
    return ledger->budget - ledger->used;
}

/* Charges and maps zeroed pages. Unlike free(), unmapping is sure to lower the resident size. */
void *ledger_map(struct ledger *ledger, uint64_t bytes, sl_error *error);
void ledger_unmap(struct ledger *ledger, void *memory, uint64_t bytes);

/* What ledger_map charges for `bytes`: whole pages, and their share of the kernel's page tables. */
uint64_t ledger_cost(uint64_t bytes);

/* The budget that was asked for. If that is more than the machine or the cgroup has, it tells the observer
 * and gives zero, which stands for the default. */
uint64_t budget_within_limit(uint64_t asked, const sl_observer *observer);

/* A size for messages: rounded up, in the form that --budget takes, such as "1.21G". */
struct phrase size_text(uint64_t bytes);

/* A size for reports: rounded to the nearest tenth, such as "1.2 GiB". */
struct phrase size_format(uint64_t bytes);
