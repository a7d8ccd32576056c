/* RoPE as GGUF has it: a few keys, and for the scalings that have none, what to divide each pair's speed by.
 */
#pragma once

#include "pack/form.h"

struct divisors {
    const char *name; /* of their tensor */
    uint32_t count;
    float values[HEAD_DIM_LIMIT / 2];
};

enum { DIVISOR_LIST_LIMIT = 2 };

bool pack_rope(const struct model_config *config, const struct form *form, struct gguf_writer *writer,
               sl_error *error);

/* Returns how many lists there are. */
unsigned pack_rope_divisors(const struct rope *rope, struct divisors lists[DIVISOR_LIST_LIMIT]);

/* The name of a setting that was lost, or NULL. */
const char *pack_rope_difference(const struct rope *original, const struct rope *packed);
