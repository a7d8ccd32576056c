/* The CPU's experts. A batch of them is one job for the pool: first the bands of all the gates and ups, and
 * then those of the downs. The thread that ends an expert's last band of the first kind applies its
 * activation, which the bands of its down wait for.
 *
 * Threads claim the bands in order, from one counter. So a band waits only for bands that some thread holds.
 */
#include "backend/cpu/cpu.h"

#include <string.h>

enum { CACHE_LINE = 64 };

struct job_expert {
    alignas(CACHE_LINE) atomic_uint pending; /* its bands of gate and up, and then one for the activation */
    uint32_t expert, first, count;           /* its number, and the places of its assignments */
};

struct expert_job {
    struct product_queue queue;
    struct expert_shape shape;
    struct expert_run run;
    uint32_t product_count, first_down;
    struct cpu_product products[EXPERT_MATRICES * EXPERT_BATCH];
    uint8_t owners[EXPERT_MATRICES * EXPERT_BATCH]; /* each product's index in `experts` */
    struct job_expert experts[EXPERT_BATCH];
    alignas(CACHE_LINE) atomic_uint unfinished;
};

uint64_t cpu_expert_job_bytes(void)
{
    return sizeof(struct expert_job);
}

static enum input_format format_for(const struct expert_shape *shape, unsigned matrix)
{
    return shape->transposed ? INPUT_F32 : input_format(shape->types[matrix]);
}

/* Makes one assignment's `inner`, a super-block at a time. */
static void activate(const struct expert_job *job, uint32_t expert, uint32_t place)
{
    const struct kernel_set *kernels = job->queue.cpu->kernels;
    const struct expert_shape *shape = &job->shape;
    struct gate_up_layout layout = expert_gate_up(shape);
    struct routing routing = job->run.routing;
    enum input_format format = format_for(shape, EXPERT_DOWN);
    float *inner = row_at(job->run.inner, place);
    for (size_t first = 0; first < shape->inner_size; first += SUPER_BLOCK) {
        uint32_t width = (uint32_t)MIN(shape->inner_size - first, SUPER_BLOCK);
        float both[2][SUPER_BLOCK];
        for (size_t side = EXPERT_GATE; side <= EXPERT_UP; side++) {
            const float *from =
                row_at(job->run.gate_up, place) + side * layout.up_offset + first * layout.step;
            if (layout.step == 1)
                memcpy(both[side], from, width * sizeof *from);
            for (size_t c = 0; layout.step > 1 && c < width; c++)
                both[side][c] = from[c * layout.step];
            if (shape->weighs_inputs)
                kernels->scale(both[side], both[side],
                               ((const float *)routing.weights)[routing_sorted(routing).order[place]], NULL,
                               width);
            if (shape->biases[side])
                kernels->add(both[side],
                             (const float *)shape->biases[side] + (size_t)expert * shape->inner_size + first,
                             1, width);
        }
        cpu_activate_row(kernels, both[EXPERT_GATE], both[EXPERT_UP], width, shape->activation);
        if (format == INPUT_F32)
            memcpy(inner + first, both[EXPERT_UP], width * sizeof *inner);
        else
            kernels->quantize((struct q8_block *)inner + first / SUPER_BLOCK, both[EXPERT_UP], width, format);
    }
}

static void run_task(struct expert_job *job, const struct product_cursor *at)
{
    struct job_expert *owner = &job->experts[job->owners[at->product]];
    bool is_down = at->product >= job->first_down;
    if (is_down && atomic_load(&owner->pending))
        product_prefetch(&job->queue, at);
    for (unsigned spins = 1; is_down && atomic_load(&owner->pending); spins++)
        cpu_relax(spins);
    product_run(&job->queue, at);
    if (is_down || atomic_fetch_sub(&owner->pending, 1) > 2)
        return;
    for (uint32_t i = 0; i < owner->count; i++)
        activate(job, owner->expert, owner->first + i);
    atomic_store(&owner->pending, 0);
}

static void work(void *context, uint32_t index, unsigned thread)
{
    (void)index;
    struct expert_job *job = context;
    uint32_t done = 0;
    for (struct product_cursor at = {.thread = thread}; product_claim(&job->queue, &at); done++)
        run_task(job, &at);
    if (done && atomic_fetch_sub(&job->unfinished, done) == done && job->run.done)
        flag_raise(job->run.done);
}

static void add_product(struct expert_job *job, uint32_t index, unsigned matrix, struct rows input,
                        uint64_t task_bytes)
{
    const struct expert_run *run = &job->run;
    struct job_expert *owner = &job->experts[index];
    bool is_down = matrix == EXPERT_DOWN;
    struct cpu_product *product = &job->products[job->product_count];
    *product = (struct cpu_product){
        .weights = expert_weights(&job->shape, &run->list[index], matrix),
        .transposed = job->shape.transposed,
        .input = is_down ? rows_range(input, owner->first, owner->count) : input,
        .output =
            rows_range(is_down ? run->outputs : expert_projection(run, matrix), owner->first, owner->count),
        .assignments = is_down ? NULL : routing_sorted(run->routing).order + owner->first,
        .top_k = run->routing.top_k};
    job->owners[job->product_count++] = (uint8_t)index;
    job->queue.task_count = product_split(product, job->queue.task_count, task_bytes);
    if (!is_down)
        atomic_fetch_add_explicit(&owner->pending, product->end_task - product->first_task,
                                  memory_order_relaxed);
}

static void plan_job(struct expert_job *job)
{
    const struct expert_shape *shape = &job->shape;
    const struct expert_run *run = &job->run;
    const uint32_t *offsets = routing_sorted(run->routing).offsets;
    struct rows inputs[2] = {run->input->rows, run->input->rows};
    for (unsigned matrix = EXPERT_GATE; matrix <= EXPERT_UP; matrix++)
        if (expert_has_matrix(shape, matrix))
            inputs[matrix] = cpu_input_as(&job->queue.cpu->device, run->input, format_for(shape, matrix));

    sl_work work = {0};
    work_count_experts(&work, shape, run->count, 0);
    uint64_t task_bytes = product_task_bytes(job->queue.cpu, work.memory_bytes);
    job->product_count = 0;
    for (uint32_t i = 0; i < run->count; i++) {
        uint32_t expert = run->list[i].expert;
        job->experts[i] =
            (struct job_expert){1, expert, offsets[expert], offsets[expert + 1] - offsets[expert]};
        for (unsigned matrix = EXPERT_GATE; matrix <= EXPERT_UP; matrix++)
            if (expert_has_matrix(shape, matrix))
                add_product(job, i, matrix, inputs[matrix], task_bytes);
    }
    job->first_down = job->product_count;
    for (uint32_t i = 0; i < run->count; i++)
        add_product(job, i, EXPERT_DOWN, run->inner, task_bytes);
}

void cpu_run_experts(struct device *device, const struct expert_run *run)
{
    struct cpu_device *cpu = cpu_of(device);
    struct expert_job *job = cpu->expert_job;
    job->queue = (struct product_queue){cpu, .products = job->products};
    job->shape = *run->shape;
    job->run = *run;
    job->run.shape = &job->shape;
    plan_job(job);
    atomic_store(&job->unfinished, job->queue.task_count);
    uint32_t workers = product_workers(&job->queue);
    if (run->done)
        pool_start(cpu->pool, workers, work, job);
    else
        pool_run(cpu->pool, workers, work, job);
}
