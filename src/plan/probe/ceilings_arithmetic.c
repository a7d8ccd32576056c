/* The arithmetic ceilings: the best that the kernel set reaches, over all weight types, on products that stay
 * in the caches. That is less than the CPU's paper peak, and is what a pass could reach. */
#include "backend/device.h"
#include "base/os/os.h"
#include "plan/probe/ceilings.h"

#include <string.h>

enum { COLUMNS = 2048, ROW_STEP = 32, ROWS_A_THREAD = 256, MOST_INPUTS = 256 };

/* A GPU needs far larger products, which a brief measurement has no time to set up. */
enum { GPU_ROWS = 16384, GPU_ROWS_A_SECOND = 160000, GPU_ROWS_AN_INPUT = 8 };

/* Repeated, this byte is an ordinary number in every type: never a NaN, nor a slow subnormal. */
enum { FILLER = 0x3c };

struct shape {
    uint32_t inputs, rows;
};

struct bench {
    struct device *device;
    struct shape largest;
    buffer *inputs, *workspace, *outputs, *weights;
};

static uint64_t shape_bytes(struct shape shape)
{
    return shape.inputs * (sizeof(float) * (COLUMNS + shape.rows) + operand_bytes(COLUMNS)) +
           sizeof(float) * COLUMNS * shape.rows;
}

static struct shape largest_shape(const struct probe *probe, const struct device *device, double seconds)
{
    uint32_t gpu_rows =
        (uint32_t)round_up((uint64_t)MIN(seconds * GPU_ROWS_A_SECOND + 1, GPU_ROWS), ROW_STEP);
    struct shape shape = {MOST_INPUTS, ROWS_A_THREAD * probe->options->threads};
    if (probe->gpu)
        shape = (struct shape){gpu_rows / GPU_ROWS_AN_INPUT, gpu_rows};
    while (shape_bytes(shape) > probe_room(device->ledger, probe->gpu ? 2 * MIB : 4 * KIB) &&
           shape.inputs > 1)
        shape = (struct shape){shape.inputs / 2, (uint32_t)round_up(shape.rows / 2, ROW_STEP)};
    return shape;
}

/* The device's own counters say which kind of arithmetic the type needs. */
static void time_product(struct device *device, const struct matmul *matmul, sl_ceilings *ceilings)
{
    struct work_done before = device->done;
    double start = os_seconds();
    device->matmul(device, matmul, 1);
    device_finish(device);
    double seconds = os_seconds() - start;
    double integers = (double)(device->done.integer_multiply_adds - before.integer_multiply_adds) / seconds;
    double floats = (double)(device->done.float_multiply_adds - before.float_multiply_adds) / seconds;
    ceilings->integer_multiply_adds = MAX(ceilings->integer_multiply_adds, integers);
    ceilings->float_multiply_adds = MAX(ceilings->float_multiply_adds, floats);
}

/* Products start small and grow, so that slow kernels also end on time. */
static void time_type(const struct bench *bench, enum dtype type, double seconds, sl_ceilings *ceilings)
{
    double deadline = os_seconds() + seconds;
    struct shape shape = {MIN(4, bench->largest.inputs), ROW_STEP};
    do {
        struct operand operand = {.rows = {bench->inputs, shape.inputs, COLUMNS, COLUMNS},
                                  .workspace = bench->workspace};
        struct matmul matmul = {.weights = {type, bench->weights, shape.rows, .columns = COLUMNS},
                                .input = &operand,
                                .output = {bench->outputs, shape.inputs, shape.rows, shape.rows}};
        /* The second time, the inputs are converted already and the weights are in the cache. */
        for (int i = 0; i < 2; i++)
            time_product(bench->device, &matmul, ceilings);
        shape = (struct shape){MIN(2 * shape.inputs, bench->largest.inputs),
                               MIN(2 * shape.rows, bench->largest.rows)};
    } while (os_seconds() < deadline);
}

static void fill(struct device *device, buffer *memory, uint64_t bytes)
{
    uint8_t start[256];
    memset(start, FILLER, sizeof start);
    device->write(device, memory, start, sizeof start);
    for (uint64_t done = sizeof start; done < bytes; done *= 2)
        device->copy(device, buffer_at(memory, done), memory, MIN(done, bytes - done));
    device_finish(device);
}

static bool time_types(struct probe *probe, struct device *device, double seconds)
{
    struct bench bench = {device, .largest = largest_shape(probe, device, seconds)};
    uint64_t bytes = shape_bytes(bench.largest), inputs = bench.largest.inputs;
    bench.inputs = device->allocate(device, bytes, probe->error);
    if (!bench.inputs)
        return false;
    fill(device, bench.inputs, bytes);
    bench.workspace = buffer_at(bench.inputs, inputs * sizeof(float) * COLUMNS);
    bench.outputs = buffer_at(bench.workspace, inputs * operand_bytes(COLUMNS));
    bench.weights = buffer_at(bench.outputs, inputs * sizeof(float) * bench.largest.rows);
    for (enum dtype type = 0; type < DTYPE_COUNT; type++)
        time_type(&bench, type, seconds / DTYPE_COUNT, probe->ceilings);
    device->release(device, bench.inputs, bytes);
    return device->check(device, probe->error);
}

bool ceilings_measure_arithmetic(struct probe *probe, double seconds)
{
    struct device *device =
        probe->gpu ? probe->gpu
                   : cpu_open(probe->options->kernels, probe->options->threads, &probe->ledger, probe->error);
    if (!device)
        return false;
    probe->ceilings->kernels = device->name;
    bool ok = time_types(probe, device, seconds);
    if (!probe->gpu)
        device->close(device);
    return ok;
}
