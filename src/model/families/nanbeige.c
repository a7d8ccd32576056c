/* Nanbeige 4.2: Llama, whose layers run more than once. */
#include "model/families/family.h"

static void configure_nanbeige(struct settings *meta, struct model_config *cfg)
{
    size_t losses = json_length(settings_find(meta, "loop_loss_weights", NULL));
    uint64_t loops = losses ? losses + 1 : settings_count(meta, "num_loops", "num_loops", 1);
    if (loops * cfg->layer_count > LAYER_LIMIT) {
        settings_unsupported(meta, "a depth of %u layers in so many loops", cfg->layer_count);
        return;
    }
    cfg->loop_length = cfg->layer_count;
    cfg->layer_count *= (uint32_t)loops;
    cfg->loop_norms = !settings_flag(meta, "skip_loop_final_norm", "skip_loop_final_norm", false);
    cfg->attention.rope_style = meta->architecture ? ROPE_INTERLEAVED : ROPE_NEOX;
    settings_refuse(meta, "enable_double_loop_split", NULL);
    settings_refuse(meta, "loop_share_kv", NULL);
    settings_refuse(meta, "enable_depth_attention", NULL);
}

const struct family nanbeige_family = {"nanbeige", "nanbeige", .defaults = {.max_positions = 2048},
                                       .configure = configure_nanbeige};
