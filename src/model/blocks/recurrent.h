/* What the recurrent blocks share: a short causal convolution, in most an SSM scan after it, and the means to
 * run both tentatively. A block projects its inputs, calls recurrent_scan, and projects the outputs.
 *
 * A recurrence cannot be undone. So each draft row's inputs are copied to the sequence's log, and the state
 * after any row is rebuilt by replaying its path from the committed state. That reads no matrix. */
#pragma once

#include "model/blocks/block.h"

/* Sets the layer's widths, binds its convolution, and gives it a part of each sequence's state: the last
 * inputs of the convolution, [conv_kernel - 1, conv_width], then [value_heads, key_dim, value_dim]. */
void recurrent_bind(struct binder *binder, struct layer *layer);

struct recurrent_scratch {
    struct rows inputs;          /* [rows, input_width] */
    struct rows convolved;       /* [rows, conv_width]; with no scan, the same memory as `outputs` */
    struct rows gates;           /* [rows, output_width] */
    struct matmul_input outputs; /* [rows, output_width] */
};

struct recurrent_scratch recurrent_take_scratch(struct pass *pass, const struct layer *layer);
void recurrent_measure(struct pass *pass, const struct layer *layer);

/* The [rows, value_heads] columns of `inputs` that hold the decays, or DeltaNet's betas. */
struct rows recurrent_decays(const struct layer *layer, struct rows inputs);
struct rows recurrent_betas(const struct layer *layer, struct rows inputs);

/* Computes `outputs` from `inputs` for each run of the pass, and advances the sequences' working states. */
bool recurrent_scan(struct pass *pass, const struct layer *layer, const struct recurrent_scratch *s);

/* Sets the working state of all layers to the state after tentative row `last`, from the log. */
bool recurrent_replay(struct model *model, struct sequence *sequence, int32_t last, sl_error *error);
