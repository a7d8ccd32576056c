/* Nanbeige 4.2: Llama, whose layers run more than once. */
#include "model/families/family.h"

static void describe_nanbeige(struct settings *s, struct description *d)
{
    size_t losses = json_length(settings_find(s, "loop_loss_weights", NULL));
    uint64_t loops = losses ? losses + 1 : settings_count(s, "num_loops", "num_loops", 1);
    if (loops * d->layer_count > LAYER_LIMIT) {
        settings_unsupported(s, "a depth of %u layers in so many loops", d->layer_count);
        return;
    }
    d->loop_length = d->layer_count;
    d->layer_count *= (uint32_t)loops;
    for (uint32_t i = d->loop_length; i < d->layer_count; i++)
        d->layers[i] = d->layers[i - d->loop_length];
    d->loop_norms = !settings_flag(s, "skip_loop_final_norm", "skip_loop_final_norm", false);
    d->pairing = s->architecture ? PAIRING_NEIGHBOURS : PAIRING_HALVES;
    settings_refuse(s, "enable_double_loop_split", NULL);
    settings_refuse(s, "loop_share_kv", NULL);
    settings_refuse(s, "enable_depth_attention", NULL);
}

const struct family nanbeige_family = {"nanbeige", "nanbeige", {.context = 2048}, describe_nanbeige};
