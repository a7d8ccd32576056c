/* Page-locked host memory that grows and shrinks at its end, and the copies between it and a device. Pinning
 * is slow, so each step is pinned only when it is first used. */
#pragma once

#include "backend/device.h"

enum { PINNED_STEPS = 1024 };

struct pinned_memory {
    struct copy_queue *copies;
    struct ledger *ledger;
    uint8_t *memory;
    uint64_t step, reserved, size;
    bool is_pinned[PINNED_STEPS];
};

/* The memory starts empty, and can grow to hold `most` bytes. */
bool pinned_init(struct pinned_memory *pinned, uint64_t most, struct copy_queue *copies,
                 struct ledger *ledger, sl_error *error);

/* The size, in whole steps, that holds `wanted` of `most` bytes, or as much as `room` in a ledger pays for.
 */
uint64_t pinned_affordable(uint64_t most, uint64_t wanted, uint64_t room);

/* `size` is in whole steps. The ledger must have room, and no copy of what is given up may be under way. */
void pinned_resize(struct pinned_memory *pinned, uint64_t size);

void pinned_free(struct pinned_memory *pinned);

/* Returns the address of these bytes, and pins the steps that they touch. */
uint8_t *pinned_at(struct pinned_memory *pinned, uint64_t offset, uint64_t bytes);

void pinned_send(struct pinned_memory *pinned, buffer *to, uint64_t offset, uint64_t bytes);

void pinned_receive(struct pinned_memory *pinned, uint64_t offset, const buffer *from, uint64_t bytes);
