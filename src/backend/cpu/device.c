/* Choosing a kernel set, opening the CPU device, and its memory. */
#include "backend/cpu/cpu.h"

#include "base/error.h"

#include <stdio.h>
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

static void cpu_finish(struct device *device)
{
    pool_finish(cpu_of(device)->pool);
}

static bool cpu_check(struct device *device, sl_error *error)
{
    (void)error;
    cpu_finish(device);
    return true;
}

static uint64_t stack_bytes(unsigned threads)
{
    return (uint64_t)threads * THREAD_STACK_BYTES;
}

/* One mapping holds the workspaces, and then the partials. */
static uint64_t scratch_bytes(unsigned threads)
{
    return threads * sizeof(struct cpu_workspace) + cpu_partial_floats(threads) * sizeof(float);
}

uint64_t cpu_bytes(unsigned threads)
{
    return stack_bytes(threads) + ledger_cost(scratch_bytes(threads)) + ledger_cost(cpu_expert_job_bytes());
}

struct pool *cpu_pool(struct device *device)
{
    return cpu_of(device)->pool;
}

static void cpu_close(struct device *device)
{
    struct cpu_device *cpu = cpu_of(device);
    pool_destroy(cpu->pool);
    ledger_credit(device->ledger, stack_bytes(cpu->threads));
    ledger_unmap(device->ledger, cpu->workspaces, scratch_bytes(cpu->threads));
    ledger_unmap(device->ledger, cpu->expert_job, cpu_expert_job_bytes());
    free(cpu);
}

const char *cpu_kernels(const char *name, sl_error *error)
{
    const struct kernel_set *set = kernel_set_find(name, error);
    return set ? set->name : NULL;
}

struct device *cpu_open(const char *kernels, unsigned threads, struct ledger *ledger, sl_error *error)
{
    const struct kernel_set *set = kernel_set_find(kernels, error);
    struct cpu_device *cpu = set ? allocate(1, sizeof *cpu, error) : NULL;
    if (!cpu || !ledger_charge(ledger, stack_bytes(threads), error)) {
        free(cpu);
        return NULL;
    }
    *cpu = (struct cpu_device){.kernels = set, .threads = threads};
    cpu->device = (struct device){
        .name = set->name,
        .ledger = ledger,
        .close = cpu_close,
        .finish = cpu_finish,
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
    };
    cpu_provide_rows(&cpu->device);
    cpu_provide_matmul(&cpu->device);
    cpu_provide_kv_pages(&cpu->device);
    cpu_provide_attention(&cpu->device);
    cpu_provide_selection(&cpu->device);
    cpu_provide_recurrence(&cpu->device);
    cpu->workspaces = ledger_map(ledger, scratch_bytes(threads), error);
    cpu->partials = cpu->workspaces ? (float *)(cpu->workspaces + threads) : NULL;
    cpu->expert_job = cpu->workspaces ? ledger_map(ledger, cpu_expert_job_bytes(), error) : NULL;
    cpu->pool = cpu->expert_job ? pool_create(threads, error) : NULL;
    if (cpu->pool)
        return &cpu->device;
    cpu_close(&cpu->device);
    return NULL;
}

const struct kernel_set *kernel_set_at(size_t index)
{
    const struct kernel_set *sets[3];
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"))
        sets[count++] = &avx512_kernels;
    /* Every CPU with AVX2 and FMA has F16C too. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        sets[count++] = &avx2_kernels;
#elif defined(__aarch64__)
    if (os_has_arm_dot_products())
        sets[count++] = &neon_kernels;
#endif
    sets[count++] = &reference_kernels;
    return index < count ? sets[index] : NULL;
}

const struct kernel_set *kernel_set_find(const char *name, sl_error *error)
{
    char choices[64] = "";
    for (size_t i = 0; kernel_set_at(i); i++) {
        const struct kernel_set *set = kernel_set_at(i);
        if (!name || strcmp(name, set->name) == 0)
            return set;
        size_t length = strlen(choices);
        snprintf(choices + length, sizeof choices - length, "%s%s", i ? ", " : "", set->name);
    }
    error_set(error, SL_ERROR_ARGUMENT, "this CPU runs no kernels called '%s'; choose from %s", name,
              choices);
    return NULL;
}
