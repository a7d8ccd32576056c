/* What all back ends share of a mixture of experts. */
#include "backend/device.h"

/* A stable counting sort. */
void routing_sort(struct routing routing, const bool *chosen)
{
    const uint32_t *ids = (const uint32_t *)routing.ids;
    struct sorted_assignments sorted = routing_sorted(routing);
    memset(sorted.offsets, 0, (routing.experts + 1) * sizeof *sorted.offsets);
    for (uint32_t i = 0; i < routing_assignments(routing); i++)
        sorted.offsets[ids[i]] += !chosen || chosen[ids[i]];
    for (uint32_t expert = 0; expert < routing.experts; expert++)
        sorted.offsets[expert + 1] += sorted.offsets[expert];
    for (uint32_t i = routing_assignments(routing); i--;)
        if (!chosen || chosen[ids[i]]) {
            sorted.places[i] = --sorted.offsets[ids[i]];
            sorted.order[sorted.places[i]] = i;
        } else {
            sorted.places[i] = NOT_PLACED;
        }
}

bool expert_is_portable(const struct expert_shape *shape)
{
    bool portable = !shape->transposed;
    for (unsigned matrix = 0; matrix < EXPERT_MATRICES; matrix++)
        portable &= !expert_has_matrix(shape, matrix) || !dtype_is_float(shape->types[matrix]);
    return portable;
}

uint32_t expert_inner_width(const struct expert_shape *shape)
{
    bool in_floats = shape->transposed || dtypes[shape->types[EXPERT_DOWN]].block_length == 1;
    return in_floats ? shape->inner_size : quantized_width(shape->inner_size);
}

static uint32_t outputs_of(const struct expert_shape *shape, unsigned matrix)
{
    if (matrix == EXPERT_DOWN)
        return shape->width;
    return shape->gate == GATE_SEPARATE ? shape->inner_size : expert_gate_up(shape).width;
}

struct weights expert_weights(const struct expert_shape *shape, const struct loaded_expert *expert,
                              unsigned matrix)
{
    uint32_t inputs = matrix == EXPERT_DOWN ? shape->inner_size : shape->width;
    uint32_t outputs = outputs_of(shape, matrix);
    return weights_in(expert->data + matrix, EXPERT_MATRICES, shape->types[matrix], shape->groupings[matrix],
                      shape->transposed ? inputs : outputs, shape->transposed ? outputs : inputs);
}

struct rows expert_projection(const struct expert_run *run, unsigned matrix)
{
    uint32_t first = matrix == EXPERT_UP ? expert_gate_up(run->shape).up_offset : 0;
    return rows_columns(run->gate_up, first, outputs_of(run->shape, matrix));
}

void work_count_experts(sl_work *done, const struct expert_shape *shape, uint32_t experts,
                        uint32_t assignments)
{
    for (unsigned matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
        if (!expert_has_matrix(shape, matrix))
            continue;
        struct weights weights = expert_weights(shape, &(struct loaded_expert){0}, matrix);
        work_count_matmul(done, weights, assignments,
                          shape->transposed || dtypes[weights.type].block_length == 1);
        done->memory_bytes += experts * weights_bytes(weights) - weights_bytes(weights);
    }
}
