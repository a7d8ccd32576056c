/* Muse Glimmer: gated attention, with RoPE on its windowed layers alone, and norms on both sides of a block.
 */
#include "model/families/family.h"

static void describe_layers(struct settings *s, struct description *d)
{
    d->window = settings_count(s, "sliding_window", "attention.sliding_window", 2048);
    describe_layer_types(s, d, "sliding_attention", 4);
    /* Unless they are listed, the global layers are counted from the last. */
    for (uint32_t i = 0; !s->architecture && !settings_find(s, "layer_types", NULL) && i < d->layer_count;
         i++)
        d->layers[i].reach = (d->layer_count - 1 - i) % 4 ? REACH_WINDOW : REACH_ALL;

    json_object *bases = settings_find(s, "layer_rope_theta", NULL);
    for (uint32_t i = 0; !s->architecture && i < d->layer_count; i++) {
        bool turns = i < json_length(bases) ? json_object_get_boolean(json_object_array_get_idx(bases, i))
                                            : (d->layer_count - 1 - i) % 4 != 0;
        if (turns != (d->layers[i].reach == REACH_WINDOW))
            settings_unsupported(s, "a layer_rope_theta that does not follow layer_types");
    }
    d->ropes[REACH_ALL] = (struct rope){.scaling = ROPE_NONE};
}

static void describe_muse(struct settings *s, struct description *d)
{
    describe_layers(s, d);
    d->post_norm_epsilon = (float)settings_positive(s, "post_norm_eps", NULL, 1e-8);
    d->logit_scale = (float)settings_positive(s, "output_multiplier", "logit_scale", 0.19611613513818404);
    d->logit_cap = (float)settings_positive(s, "final_logit_softcapping", "final_logit_softcapping", 20);
    /* The converter reorders each head's rows, and writes the gains out as tensors. */
    if (s->architecture) {
        d->pairing = PAIRING_NEIGHBOURS;
        d->qk_norms = true;
    } else {
        d->query_gain = (float)settings_positive(s, "qk_scale_factor", NULL, 3.87);
    }
}

const struct family muse_glimmer_family = {
    "muse_glimmer",
    "muse-glimmer",
    {
        .context = 131072,
        .norm_epsilon = 1e-5F,
        .kv_heads = 2,
        .head_size = 128,
        .norms_add_one = true,
        .plain_final_norm = true,
        .normed_embedding = true,
        .post_norms = true,
        .gate_matrix = true,
        .checkpoint_names =
            {
                [TENSOR_MIXER_POST_NORM] = "post_attention_layernorm",
                [TENSOR_FEED_FORWARD_NORM] = "pre_feedforward_layernorm",
            },
    },
    describe_muse,
};
