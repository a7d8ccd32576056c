/* What a block uses to find its weights. Each call checks a tensor's type and shape and adds it to the
 * blueprint. The first problem sticks, so a block binds on without checking. */
#pragma once

#include "model/layout.h"
#include "model/names.h"
#include "model/tensors.h"

struct binder {
    struct model_layout *layout;
    const struct model_config *config;
    struct tensor_names names;
    uint32_t layer;
    sl_error *error;
    bool failed;
    bool *taken; /* for each of the catalog's tensors, whether it is bound or known to be spare */
};

/* NULL, without an error, when the model has no such tensor. */
const struct tensor *bind_optional(const struct binder *binder, enum tensor_role role, uint32_t expert);

/* Accounts for a tensor, which may be NULL, that is used without being bound or is known to be spare. */
void bind_take(struct binder *binder, const struct tensor *tensor);
/* The same for a role's weights and bias, where the model has them. */
void bind_take_role(struct binder *binder, enum tensor_role role);
bool bind_has_taken(const struct binder *binder, const struct tensor *tensor);

/* NULL after an error. */
const struct tensor *bind_required(struct binder *binder, enum tensor_role role, uint32_t expert);

/* Whether the tensor, which may be NULL, is `stack` matrices of this shape in a supported type. */
bool bind_check(struct binder *binder, const struct tensor *tensor, uint64_t stack, uint64_t rows,
                uint64_t columns);

/* Bind matrices in the order in which a pass uses them: the store reads ahead in that order. Each comes with
 * its bias if it has one. */
struct matrix bind_matrix(struct binder *binder, enum tensor_role role, uint32_t rows, uint32_t columns);
/* The same for the rows from `first` on of a tensor that has `total`. */
struct matrix bind_rows(struct binder *binder, enum tensor_role role, uint32_t total, uint32_t first,
                        uint32_t rows, uint32_t columns);
/* A stack of matrices as one, with none of them cut by a slab. The tensor may hold them as one too. */
struct matrix bind_stack(struct binder *binder, enum tensor_role role, uint32_t stack, uint32_t rows,
                         uint32_t columns);
void bind_require_bias(struct binder *binder, enum tensor_role role);

/* A row for each token, read one at a time. */
const struct tensor *bind_table(struct binder *binder, enum tensor_role role, uint32_t columns);

struct vector bind_vector(struct binder *binder, enum tensor_role role, uint32_t length);
/* The same, which GGUF stores as a row for each of its groups. */
struct vector bind_groups(struct binder *binder, enum tensor_role role, uint32_t groups, uint32_t length);
struct vector bind_constant(struct binder *binder, float value, uint32_t length);
struct vector bind_norm(struct binder *binder, enum tensor_role role, uint32_t length);
struct vector bind_convolution(struct binder *binder, enum tensor_role role, uint32_t columns, uint32_t taps);

/* The biases of a stack of matrices. With two `ways`, the even ones of all come first and then the odd ones.
 */
struct vector bind_biases(struct binder *binder, enum tensor_role role, uint32_t stack, uint32_t rows,
                          uint32_t ways);
