/* What the recurrent blocks share: a short convolution, a memory after it in most, and the means to run both
 * tentatively. A block makes the inputs, has them scanned, and takes the outputs. */
#pragma once

#include "model/blocks/block.h"

/* Sets the layer's widths, binds its convolution, and gives it its place in a sequence's state. That place
 * holds the convolution's last inputs, [conv_kernel - 1, conv_width], and then [value_heads, key_dim,
 * value_dim]. */
void recurrent_bind(struct binder *binder, struct layer *layer);

/* The decays among a layer's inputs, or the betas. */
struct rows recurrent_decays(const struct layer *layer, struct rows inputs);
struct rows recurrent_betas(const struct layer *layer, struct rows inputs);

struct recurrent_work {
    struct rows inputs, convolved, gates;
    struct operand outputs;
};

struct recurrent_work recurrent_scratch(struct pass *pass, const struct layer *layer);
void recurrent_measure(struct pass *pass, const struct layer *layer);
void recurrent_count_work(const struct layer *layer, struct model_work *work);

/* From `inputs` to `outputs`, for each run of the pass. */
bool recurrent_scan(struct pass *pass, const struct layer *layer, const struct recurrent_work *work);

/* Makes the working state that after tentative row `last`, from the log. */
bool recurrent_replay(struct model *model, struct sequence *sequence, int32_t last, sl_error *error);
