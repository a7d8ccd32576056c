/* What one token asks of the kernels, counted from a model's headers. */
#pragma once

#include "model/layout.h"

struct model_work {
    /* Weights by type: that every row meets, that a row with logits does, and of one expert in each layer. */
    double dense[DTYPE_LIMIT], output[DTYPE_LIMIT], expert[DTYPE_LIMIT];
    uint32_t expert_layers, attention_layers[ATTN_KINDS];
    double state; /* floats that recurrences read and write */
};

struct model_work model_work_of(const struct model_layout *layout);
