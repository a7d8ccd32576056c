/* Phi-3 and Phi-4: Llama with fused matrices, and LongRoPE or a window. */
#include "model/families/family.h"

static void describe_phi3(struct settings *s, struct description *d)
{
    /* The long models name a window that is wider than their context. */
    uint32_t window = settings_count(s, "sliding_window", "attention.sliding_window", 0);
    describe_window(d, window < d->context ? window : 0, 0);
}

const struct family phi3_family = {
    "phi3", "phi3", {.context = 4096, .norm_epsilon = 1e-5F, .fused_gate_up = true}, describe_phi3};
