/* The CPU's share of a GPU's experts. store/offload.h chooses it.
 *
 * The two meet in the mailbox, which is pinned memory that lasts for the whole pass. The GPU writes the
 * routing and the inputs there. The CPU's threads write the outputs and raise a flag, which the GPU waits
 * for. So the thread that runs the pass is free to enqueue the next layer meanwhile. */
#include "model/blocks/moe/moe.h"

/* The CPU takes at most this many assignments of a layer. More would take it far longer than any upload. */
enum { ASSIGNMENT_LIMIT = 1024 };

/* Returns the bytes that it took. Every layer has the flag first. */
static uint64_t take_mailbox(struct dispatch *d, const struct pass *pass, const struct layer *layer)
{
    const struct moe_config *cfg = &layer->config->moe;
    struct pass host = {pass->layout, pass->config, .count = pass->count,
                        .device_scratch.base = pass->mailbox};
    struct host_flag *done = (struct host_flag *)pass_bytes(&host, sizeof *done);
    d->cpu_run = moe_take_run(&host, layer, MIN(pass->count * cfg->active_experts, ASSIGNMENT_LIMIT));
    d->cpu_run.done = done;
    d->cpu_input = pass_input(&host, pass->count, expert_row_width(cfg, pass->config->hidden_size));
    return host.device_scratch.peak;
}

uint64_t moe_mailbox_bytes(const struct model_layout *layout, uint32_t rows)
{
    const struct pass pass = {layout, &layout->config, .count = rows};
    struct dispatch d;
    uint64_t bytes = 0;
    for (const struct layer *layer = layout->layers; layer < layout->layers + layout->config.layer_count;
         layer++)
        if (layer->config->blocks[FEED_FORWARD] == BLOCK_MOE) {
            uint64_t own = take_mailbox(&d, &pass, layer);
            bytes = MAX(bytes, own);
        }
    return bytes;
}

void cpu_share_begin(struct dispatch *d)
{
    d->shares = d->pass->mailbox && expert_is_portable(&d->shape);
    if (!d->shares)
        return;
    take_mailbox(d, d->pass, d->layer);
    d->cpu_shape = moe_expert_shape(d->pass, d->layer, d->pass->model->host_vectors);
    d->cpu_run.shape = &d->cpu_shape;
    d->cpu_run.input = &d->cpu_input;
}

void cpu_share_choose(struct dispatch *d)
{
    struct pass *pass = d->pass;
    struct routing routing = d->cpu_run.routing;
    const uint32_t *offsets = routing_sorted(routing).offsets;
    uint64_t row_bytes = sizeof(float) * d->shape.width;
    bool has_inputs = pass->count <= FEW_ROWS;
    routing_sort(routing, NULL);
    offload_split(store_offload(pass->model->store),
                  (struct offload_terms){offsets, d->cpu_run.outputs.count,
                                         .fixed_bytes = has_inputs ? 0 : pass->count * row_bytes,
                                         .row_bytes = row_bytes},
                  d->scratch->chosen);
    routing_sort(routing, d->scratch->chosen);
    d->cpu_assignments = offsets[routing.experts];
    if (!d->cpu_assignments || has_inputs)
        return;
    pass->device->copy_rows(pass->device, model_rows_on_device(pass->model, d->cpu_input.rows),
                            d->run.input->rows);
    device_finish(pass->device);
}

bool cpu_share_is_waiting(const struct dispatch *d)
{
    return d->cpu_assignments && store_offload(d->pass->model->store)->waiting;
}

static void finish_batch(struct pass *pass)
{
    device_finish(pass->model->cpu);
    offload_finish(store_offload(pass->model->store), ((const struct host_flag *)pass->mailbox)->time);
}

bool cpu_share_advance(struct dispatch *d, bool *started)
{
    struct pass *pass = d->pass;
    struct offload *offload = store_offload(pass->model->store);
    struct expert_run *run = &d->cpu_run;
    *started = false;
    if (!cpu_share_is_waiting(d) ||
        (offload->waiting < offload->taken_count && !atomic_load(&run->done->raised)))
        return true;
    finish_batch(pass);
    struct loaded_expert experts[EXPERT_BATCH];
    struct expert_run batch = *run;
    batch.list = experts;
    if (!offload_collect(offload, experts, &batch.count, pass->error))
        return false;
    *started = batch.count > 0;
    if (*started) {
        atomic_store(&run->done->raised, 0);
        pass->model->cpu->run_experts(pass->model->cpu, &batch);
    }
    return true;
}

/* The batch of a wide pass may take longer than a GPU should spin. */
void cpu_share_receive(const struct dispatch *d, struct moe_combine *combine)
{
    struct model *model = d->pass->model;
    if (!d->cpu_assignments)
        return;
    combine->host_outputs = model_rows_on_device(model, d->cpu_run.outputs);
    combine->host_places = model_host_on_device(model, routing_sorted(d->cpu_run.routing).places);
    if (d->pass->count <= FEW_ROWS && !d->pass->host_waits)
        combine->host_done = model_host_on_device(model, d->cpu_run.done);
    else
        device_finish(model->cpu);
}

void moe_finish_cpu(struct pass *pass)
{
    if (!pass->mailbox)
        return;
    finish_batch(pass);
    offload_release(store_offload(pass->model->store));
}
