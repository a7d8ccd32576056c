/* Gemma 3: norms on both sides of each block, and five windowed layers to each global one. */
#include "model/families/family.h"

#include <math.h>

static void describe_gemma3(struct settings *s, struct description *d)
{
    d->embedding_scale = sqrtf((float)d->width);
    d->attention_scale = (float)(1 / sqrt(settings_positive(s, "query_pre_attn_scalar", NULL, 256)));
    d->window = settings_count(s, "sliding_window", NULL, 4096);
    describe_layer_types(s, d, "sliding_attention", settings_count(s, "sliding_window_pattern", NULL, 6));

    json_object *ropes = settings_find(s, "rope_parameters", NULL);
    if (json_member(ropes, "full_attention"))
        describe_rope(s, json_member(ropes, "full_attention"), d->head_size, &d->ropes[REACH_ALL]);
    d->ropes[REACH_WINDOW].base = settings_positive(s, "rope_local_base_freq", NULL, 1e4);
    describe_rope(s, json_member(ropes, "sliding_attention"), d->head_size, &d->ropes[REACH_WINDOW]);

    settings_refuse(s, "attn_logit_softcapping", NULL);
    settings_refuse(s, "final_logit_softcapping", NULL);
    settings_refuse(s, "use_bidirectional_attention", NULL);
}

const struct family gemma3_family = {
    "gemma3",
    NULL,
    {
        .context = 131072,
        .heads = 8,
        .kv_heads = 4,
        .head_size = 256,
        .ropes[REACH_ALL].base = 1e6,
        .activation = ACTIVATION_GELU_TANH,
        .norms_add_one = true,
        .post_norms = true,
        .qk_norms = true,
        .tied_output = true,
        .checkpoint_names =
            {
                [TENSOR_MIXER_POST_NORM] = "post_attention_layernorm",
                [TENSOR_FEED_FORWARD_NORM] = "pre_feedforward_layernorm",
                [TENSOR_FEED_FORWARD_POST_NORM] = "post_feedforward_layernorm",
            },
    },
    describe_gemma3,
};
