/* The feed-forward network: a block, and the part of a mixture that every row takes. */
#pragma once

#include "model/blocks/block.h"

/* `gate` is the first of three roles: gate, up and down. */
struct mlp_weights mlp_bind(struct binder *binder, const struct layer *layer, enum tensor_role gate,
                            uint32_t width);
void mlp_measure(struct pass *pass, const struct mlp_weights *w);

/* In place. Without gates, it squares the ReLU of `inner`. */
void mlp_activate(struct pass *pass, const struct mlp_config *cfg, struct rows gates, struct rows inner);

/* From `normed` to `update`. */
bool mlp_run(struct pass *pass, const struct mlp_config *cfg, const struct mlp_weights *w);
