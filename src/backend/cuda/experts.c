/* The GPU's mixtures of experts. The kernels read the routing and find the experts' weights by themselves, so
 * the host need not know which experts were picked. An assignment's results lie in the row of its number. */
#include "backend/cuda/matmul.h"

#include <string.h>

static fence cuda_route(struct device *device, const struct route *route)
{
    struct cuda_device *cuda = cuda_of(device);
    struct route_args args = {*route, .finished = cuda->finished_blocks};
    chain_end(cuda);
    if (route->host_ids)
        args.signal = queue_signal(cuda, cuda->queue.enqueued + 1);
    queue_launch(cuda, KERNEL_route_rows, (struct launch_grid){route->routing.rows, 1, 1}, &args);
    return args.signal.serial;
}

/* A list becomes a table that lasts for one run. */
static const buffer *upload_table(struct cuda_device *cuda, const struct expert_run *run)
{
    uint64_t bytes = run->routing.experts * sizeof *run->list;
    cuda->listed.count = 0;
    if (!ARRAY_RESERVE(&cuda->listed, run->routing.experts, &cuda->failure))
        return cuda->workspace;
    memset(cuda->listed.items, 0, bytes);
    for (uint32_t i = 0; i < run->count; i++)
        cuda->listed.items[run->list[i].expert] = run->list[i];
    cuda_write(&cuda->device, cuda->workspace, cuda->listed.items, bytes);
    return cuda->workspace;
}

struct expert_launch {
    const struct expert_run *run;
    struct matmul_list list;
    struct matmul_args matmuls[EXPERT_MATRICES];
    enum kernel kernels[EXPERT_MATRICES];
    uint32_t tiles;
};

/* The workspace has any such table, then the order, then the tiles. */
static void sort_assignments(struct cuda_device *cuda, struct expert_launch *launch)
{
    const struct expert_run *run = launch->run;
    struct expert_groups *groups = &launch->list.groups;
    uint32_t assignments = routing_assignments(run->routing), tile_inputs = launch->list.tile_inputs;
    launch->tiles = assignments / tile_inputs + MIN(run->table ? groups->experts : run->count, assignments);
    uint64_t order = groups->experts * sizeof *groups->table, tiles = order + assignments * sizeof(uint32_t);
    if (tiles + launch->tiles * sizeof *groups->tiles > WORKSPACE_BYTES || launch->tiles > GRID_LIMIT)
        error_set(&cuda->failure, SL_ERROR_UNSUPPORTED,
                  "a pass is too large for the GPU; lower --prefill-chunk");
    groups->order = (const uint32_t *)buffer_at(cuda->workspace, order);
    groups->tiles = (const struct expert_tile *)buffer_at(cuda->workspace, tiles);
    queue_launch_shared(cuda, KERNEL_sort_assignments, (struct launch_grid){1, 1, 1},
                        groups->experts * (uint32_t)sizeof(uint32_t),
                        &(struct sort_args){*groups, assignments, tile_inputs, launch->tiles});
}

/* Launches the matrices from `first` to `last`, together where they take the same kernel. */
static void launch_matrices(struct cuda_device *cuda, struct expert_launch *launch, unsigned first,
                            unsigned last)
{
    for (unsigned matrix = first, count = 0; matrix <= last; matrix++) {
        launch->list.matmuls[count++] = launch->matmuls[matrix];
        if (matrix < last && launch->kernels[matrix + 1] == launch->kernels[matrix])
            continue;
        matmul_launch(cuda, launch->kernels[matrix], &launch->list, count, launch->tiles);
        launch->list.groups.settled = true;
        count = 0;
    }
}

/* A matvec of quantized weights makes its own input from the gate and the up. */
static void activate(struct cuda_device *cuda, struct expert_launch *launch)
{
    const struct expert_run *run = launch->run;
    struct matmul_args *down = &launch->matmuls[EXPERT_DOWN];
    if (launch->kernels[EXPERT_DOWN] == KERNEL_matvec_quantized) {
        down->input = (const uint8_t *)run->gate_up.data;
        down->input_bytes = run->gate_up.stride * (uint32_t)sizeof(float);
        down->input_form = INPUT_GATE_UP;
        return;
    }
    struct activate_args args = {launch->list.groups,
                                 launch->list.inner,
                                 run->gate_up,
                                 run->inner,
                                 .quantizes = launch->kernels[EXPERT_DOWN] == KERNEL_matmul_quantized,
                                 .one_scale = has_super_blocks(down->weights.terms)};
    uint64_t warps = run->inner.count * divide_up(args.inner.size, SUPER_COLUMNS);
    queue_launch(cuda, KERNEL_activate_experts,
                 (struct launch_grid){(uint32_t)divide_up(warps, THREADS_activate_experts / WARP), 1, 1},
                 &args);
    if (args.quantizes)
        matmul_use_quantized(down, run->inner);
}

/* While an expert has about one assignment, sorting them would save nothing. */
static void cuda_run_experts(struct device *device, const struct expert_run *run)
{
    struct cuda_device *cuda = cuda_of(device);
    const struct expert_shape *shape = run->shape;
    struct routing routing = run->routing;
    uint32_t assignments = routing_assignments(routing);
    bool few = assignments <= routing.experts || routing.rows <= 2;
    struct expert_launch launch = {
        run, .tiles = assignments,
        .list = {
            .tile_inputs = TILE_INPUTS,
            .fan_out = routing.top_k,
            .groups = {(const struct loaded_expert *)(run->table ? run->table : upload_table(cuda, run)),
                       (const uint32_t *)routing.ids, .experts = routing.experts},
            .inner = {shape->activation,
                      expert_gate_up(shape),
                      shape->inner_size,
                      {(const float *)shape->biases[EXPERT_GATE], (const float *)shape->biases[EXPERT_UP]},
                      shape->weighs_inputs ? (const float *)routing.weights : NULL}}};
    for (unsigned matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
        if (!expert_has_matrix(shape, matrix))
            continue;
        bool is_down = matrix == EXPERT_DOWN;
        struct weights weights = expert_weights(shape, &(struct loaded_expert){0}, matrix);
        struct matmul_args *args = &launch.matmuls[matrix];
        *args = matmul_args_of(cuda, &weights, is_down ? run->inner : run->input->rows,
                               is_down ? run->outputs : expert_projection(run, matrix));
        args->matrix = (uint8_t)matrix;
        enum kernel kernel = launch.kernels[matrix] = matmul_kernel(&args->weights, shape->transposed, few);
        if (!is_down)
            matmul_quantize(cuda, args, kernel, run->input);
        /* Some experts get several times the mean. */
        uint32_t tile_inputs = matmul_tile_inputs(cuda, kernel, args, 4 * assignments / routing.experts);
        launch.list.tile_inputs = MIN(launch.list.tile_inputs, tile_inputs);
    }
    if (!few)
        sort_assignments(cuda, &launch);
    launch_matrices(cuda, &launch, expert_has_matrix(shape, EXPERT_GATE) ? EXPERT_GATE : EXPERT_UP,
                    expert_has_matrix(shape, EXPERT_UP) ? EXPERT_UP : EXPERT_GATE);
    activate(cuda, &launch);
    launch.list.fan_out = 1;
    launch_matrices(cuda, &launch, EXPERT_DOWN, EXPERT_DOWN);
    /* The host goes on to wait for the next batch's weights. */
    if (!run->table)
        queue_submit(cuda);
}

void cuda_provide_experts(struct device *device)
{
    device->route = cuda_route;
    device->run_experts = cuda_run_experts;
}
