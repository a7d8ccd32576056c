/* The tensors to write: where each one's weights lie in the checkpoint, and where they go. */
#pragma once

#include "format/gguf_writer.h"
#include "model/blueprint.h"
#include "pack/form.h"
#include "pack/mixture.h"

struct entry {
    struct tensor_key key;
    const char *source_name;
    enum dtype from, to;
    uint32_t stack, rows, columns; /* a vector is one column */
    struct range range;            /* of a lone matrix */
    const struct bundle *experts;  /* or of each in a stack, as the range `part` of a bundle */
    unsigned part;
    uint64_t offset; /* from the header's end */
};

struct manifest {
    struct ARRAY_OF(struct entry) entries; /* in the order in which a pass uses them */
    float divisors[HEAD_SIZE_LIMIT / 2];   /* the one tensor that the checkpoint does not hold */
    uint32_t divisor_count;
    uint64_t divisor_offset;
};

/* Fills in a zeroed manifest, which refers to the blueprint, and lists its tensors in the header. The caller
 * frees its entries, after a failure too. */
bool manifest_make(struct manifest *manifest, const struct blueprint *blueprint, const struct form *form,
                   const struct mixture *mixture, struct gguf_writer *writer, sl_error *error);
