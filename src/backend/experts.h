/* The arguments of a mixture of experts: routing, the experts' MLPs, and the sum of their outputs.
 *
 * An assignment is one row's pick of one expert. Pick i of row r is assignment r * top_k + i.
 *
 * An expert whose weights are quantized has one definition: the rounding of its input, its matmuls, its
 * biases and its activation. So its output has the same bits on every device. */
#pragma once

#include "backend/activations.h"
#include "backend/recurrence.h"
#include "base/dtype.h"

/* Routing */

enum router_kind { ROUTER_SOFTMAX, ROUTER_SIGMOID, ROUTER_SQRT_SOFTPLUS };

enum { EXPERT_LIMIT = 1 << 14, ACTIVE_EXPERT_LIMIT = 256, EXPERT_GROUP_LIMIT = 256 };

/* A row picks the experts with the largest score + bias. The lower number wins a tie. */
struct router {
    enum router_kind kind;
    bool normalizes; /* the picked experts' weights are scaled to a sum of one */

    /* These do not apply to ROUTER_SOFTMAX. */
    float scale;        /* of the weights */
    const buffer *bias; /* [experts], or NULL */
    /* If not zero, a row picks only within its best groups. A group scores the sum of its two best. */
    uint32_t groups, active_groups;
};

/* For the routers that score each expert by itself. */
HOST_DEVICE float router_score(enum router_kind kind, float logit)
{
    return kind == ROUTER_SIGMOID ? 1 / (1 + expf(-logit)) : sqrtf(softplus(logit));
}

struct routing {
    uint32_t rows, top_k, experts;
    buffer *ids;       /* u32 [rows, top_k], best first */
    buffer *weights;   /* [rows, top_k] */
    buffer *workspace; /* routing_workspace_bytes */
};

static inline uint32_t routing_assignments(struct routing routing)
{
    return routing.rows * routing.top_k;
}

struct route {
    struct router router;
    struct rows logits;  /* [rows, experts]; they are overwritten */
    struct rows choices; /* [rows, experts] of scratch, unless the router is a softmax */
    struct routing routing;
    bool preset; /* the ids are there already, and only the weights are wanted */

    /* An asynchronous device also copies these to pinned memory, if they are not NULL. */
    buffer *host_ids, *host_weights;
    struct rows inputs, host_inputs;
};

#define NOT_PLACED UINT32_MAX

/* The workspace of a routing in the host's memory: its assignments, sorted by expert. The CPU keeps an
 * assignment's intermediate results and its output in the row of its place. */
struct sorted_assignments {
    uint32_t *offsets; /* [experts + 1]: the place of each expert's first assignment */
    uint32_t *order;   /* the assignment in each place */
    uint32_t *places;  /* the place of each assignment, or NOT_PLACED */
};

static inline uint64_t routing_workspace_bytes(struct routing routing)
{
    return sizeof(uint32_t) * (routing.experts + 1 + 2 * (uint64_t)routing_assignments(routing));
}

static inline struct sorted_assignments routing_sorted(struct routing routing)
{
    uint32_t *offsets = (uint32_t *)routing.workspace, *order = offsets + routing.experts + 1;
    return (struct sorted_assignments){offsets, order, order + routing_assignments(routing)};
}

/* Fills in that workspace. If `chosen`, [experts], is not NULL, the other experts' assignments are left out.
 */
void routing_sort(struct routing routing, const bool *chosen);

/* Experts */

/* An expert's matrices, in the order in which the store lists them. */
enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_MATRICES, EXPERT_RANGES = (int)PLANES * EXPERT_MATRICES };

/* An expert whose bytes are in memory. */
struct loaded_expert {
    uint32_t expert;                   /* its number within the layer */
    const buffer *data[EXPERT_RANGES]; /* [PLANES, EXPERT_MATRICES] */
};

enum gate_layout {
    GATE_SEPARATE,
    GATE_NONE,        /* the activation takes `up` as the gate too */
    GATE_INTERLEAVED, /* the gate's matrix gives both, alternating, and the up's is empty */
    GATE_HALVES,      /* likewise, one after the other */
};

/* What a layer's experts have in common. With a weight w for each assignment, or 1:
 *
 *     inner = activation(w * gate(x) + gate bias, w * up(x) + up bias)    [inner_size]
 *     output = down(inner)                                                [width] */
struct expert_shape {
    uint32_t width, inner_size;
    enum dtype types[EXPERT_MATRICES];
    struct grouping groupings[EXPERT_MATRICES];
    enum gate_layout gate;
    bool transposed; /* the matrices are stored as [inputs, outputs] */
    bool weighs_inputs;
    struct mlp_activation activation;
    const buffer *biases[2]; /* of the gate and the up: [experts, inner_size], or NULL */
};

static inline bool expert_has_matrix(const struct expert_shape *shape, unsigned matrix)
{
    if (matrix == EXPERT_UP)
        return shape->gate == GATE_SEPARATE || shape->gate == GATE_NONE;
    return matrix == EXPERT_DOWN || shape->gate != GATE_NONE;
}

/* Gate and up lie in one row. Column c of the gate is at step * c, and that of the up `up_offset` later. */
struct gate_up_layout {
    uint32_t width, step, up_offset;
};

static inline struct gate_up_layout expert_gate_up(const struct expert_shape *shape)
{
    uint32_t size = shape->inner_size;
    if (shape->gate == GATE_NONE)
        return (struct gate_up_layout){size, 1, 0};
    if (shape->gate == GATE_INTERLEAVED)
        return (struct gate_up_layout){2 * size, 2, 1};
    return (struct gate_up_layout){2 * size, 1, size};
}

/* Whether the experts' outputs have the same bits on every device. Tensor cores sum floats in their own way.
 */
bool expert_is_portable(const struct expert_shape *shape);

/* The floats that hold one `inner`, quantized if the down matrix takes it so. */
uint32_t expert_inner_width(const struct expert_shape *shape);

/* One of an expert's matrices as it is stored. */
struct weights expert_weights(const struct expert_shape *shape, const struct loaded_expert *expert,
                              unsigned matrix);

enum { EXPERT_BATCH = 64 };

/* Runs some of the experts over the rows that picked them. Each device has its own order for the rows of the
 * three arrays, which have one for each assignment. */
struct expert_run {
    const struct expert_shape *shape;
    struct routing routing;
    struct matmul_input *input; /* [rows, width] */
    struct rows gate_up, inner, outputs;

    /* The experts are either a host array of up to EXPERT_BATCH, or, on a device with memory of its own, a
     * table there: a loaded_expert for each of the layer's, with zeros for those that are to be left out. */
    const struct loaded_expert *list;
    uint32_t count;
    const buffer *table;

    /* If this is not NULL, the CPU's threads work in the background and then raise it. Until device_finish,
     * the arrays are in use and the device takes no other operation. */
    struct host_flag *done;
};

/* The columns of `gate_up` that the gate's matrix or the up's gives. */
struct rows expert_projection(const struct expert_run *run, unsigned matrix);

/* output[r] = the sum over r's assignments, in order, of weight * ((outputs[assignment] + bias) * scale).
 * It may overwrite `outputs`. */
struct moe_combine {
    struct rows output, outputs;
    struct routing routing;
    bool weighted;
    const buffer *biases, *scales; /* [experts, width] and [experts], or NULL */

    /* For an asynchronous device, the outputs that the CPU makes, all in pinned memory; or NULL. They are as
     * a routing's `places` has them. With a struct host_flag the device waits until that is raised. */
    struct rows host_outputs;
    const buffer *host_places, *host_done;
};
