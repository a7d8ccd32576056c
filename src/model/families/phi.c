/* Phi-3 and Phi-4: Llama with fused matrices, and LongRoPE or a window. */
#include "model/families/family.h"

static void configure_phi3(struct settings *meta, struct model_config *cfg)
{
    /* The long-context models name a window wider than their context, which is the same as none. */
    uint32_t window = settings_count(meta, "sliding_window", "attention.sliding_window", 0);
    cfg->sliding.window = window < cfg->max_positions ? window : 0;
}

const struct family phi3_family = {
    "phi3", "phi3", .defaults = {.max_positions = 4096, .rms_norm_eps = 1e-5F, .mlp.fused_gate_up = true},
    .configure = configure_phi3};
