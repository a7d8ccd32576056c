/* What the recurrent blocks share: a short convolution, a memory after it in most, and the means to run both
 * tentatively. A block makes the inputs, has them scanned, and takes the outputs. */
#pragma once

#include "model/blocks/block.h"

/* For one layer: the convolution's last inputs, then a matrix for each value head. */
uint64_t recurrent_state_bytes(const struct model_config *config);

/* The columns that are convolved: all queries, keys and values, or without a memory, the model's width. */
uint32_t recurrent_width(const struct model_config *config);
uint32_t recurrent_value_width(const struct model_config *config);

/* All that a row's step depends on: those columns, then a decay for each head, then for the delta rule a
 * strength. */
uint32_t recurrent_log_width(const struct model_config *config);

/* The decays among such inputs, or the strengths. */
struct rows recurrent_head_columns(const struct model_config *config, struct rows inputs, bool betas);

/* Binds the convolution, and gives the layer its place in the state. */
void recurrent_bind(struct binder *binder, struct recurrent_weights *w);

struct recurrent_work {
    struct rows inputs, convolved, gates;
    struct operand outputs;
};

struct recurrent_work recurrent_scratch(struct pass *pass);
void recurrent_measure(struct pass *pass, const struct layer *layer);

/* From `inputs` to `outputs`, for each run of the pass. */
bool recurrent_scan(struct pass *pass, const struct recurrent_weights *w, const struct recurrent_work *work);

/* Makes the working state that after tentative row `last`, from the log. */
bool recurrent_replay(struct sequence *sequence, int32_t last, sl_error *error);
