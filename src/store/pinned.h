/* Host memory for a link, which grows and shrinks at its end. Pinning is slow, so each step of it is pinned
 * only when it is first used. */
#pragma once

#include "store/weight_index.h"

enum { PINNED_STEPS = 1024 };

struct pinned {
    struct copy_queue *copies;
    struct ledger *ledger;
    uint8_t *memory;
    uint64_t step, reserved, size;
    bool ready[PINNED_STEPS];
};

/* It starts empty, and can grow to hold `most` bytes. */
bool pinned_init(struct pinned *pinned, uint64_t most, struct copy_queue *copies, struct ledger *ledger,
                 sl_error *error);
void pinned_free(struct pinned *pinned);

/* The size that holds `wanted` of `most` bytes, or as much of that as `room` in a ledger pays for. */
uint64_t pinned_affordable(uint64_t most, uint64_t wanted, uint64_t room);

/* To such a size. The ledger must have room, and no copy may be under way. */
void pinned_resize(struct pinned *pinned, uint64_t size);

/* The bytes at `offset`, pinned. */
uint8_t *pinned_at(struct pinned *pinned, uint64_t offset, uint64_t bytes);

void pinned_send(struct pinned *pinned, buffer *to, uint64_t offset, uint64_t bytes);
void pinned_retrieve(struct pinned *pinned, uint64_t offset, const buffer *from, uint64_t bytes);
