/* The GPU's own kernels, built for the CPU. */
#include "builtins.h"

#include "backend/cuda/kernels/kernels.cu"

extern "C" {
#include "emulator.h"
}

#include <sys/mman.h>

enum { PAGE = 4096 };

float floats_of_halves[1 << 16];
uint8_t *dynamic_bytes;
alignas(PAGE) static uint8_t shared_memory[EMULATED_SHARED_BYTES + PAGE];

static const struct {
    void (*body)(const void *);
    unsigned threads;
    size_t argument_bytes;
} kernels[] = {
#define DESCRIBE(name, threads, blocks, type)                                                                \
    {[](const void *argument) { name(*(const struct type *)argument); }, threads, sizeof(struct type)},
    EACH_KERNEL(DESCRIBE)};

size_t emulator_argument_bytes(enum kernel kernel)
{
    return kernels[kernel].argument_bytes;
}

void emulator_run(enum kernel kernel, struct launch_grid grid, uint32_t shared_bytes, const void *argument)
{
    if (floats_of_halves[1] == 0) {
        for (unsigned bits = 0; bits < 1 << 16; bits++)
            floats_of_halves[bits] = same_bits<_Float16>((uint16_t)bits);
        mprotect(shared_memory + EMULATED_SHARED_BYTES, PAGE, PROT_NONE);
    }
    dynamic_bytes = shared_memory + (EMULATED_SHARED_BYTES - shared_bytes) / 16 * 16;
    gridDim = {grid.x, grid.y, grid.z};
    blockDim = {kernels[kernel].threads, 1, 1};
    /* The blocks run backwards, which exposes one that wrongly depends on an earlier one. */
    for (blockIdx.z = grid.z; blockIdx.z--;)
        for (blockIdx.y = grid.y; blockIdx.y--;)
            for (blockIdx.x = grid.x; blockIdx.x--;) {
                memset(dynamic_bytes, 0xff, shared_bytes);
                run_block(kernels[kernel].body, argument);
            }
}
