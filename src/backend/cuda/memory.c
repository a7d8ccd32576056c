/* The GPU's memory. Allocations lie side by side in one range of addresses, and only the granules that they
 * touch are mapped and charged. So whatever is freed can go to the weights, wherever it was. */
#include "backend/cuda/cuda_device.h"

#include <string.h>

enum { ALIGNMENT = 256 };

static bool fail_for_memory(const struct cuda_device *cuda, sl_error *error)
{
    return FAIL(error, SL_ERROR_MEMORY,
                "the %s is out of memory; close other programs that use it, or lower --gpu-budget",
                cuda->gpu->name);
}

static buffer *gpu_reserve(struct device *device, uint64_t bytes, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    buffer *memory = cuda->driver->reserve(cuda->driver, round_up(bytes, GRANULE));
    if (!memory)
        fail_for_memory(cuda, error);
    return memory;
}

static bool gpu_commit(struct device *device, buffer *memory, uint64_t bytes, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    return cuda->driver->map(cuda->driver, memory, bytes) || fail_for_memory(cuda, error);
}

static void gpu_populate(struct device *device, const struct region *regions, uint32_t count)
{
    (void)device, (void)regions, (void)count;
}

static void gpu_discard(struct device *device, buffer *memory, uint64_t bytes)
{
    struct cuda_device *cuda = cuda_of(device);
    if (!bytes)
        return;
    cuda_finish(cuda);
    cuda->driver->unmap(cuda->driver, memory, bytes);
}

static void gpu_unreserve(struct device *device, buffer *memory, uint64_t bytes)
{
    struct driver *driver = cuda_of(device)->driver;
    driver->unreserve(driver, memory, round_up(bytes, GRANULE));
}

/* A block's place, in offsets, with the granules that it shares with no other. */
struct spot {
    size_t index;
    struct extent block;
    struct region own;
};

/* For a block that is not in the list, and belongs before number `index`. */
static struct spot spot_of(const struct heap *heap, size_t index, struct extent block)
{
    const struct extent *blocks = heap->blocks.items;
    uint64_t start =
        MAX(round_down(block.start, GRANULE), index ? round_up(blocks[index - 1].end, GRANULE) : 0);
    uint64_t end = MIN(round_up(block.end, GRANULE),
                       index < heap->blocks.count ? round_down(blocks[index].start, GRANULE) : UINT64_MAX);
    return (struct spot){index, block, {buffer_at(heap->start, start), saturating_sub(end, start)}};
}

static struct spot first_gap(const struct heap *heap, uint64_t bytes)
{
    size_t index = 0;
    uint64_t start = 0;
    while (index < heap->blocks.count && heap->blocks.items[index].start - start < bytes)
        start = heap->blocks.items[index++].end;
    return spot_of(heap, index, (struct extent){start, start + bytes});
}

/* Finding room in the ledger may free other blocks, and so move the gap. */
static bool pay_for_gap(struct cuda_device *cuda, uint64_t bytes, struct spot *spot, sl_error *error)
{
    struct ledger *ledger = cuda->device.ledger;
    for (uint64_t paid = 0;; paid = spot->own.bytes) {
        *spot = first_gap(&cuda->heap, bytes);
        if (spot->own.bytes <= paid) {
            ledger_credit(ledger, paid - spot->own.bytes);
            return true;
        }
        if (!ledger_charge(ledger, spot->own.bytes - paid, error)) {
            ledger_credit(ledger, paid);
            return false;
        }
    }
}

static buffer *gpu_allocate(struct device *device, uint64_t bytes, sl_error *error)
{
    struct cuda_device *cuda = cuda_of(device);
    struct heap *heap = &cuda->heap;
    struct spot spot;
    bytes = round_up(MAX(bytes, 1), ALIGNMENT);
    if (!ARRAY_RESERVE(&heap->blocks, 1, error) || !pay_for_gap(cuda, bytes, &spot, error))
        return NULL;
    if (!(spot.block.end <= heap->bytes || fail_for_memory(cuda, error)) ||
        !gpu_commit(device, spot.own.start, spot.own.bytes, error)) {
        ledger_credit(device->ledger, spot.own.bytes);
        return NULL;
    }
    struct extent *at = heap->blocks.items + spot.index;
    memmove(at + 1, at, (heap->blocks.count++ - spot.index) * sizeof *at);
    *at = spot.block;
    buffer *memory = buffer_at(heap->start, spot.block.start);
    cuda_copy(device, memory, NULL, bytes);
    return memory;
}

static void gpu_release(struct device *device, buffer *memory, uint64_t bytes)
{
    (void)bytes;
    struct heap *heap = &cuda_of(device)->heap;
    if (!memory)
        return;
    struct extent *at = heap->blocks.items;
    while (buffer_at(heap->start, at->start) != memory)
        at++;
    struct extent block = *at;
    size_t index = (size_t)(at - heap->blocks.items);
    memmove(at, at + 1, (--heap->blocks.count - index) * sizeof *at);
    struct region own = spot_of(heap, index, block).own;
    gpu_discard(device, own.start, own.bytes);
    ledger_credit(device->ledger, own.bytes);
}

void cuda_provide_memory(struct device *device)
{
    device->allocate = gpu_allocate;
    device->release = gpu_release;
    device->reserve = gpu_reserve;
    device->commit = gpu_commit;
    device->populate = gpu_populate;
    device->discard = gpu_discard;
    device->unreserve = gpu_unreserve;
}
