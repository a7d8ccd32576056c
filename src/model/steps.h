/* The steps of the forward pass, for a drafter that takes its own course through the same blocks. */
#pragma once

#include "model/blocks/block.h"

/* A pass whose peaks are the scratch that the steps below take for so many rows. */
struct pass forward_measure(const struct model_layout *layout, uint32_t rows);

/* Takes the scratch that lasts for a pass, and works out RoPE's angles for its runs. */
void forward_prepare(struct pass *pass);

/* Runs a block on `normed` as one half of the layer, and adds its update to `hidden`. */
bool forward_block(struct pass *pass, const struct layer *layer, const struct sublayer *sublayer,
                   const struct block *block);
