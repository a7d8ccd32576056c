/* What lists a model's tensors in a manifest. The blueprint has checked their shapes. The first problem
 * sticks. */
#pragma once

#include "pack/manifest.h"

struct lister {
    struct manifest *manifest;
    const struct model_layout *layout;
    const struct model_config *config;
    const struct form *form;
    const struct mixture *mixture;
    struct gguf_writer *writer;
    uint32_t layer;
    sl_error *error;
    bool failed;
};

/* The checkpoint's tensor in the present layer, or NULL. */
const struct tensor *list_find(const struct lister *lister, enum tensor_role role);

/* These three pass over what is empty. A matrix comes with its bias. */
void list_vector(struct lister *lister, enum tensor_role role, struct vector vector);
void list_matrix(struct lister *lister, enum tensor_role role, struct matrix matrix);
void list_tiled(struct lister *lister, enum tensor_role role, struct matrix matrix, struct tiling tiling);

void list_bias(struct lister *lister, enum tensor_role role, uint32_t length);

/* For a tensor that changes its role, its layout or its values. Start from entry_of. */
void list_entry(struct lister *lister, enum tensor_role role, struct entry entry, const uint32_t *shape,
                uint32_t rank);

static inline struct entry entry_of(enum tensor_role source, uint32_t rows, uint32_t columns)
{
    return (struct entry){.source.role = source, .stack = 1, .rows = rows, .columns = columns};
}

/* The tensors of each half of a layer, but for its norms. */
void list_mixer(struct lister *lister, const struct layer *layer);
void list_feed_forward(struct lister *lister, const struct layer *layer);
