/* Qwen3.5: three Gated DeltaNet layers to each layer of gated attention. */
#include "model/families/family.h"

static void describe_qwen3_5(struct settings *s, struct description *d)
{
    describe_layer_types(s, d, "linear_attention", settings_count(s, "full_attention_interval", NULL, 4));
    d->delta_key_heads = settings_count(s, "linear_num_key_heads", NULL, 16);
    d->delta_value_heads = settings_count(s, "linear_num_value_heads", NULL, 32);
    d->delta_key_size = settings_count(s, "linear_key_head_dim", NULL, 128);
    d->delta_value_size = settings_count(s, "linear_value_head_dim", NULL, 128);
    d->delta_taps = settings_count(s, "linear_conv_kernel_dim", NULL, 4);
}

const struct family qwen3_5_family = {
    "qwen3_5",
    NULL,
    {.context = 32768,
     .head_size = 256,
     .rope_share = 0.25,
     .norms_add_one = true,
     .qk_norms = true,
     .attention_gate = true},
    describe_qwen3_5,
};
