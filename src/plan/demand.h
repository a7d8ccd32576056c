/* What one token asks of the kernels, counted from a model's headers. */
#pragma once

#include "model/layout.h"

struct demand {
    /* Weights by type: that every row meets, that a row with logits does, and of one expert in each layer. */
    double dense[DTYPE_LIMIT], output[DTYPE_LIMIT], expert[DTYPE_LIMIT];
    uint32_t expert_layers, attention_layers[REACHES];
    double state; /* floats that recurrences read and write */
};

struct demand demand_of(const struct blueprint *blueprint);
