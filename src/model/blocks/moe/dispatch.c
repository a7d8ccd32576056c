/* Getting a layer's experts run, wherever their weights are.
 *
 * On the CPU each batch of experts runs as the store delivers it.
 *
 * A GPU routes by itself, reports its picks to the host, and goes straight on to the experts in its table.
 * The host then sees to the misses: it uploads some, and the CPU runs the others. When the GPU has all of a
 * layer's experts there is no report, and the host never waits. */
#include "model/blocks/moe/moe.h"

#include <math.h>

/* On the CPU a long batch would leave the disk idle. */
enum { CPU_BATCH = 16 };

void dispatch_begin(struct dispatch *d, struct pass *pass, const struct layer *layer,
                    const struct moe_scratch *s, struct matmul_input *input)
{
    *d =
        (struct dispatch){pass, layer, s, moe_expert_shape(pass, layer, pass->model->vectors), .run = s->run};
    d->run.shape = &d->shape;
    d->run.input = input;
    if (!pass->device->caps.own_memory)
        return;
    struct expert_loader *loader = store_experts(pass->model->store);
    d->has_all = loader_has_group(loader, layer->moe.group);
    if (d->has_all || pass->count <= FEW_ROWS)
        d->table = loader_publish(loader, layer->moe.group);
    if (!d->has_all)
        cpu_share_begin(d);
}

/* The routing as the host has it. */
static struct routing host_routing(const struct dispatch *d)
{
    if (!d->pass->device->caps.own_memory)
        return d->run.routing;
    return d->shares ? d->cpu_run.routing : d->scratch->report;
}

static void request(struct dispatch *d)
{
    struct expert_loader *loader = store_experts(d->pass->model->store);
    struct routing routing = host_routing(d);
    struct expert_counts before = loader->counts;
    loader_request(loader, d->layer->moe.group, (const uint32_t *)routing.ids, routing.rows, routing.top_k);
    if (d->shares)
        cpu_share_choose(d);
    uint64_t experts = loader->counts.uses - before.uses - (loader->counts.offloaded - before.offloaded);
    work_count_experts(&d->pass->device->done, &d->shape, (uint32_t)experts,
                       routing_assignments(routing) - d->cpu_assignments);
}

void dispatch_route(struct dispatch *d)
{
    struct pass *pass = d->pass;
    struct device *device = pass->device;
    struct route route = router_prepare(pass, d->layer, d->scratch, d->run.routing);
    if (device->caps.own_memory && !d->has_all)
        route.host_ids = model_host_on_device(pass->model, host_routing(d).ids);
    if (d->shares && d->shape.weighs_inputs)
        route.host_weights = model_host_on_device(pass->model, host_routing(d).weights);
    if (d->shares && pass->count <= FEW_ROWS) {
        route.inputs = d->run.input->rows;
        route.host_inputs = model_rows_on_device(pass->model, d->cpu_input.rows);
    }
    d->reported = device->route(device, &route);
    if (d->table) {
        struct expert_run hits = d->run;
        hits.table = d->table;
        device->run_experts(device, &hits);
    }
    if (!device->caps.own_memory) {
        request(d);
        loader_advance(store_experts(pass->model->store));
    }
}

/* The first poll submits the GPU's work. With few rows the CPU's last batch holds the GPU up, so this thread
 * helps with it. With many, it has the link to keep busy. */
static bool await_report(struct dispatch *d)
{
    struct pass *pass = d->pass;
    for (bool reported = false;;) {
        if (!pass->device->poll(pass->device, d->reported, &reported, pass->error))
            return false;
        if (pass->count <= FEW_ROWS && pass->mailbox) {
            offload_promote(store_offload(pass->model->store));
            moe_finish_cpu(pass);
        }
        if (reported)
            break;
        store_work_in_background(pass->model->store);
    }
    moe_finish_cpu(pass);
    return true;
}

/* Only the GPU knows how many different experts the rows picked. This counts the mean for random picks. */
static void count_unreported(struct dispatch *d)
{
    struct routing routing = d->run.routing;
    double unpicked = pow(1 - (double)routing.top_k / routing.experts, routing.rows);
    uint32_t experts = (uint32_t)lrint(routing.experts * (1 - unpicked));
    loader_count_hits(store_experts(d->pass->model->store), experts);
    work_count_experts(&d->pass->device->done, &d->shape, experts, routing_assignments(routing));
}

bool dispatch_request(struct dispatch *d)
{
    if (!d->pass->device->caps.own_memory)
        return true;
    if (d->has_all) {
        count_unreported(d);
        return true;
    }
    if (!await_report(d))
        return false;
    request(d);
    bool started;
    if (!cpu_share_advance(d, &started))
        return false;
    loader_advance(store_experts(d->pass->model->store));
    return true;
}

bool dispatch_finish(struct dispatch *d)
{
    struct pass *pass = d->pass;
    struct store *store = pass->model->store;
    struct expert_loader *loader = store_experts(store);
    struct loaded_expert experts[EXPERT_BATCH];
    struct expert_run batch = d->run;
    batch.list = experts;
    for (bool started = false; loader->wanted_count || cpu_share_is_waiting(d);) {
        if (!cpu_share_advance(d, &started))
            return false;
        batch.count = 0;
        if (loader->wanted_count &&
            !loader_collect(loader, experts, pass->device->caps.asynchronous ? EXPERT_BATCH : CPU_BATCH,
                            &batch.count, pass->error))
            return false;
        if (batch.count) {
            pass->device->run_experts(pass->device, &batch);
            store_return(store);
        } else if (!started && loader->source->in_flight) {
            loader->source->wait(loader->source);
        } else if (!started && d->shares) {
            device_finish(pass->model->cpu);
        }
    }
    return true;
}
