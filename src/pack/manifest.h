/* The tensors to write: where each one's weights lie in the checkpoint, and where they go. */
#pragma once

#include "model/layout.h"
#include "pack/mixture.h"
#include "pack/rope.h"

/* Value heads that the checkpoint groups by their key head, and that take the key heads in turn in GGUF. */
struct tiling {
    uint32_t first, head_dim, key_heads, group; /* a size of 0 for no change */
    bool of_columns;
};

enum change { CHANGE_NONE, CHANGE_ADD_ONE, CHANGE_NEGATIVE_EXP };

/* A stack of matrices, which is often of one. A vector is a matrix of one column. */
struct entry {
    struct tensor_key source;
    enum dtype from, to;
    uint32_t stack, rows, columns;
    /* In weights of the source. With no stride, each matrix is a tensor, as the expert of its number. */
    uint64_t start, stride;
    /* If not zero, the rows of so many matrices alternate. Such a source is transposed, or else in MXFP4. */
    uint32_t ways, way;
    bool transposed;
    struct tiling tiling;
    enum change change;
    uint64_t offset; /* from the header's end */
};

struct manifest {
    struct tensor_names source;
    struct ARRAY_OF(struct entry) entries;
    /* The tensors that the checkpoint does not hold. */
    struct divisors divisors[DIVISOR_LIST_LIMIT];
    uint64_t divisor_offsets[DIVISOR_LIST_LIMIT];
};

/* Fills in a zeroed manifest, which refers to the blueprint, and lists its tensors in the header. The caller
 * frees its entries, after a failure too. */
bool manifest_make(struct manifest *manifest, const struct model_layout *layout, const struct form *form,
                   const struct mixture *mixture, struct gguf_writer *writer, sl_error *error);
