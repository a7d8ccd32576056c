#include "backend/cpu/cpu.h"

#include "base/error.h"
#include "base/os/os.h"
#include "base/os/thread.h"

#include <stdlib.h>
#include <string.h>

static buffer *cpu_allocate(struct device *device, uint64_t bytes, sl_error *error)
{
    return ledger_map(device->ledger, bytes, error);
}

static void cpu_release(struct device *device, buffer *memory, uint64_t bytes)
{
    ledger_unmap(device->ledger, memory, bytes);
}

static buffer *cpu_reserve(struct device *device, uint64_t bytes, sl_error *error)
{
    (void)device;
    buffer *memory = os_map(bytes);
    if (!memory)
        error_set(error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
    return memory;
}

static bool cpu_commit(struct device *device, buffer *memory, uint64_t bytes, sl_error *error)
{
    (void)device, (void)memory, (void)bytes, (void)error;
    return true;
}

static void populate_region(void *regions, uint32_t task, unsigned thread)
{
    (void)thread;
    struct region region = ((const struct region *)regions)[task];
    os_populate(region.start, region.bytes);
}

static void cpu_populate(struct device *device, const struct region *regions, uint32_t count)
{
    pool_run(cpu_of(device)->pool, count, populate_region, (void *)regions);
}

static void cpu_discard(struct device *device, buffer *memory, uint64_t bytes)
{
    (void)device;
    os_discard(memory, bytes);
}

static void cpu_unreserve(struct device *device, buffer *memory, uint64_t bytes)
{
    (void)device;
    os_unmap(memory, bytes);
}

static void cpu_write(struct device *device, buffer *to, const void *from, uint64_t bytes)
{
    (void)device;
    memcpy(to, from, bytes);
}

static void cpu_read(struct device *device, void *to, const buffer *from, uint64_t bytes)
{
    cpu_write(device, to, from, bytes);
}

static void cpu_copy(struct device *device, buffer *to, const buffer *from, uint64_t bytes)
{
    cpu_write(device, to, from, bytes);
}

/* Every operation has finished by the time that its call returns. */
static fence cpu_mark(struct device *device)
{
    (void)device;
    return 0;
}

static void cpu_wait(struct device *device, fence mark)
{
    (void)device, (void)mark;
}

static bool cpu_check(struct device *device, sl_error *error)
{
    (void)device, (void)error;
    return true;
}

static uint64_t thread_bytes(unsigned threads)
{
    return (uint64_t)threads * THREAD_STACK_BYTES;
}

uint64_t cpu_bytes(unsigned threads)
{
    return thread_bytes(threads) + ledger_cost(threads * sizeof(struct workspace));
}

static void cpu_close(struct device *device)
{
    struct cpu *cpu = cpu_of(device);
    if (cpu->pool)
        ledger_credit(cpu->device.ledger, thread_bytes(cpu->threads));
    pool_destroy(cpu->pool);
    ledger_unmap(cpu->device.ledger, cpu->workspaces, cpu->threads * sizeof *cpu->workspaces);
    free(cpu);
}

static const struct device operations = {
    .close = cpu_close,
    .check = cpu_check,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .reserve = cpu_reserve,
    .commit = cpu_commit,
    .populate = cpu_populate,
    .discard = cpu_discard,
    .unreserve = cpu_unreserve,
    .write = cpu_write,
    .read = cpu_read,
    .copy = cpu_copy,
    .mark = cpu_mark,
    .wait = cpu_wait,
    .dequantize = cpu_dequantize,
    .quantize_input = cpu_quantize_input,
    .matmul = cpu_matmul,
    .matmul_transposed = cpu_matmul_transposed,
    .rms_norm = cpu_rms_norm,
    .scale = cpu_scale,
    .scale_by = cpu_scale_by,
    .softcap = cpu_softcap,
    .add = cpu_add,
    .glu = cpu_glu,
    .modulate = cpu_modulate,
    .to_bf16 = cpu_to_bf16,
    .rope = cpu_rope,
    .moe_combine = cpu_moe_combine,
    .kv_store = cpu_kv_store,
    .attend_chunk = cpu_attend_chunk,
    .attend = cpu_attend,
    .kv_move = cpu_kv_move,
    .conv1d = cpu_conv1d,
    .ssm_scan = cpu_ssm_scan,
    .xielu = cpu_xielu,
    .copy_rows = cpu_copy_rows,
};

static bool start_threads(struct cpu *cpu, sl_error *error)
{
    cpu->workspaces = ledger_map(cpu->device.ledger, cpu->threads * sizeof *cpu->workspaces, error);
    if (!cpu->workspaces || !ledger_charge(cpu->device.ledger, thread_bytes(cpu->threads), error))
        return false;
    cpu->pool = pool_create(cpu->threads, error);
    if (!cpu->pool)
        ledger_credit(cpu->device.ledger, thread_bytes(cpu->threads));
    return cpu->pool != NULL;
}

const char *cpu_kernels(const char *name, sl_error *error)
{
    const struct kernel_set *set = kernel_set_find(name, error);
    return set ? set->name : NULL;
}

struct device *cpu_open(const char *kernels, unsigned threads, struct ledger *ledger, sl_error *error)
{
    const struct kernel_set *set = kernel_set_find(kernels, error);
    struct cpu *cpu = set ? allocate(1, sizeof *cpu, error) : NULL;
    if (!cpu)
        return NULL;
    *cpu = (struct cpu){operations, set, .threads = threads};
    cpu->device.ledger = ledger;
    cpu->device.name = set->name;
    if (start_threads(cpu, error))
        return &cpu->device;
    cpu_close(&cpu->device);
    return NULL;
}
