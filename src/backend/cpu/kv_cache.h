/* The slots of a page of keys and values, in the layout that set.h describes. What a slot holds depends on
 * its own row alone, so slots can be moved and gathered. */
#pragma once

#include "backend/cpu/cpu.h"

/* Where one head keeps one slot. */
struct kv_slot {
    uint8_t *page;
    uint32_t slot; /* within the page */
};

static inline struct kv_slot kv_slot_of(buffer *const *pages, struct kv_shape kv, uint32_t head,
                                        uint32_t slot)
{
    return (struct kv_slot){cpu_memory(pages[slot / PAGE_TOKENS]) + kv.offset + head * kv_head_bytes(kv),
                            slot % PAGE_TOKENS};
}

void slot_copy(struct kv_slot to, struct kv_slot from, struct kv_shape kv);

/* Turns a padded row into the basis that the cache keeps, or back: the rotation is its own inverse. Below 16
 * bits it is a Hadamard transform, which shares a large column out among all so that it does not set the
 * scale for its group. Rotating queries alike leaves their scores as they were. */
void slot_rotate(float *row, struct kv_shape kv);
