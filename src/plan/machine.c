#include "plan/machine.h"

#include "base/cache_file.h"
#include "base/os/os.h"

#include <math.h>
#include <string.h>
#include <sys/utsname.h>
#include <xxhash.h>

enum { PROFILE_VERSION = 3 };

/* A real machine may well be twice as fast as the nominal one, or half. */
static const double NOMINAL_SPREAD = 0.7;

/* From bytes a second of memory and integer multiply-adds a second. Floats get half that arithmetic. */
static struct processor_costs nominal_costs(double memory_rate, double integer_rate)
{
    struct processor_costs costs = {.fresh_byte = 2e-10, .spread = NOMINAL_SPREAD};
    double integer = 1 / integer_rate, floating = 2 / integer_rate;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++) {
        double read = (double)dtypes[type].block_bytes / dtypes[type].block_length / memory_rate;
        double per_row = dtypes[type].block_length == 1 ? floating : integer;
        costs.matmul[type] = (struct linear_cost){fmax(read - per_row, 0), per_row};
    }
    for (uint32_t bits = 4; bits <= 16; bits *= 2)
        costs.attention[kv_width_index(bits)] = (struct linear_cost){bits / 4.0 / memory_rate, 2 * floating};
    return costs;
}

/* These figures decide what --device auto picks, and so the bits of a result. */
struct machine machine_nominal(uint32_t threads)
{
    struct machine machine = {
        .cpu = nominal_costs(fmin(8e9 * threads, 60e9), 50e9 * threads),
        .gpu = nominal_costs(400e9, 30e12),
        .disk = {.alone = 2e9, .together = 2e9, .compute_kept = 1, .spread = NOMINAL_SPREAD},
    };
    machine.cpu.operation = 2e-6;
    machine.gpu.operation = 5e-6;
    machine.gpu.round_trip = 20e-6;
    machine.gpu.link = 20e9;
    return machine;
}

bool machine_has_expired(const struct machine *machine)
{
    return !((double)os_microseconds() / 1e6 < machine->expires);
}

uint64_t machine_gpu_id(const struct gpu_info *gpu)
{
    return XXH3_64bits(gpu->kernels, strlen(gpu->kernels));
}

static void limit_reads(struct disk_speeds *disk, uint64_t limit)
{
    if (!limit || (double)limit >= disk->alone)
        return;
    double together = fmin(disk->together, (double)limit);
    /* What reading costs the threads is in proportion to its rate. */
    *disk = (struct disk_speeds){.alone = (double)limit,
                                 .together = together,
                                 .compute_kept = 1 - (1 - disk->compute_kept) * together / disk->together};
}

void machine_limit(struct machine *machine, uint64_t read_limit, uint64_t link_limit)
{
    limit_reads(&machine->disk, read_limit);
    if (link_limit)
        machine->gpu.link = fmin(machine->gpu.link, (double)link_limit);
}

/* The key has the host's name, since machines may share a home folder. */
static bool find_profile(uint32_t threads, const char *kernels, struct cache_file *file)
{
    struct utsname system;
    kernels = cpu_kernels(kernels, &(sl_error){0});
    if (!kernels || uname(&system) != 0)
        return false;
    uint64_t key = XXH3_64bits_withSeed(system.nodename, strlen(system.nodename), threads);
    *file = (struct cache_file){.name = "speeds",
                                .magic = "SLSPEED",
                                .version = PROFILE_VERSION,
                                .bytes = sizeof(struct machine),
                                .key = XXH3_64bits_withSeed(kernels, strlen(kernels), key)};
    return true;
}

void machine_save(const struct machine *machine, uint32_t threads, const char *kernels)
{
    struct cache_file file;
    if (find_profile(threads, kernels, &file))
        cache_file_save(file, machine);
}

bool machine_load(struct machine *machine, uint32_t threads, const char *kernels)
{
    struct cache_file file;
    return find_profile(threads, kernels, &file) && cache_file_load(file, machine) &&
           !machine_has_expired(machine);
}

struct machine machine_best_known(uint32_t threads, const char *kernels, const struct gpu_info *gpu)
{
    struct machine machine = machine_nominal(threads), saved;
    if (gpu && gpu->link_rate > 0)
        machine.gpu.link = gpu->link_rate;
    if (!machine_load(&saved, threads, kernels))
        return machine;
    machine.cpu = saved.cpu;
    if (saved.disk.alone > 0)
        machine.disk = saved.disk;
    if (gpu && saved.gpu_id == machine_gpu_id(gpu))
        machine.gpu = saved.gpu;
    return machine;
}
