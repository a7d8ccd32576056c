/* The tensors of MLPs and experts. */
#include "pack/lister.h"

/* The roles of up and down follow that of the gate. */
static void list_mlp(struct lister *l, const struct mlp_weights *w, enum tensor_role gate)
{
    if (l->config->mlp.fused_gate_up) {
        struct matrix both = w->gate;
        both.rows += w->up.rows;
        list_matrix(l, TENSOR_GATE_UP, both);
    } else {
        list_matrix(l, gate, w->gate);
        list_matrix(l, gate + 1, w->up);
    }
    list_matrix(l, gate + 2, w->down);
}

/* However the checkpoint has them, they become a stack. Each expert's source has `parts` matrices. */
static void list_stack(struct lister *l, enum tensor_role role, struct entry entry, uint32_t part,
                       uint32_t parts)
{
    const struct model_config *cfg = l->config;
    const struct tensor *first = list_find(l, entry.source.role);
    uint64_t weights = (uint64_t)entry.rows * entry.columns;
    entry.stack = cfg->moe.experts;
    entry.stride = first->rank == 3 ? parts * weights : 0;
    if (cfg->moe.transposed) {
        entry.ways = parts;
        entry.way = part;
        entry.transposed = first->type != DTYPE_FP4;
    } else {
        entry.start = part * weights;
    }
    list_entry(l, role, entry, (uint32_t[]){entry.stack, entry.rows, entry.columns}, 3);
    if (!cfg->moe.biases)
        return;
    /* Those of all the experts are one column, in which gate and up alternate as their matrices' columns do.
     */
    struct entry biases = entry;
    biases.source.bias = true;
    biases.transposed = cfg->moe.transposed;
    biases.rows *= biases.stack;
    biases.stack = biases.columns = 1;
    list_entry(l, role, biases, (uint32_t[]){entry.stack, entry.rows}, 2);
}

static void list_stacks(struct lister *l)
{
    const struct model_config *cfg = l->config;
    uint32_t inner = cfg->moe.intermediate_size, outer = expert_row_width(&cfg->moe, cfg->hidden_size);
    bool fused = list_find(l, TENSOR_EXPERTS_GATE_UP);
    if (fused && l->form->takes & FORM_FUSED_EXPERTS) {
        list_stack(l, TENSOR_EXPERTS_GATE_UP, entry_of(TENSOR_EXPERTS_GATE_UP, 2 * inner, outer), 0, 1);
    } else {
        for (unsigned part = cfg->mlp.form == MLP_GATED ? EXPERT_GATE : EXPERT_UP; part <= EXPERT_UP;
             part++) {
            enum tensor_role role = TENSOR_EXPERTS_GATE + part;
            list_stack(l, role, entry_of(fused ? TENSOR_EXPERTS_GATE_UP : role, inner, outer),
                       fused ? part : 0, fused ? 2 : 1);
        }
    }
    list_stack(l, TENSOR_EXPERTS_DOWN, entry_of(TENSOR_EXPERTS_DOWN, outer, inner), 0, 1);
}

static void list_experts(struct lister *l, const struct moe_weights *w)
{
    bool own_norms = l->config->moe.own_norms;
    list_matrix(l, TENSOR_ROUTER, w->router);
    list_vector(l, TENSOR_SCORE_CORRECTION_BIAS, w->e_score_correction_bias);
    list_mlp(l, &w->shared, own_norms ? TENSOR_GATE : TENSOR_SHARED_GATE);
    if (w->shared_weight.rows) /* a vector in GGUF */
        list_entry(l, TENSOR_SHARED_WEIGHT, entry_of(TENSOR_SHARED_WEIGHT, w->shared_weight.columns, 1),
                   &w->shared_weight.columns, 1);
    list_matrix(l, TENSOR_MOE_LATENT_IN, w->latent_in);
    list_matrix(l, TENSOR_MOE_LATENT_OUT, w->latent_out);
    if (own_norms) {
        list_vector(l, TENSOR_ROUTER_NORM, w->router_norm);
        list_vector(l, TENSOR_EXPERTS_NORM, w->norm);
        list_vector(l, TENSOR_EXPERTS_POST_NORM, w->post_norm);
        list_vector(l, TENSOR_SHARED_POST_NORM, w->shared_post_norm);
        list_vector(l, TENSOR_EXPERTS_SCALE, w->scales);
    }
    list_stacks(l);
}

void list_feed_forward(struct lister *l, const struct layer *layer)
{
    if (layer->config->blocks[FEED_FORWARD] == BLOCK_MOE)
        list_experts(l, &layer->moe);
    else if (layer->config->blocks[FEED_FORWARD] == BLOCK_MLP)
        list_mlp(l, &layer->mlp, TENSOR_GATE);
}
