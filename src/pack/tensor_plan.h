/* The tensors to write: where each one's weights lie in the checkpoint, how they change, and where they go.
 */
#pragma once

#include "pack/metadata.h"
#include "pack/recipe.h"

/* Reorders Gated DeltaNet's value heads from the checkpoint's [key_heads, group] to GGUF's [group,
 * key_heads]. They are the rows or columns from `first` on. A `head_dim` of 0 changes nothing. */
struct head_order {
    uint32_t first, head_dim, key_heads, group;
    bool of_columns;
};

enum weight_transform { TRANSFORM_NONE, TRANSFORM_ADD_ONE, TRANSFORM_NEGATIVE_EXP };

/* An output tensor of [stack, rows, columns]. A vector is a matrix of one column. */
struct packed_tensor {
    struct tensor_key source;
    enum dtype from, to;
    uint32_t stack, rows, columns;
    /* Matrix i starts `start + i * stride` weights into the source. With no stride, it is expert i's own
     * tensor. */
    uint64_t start, stride;
    /* If not zero, the source alternates the rows of `interleave` matrices. It is then transposed, or in
     * MXFP4. */
    uint32_t interleave, interleave_index;
    bool transposed;
    struct head_order order;
    enum weight_transform transform;
    uint64_t offset; /* from the end of the header */
};

struct tensor_plan {
    struct tensor_names source;
    struct ARRAY_OF(struct packed_tensor) tensors;
    struct rope_divisors divisors[DIVISOR_TENSOR_LIMIT]; /* computed, not read from the checkpoint */
    uint64_t divisor_offsets[DIVISOR_TENSOR_LIMIT];
};

/* Fills in a zeroed plan, and lists its tensors in the header. The layout must outlive the plan. The caller
 * frees `tensors`, even after a failure. */
bool tensor_plan_make(struct tensor_plan *plan, const struct model_layout *layout,
                      const struct pack_arch *arch, const struct quant_recipe *recipe,
                      struct gguf_writer *writer, sl_error *error);
